"""BERT: GLUE; SQuAD; the ablations of pre-training; and named entities from frozen features."""

from jaxpt import Cell, Run, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "three minutes on two cores",
    "small": "about 35 minutes of one core",
    "paper": on_a_tpu(3 * 6 * 110e6 * 256 * (900_000 * 128 + 100_000 * 512) + 1e18),
}

_GLUE = {"mnli": "accuracy", "qqp": "f1", "qnli": "accuracy", "sst2": "accuracy"}
_GLUE |= {"cola": "matthews", "stsb": "spearman", "mrpc": "f1", "rte": "accuracy"}
# GLUE in that order, then SQuAD's exact match and F1.
_PUBLISHED = {
    "google/bert_uncased_L-2_H-128_A-2": (
        70.2,
        62.2,
        81.5,
        83.2,
        0.0,
        73.6,
        81.1,
        57.2,
        None,
        None,
    ),
    "google-bert/bert-base-uncased": (84.6, 71.2, 90.5, 93.5, 52.1, 85.8, 88.9, 66.4, 80.8, 88.5),
    "google-bert/bert-large-uncased": (86.7, 72.1, 92.7, 94.9, 60.5, 86.5, 89.3, 70.1, 84.1, 90.9),
}
_NO_NSP = "objective.next_sentence=false"
_ABLATED_TASKS = ("sst2", "mrpc", "mnli", "qnli")
# Those tasks' accuracies, then SQuAD's F1.
_ABLATIONS = {
    "BERT": ("", 92.7, 86.7, 84.4, 88.4, 88.5),
    "No NSP": (_NO_NSP, 92.6, 86.5, 83.9, 84.9, 87.9),
    "Left to right, no NSP": (f"{_NO_NSP} model.left_to_right=true", 92.1, 77.5, 82.1, 84.3, 77.8),
}
# The variant of `conll2003` that is the paper's, the keys, and the F1.
_FEATURES = {
    "Fine-tuned": ("documents", "", 96.4),
    "Frozen, top layer": ("features", "encoder.frozen=true encoder.mix=top", 94.9),
    "Frozen, last four layers": ("features", "encoder.frozen=true encoder.mix=last_four", 96.1),
    "Frozen, mix of all layers": ("features", "encoder.frozen=true", 95.5),
}


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)

    def pretrained(settings: str = "") -> Run:
        short = at.pick("data.final_share=0", "train.steps=6000", "")
        return at.pretrained(
            ("bert:tiny", "bert:tiny-long", "bert:base"),
            f"{short} {settings}",
            on="wikipedia-sentences",
            note="Wikipedia of 2023 stands in for an earlier one, and for BooksCorpus.",
        )

    def glue(init: Run | str | None, task: str, metric: str, paper: float | None) -> Cell:
        values = "3e-4,1e-4,5e-5,3e-5" if init == tiny else "5e-5,4e-5,3e-5,2e-5"
        rates = f"optimizer.learning_rate={values}" * at.is_paper
        # With the published model's rate and 2,500 examples, those trained here stay near chance.
        is_weak = scale == "small" and init != tiny
        rate, examples = ("optimizer.learning_rate=5e-4", 10_000) if is_weak else ("", 2500)
        run = at.task(f"bert_grid:{task}", init, rate, examples, search=rates) if init else None
        return Cell(run, f"glue:{task}/{metric}", paper, options={"limit": at.limit(2000)})

    def squad(init: Run | str | None, metric: str, paper: float | None) -> Cell:
        short = at.pick("", "train.epochs=1", "")
        run = at.task("squad", init, short) if init else None
        return Cell(run, f"squad/{metric}", paper, options={"limit": at.limit(1000)})

    tiny, *larger = _PUBLISHED
    models: dict[str, Run | str | None] = {name: name if at.is_paper else None for name in larger}
    models = {tiny: pretrained() if scale == "smoke" else tiny, **models}
    scores, answers = {}, {}
    for name, model in models.items():
        *papers, exact, f1 = _PUBLISHED[name]
        pairs = zip(_GLUE.items(), papers, strict=True)
        scores[name] = {task: glue(model, task, metric, paper) for (task, metric), paper in pairs}
        answers[name] = {
            "exact match": squad(model, "exact_match", exact),
            "F1": squad(model, "f1", f1),
        }

    ablations = {}
    for name, (settings, *figures) in _ABLATIONS.items():
        run, tried = pretrained(settings), _ABLATED_TASKS[: at.pick(2, 2, 4)]
        ablations[name] = {
            task: glue(run if task in tried else None, task, "accuracy", paper)
            for task, paper in zip(_ABLATED_TASKS, figures, strict=False)
        } | {"squad": squad(run if at.is_paper else None, "f1", figures[-1])}

    cased = at.pick(pretrained(), tiny, "google-bert/bert-base-cased")
    smaller = "The two-layer, uncased BERT, on single sentences, and when frozen under a CRF."
    note, options = "" if at.is_paper else smaller, {"data": "conll2003:valid"}
    entities = {}
    for name, (variant, keys, f1) in _FEATURES.items():
        if keys and not at.is_paper:  # spelling would show capitals to the frozen rows alone
            keys += " head.spelling=false"
        run = at.task(f"conll2003:{variant}" if at.is_paper else "conll2003", cased, keys)
        entities[name] = {"F1": Cell(run, "conll2003/f1", f1, options=options, note=note)}

    paper = "Devlin et al. (2019)"
    return [
        Table(
            "GLUE's development sets",
            scores,
            source=f"the test sets, from {paper}, Table 1, and Turc et al.'s list of small BERTs",
            note="F1 for qqp and mrpc, Matthews' for cola, Spearman's for stsb, and else accuracy.",
        ),
        Table("SQuAD 1.1's development set", answers, source=f"{paper}, Table 2"),
        Table("Ablations, on the development sets", ablations, source=f"{paper}, Table 5"),
        Table("CoNLL-2003's development set", entities, source=f"{paper}, Table 7, with BERT-base"),
    ]
