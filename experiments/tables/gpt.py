"""GPT: the ablations of fine-tuning, and zero-shot heuristics over the steps of pre-training."""

from jaxpt import Cell, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "two minutes on two cores",
    "small": "about 15 minutes of one core",
    "paper": on_a_tpu(6 * 117e6 * 64 * 512 * 1e6),
}

_TASKS = {"sst2": "accuracy", "cola": "matthews", "mrpc": "f1", "stsb": "pearson"}
_TASKS |= {"qqp": "f1", "mnli": "accuracy", "qnli": "accuracy", "rte": "accuracy"}
_ABLATIONS = {
    "Full": ("", (91.3, 45.4, 82.3, 82.0, 70.3, 81.8, 88.1, 56.0)),
    "No auxiliary loss": (
        "encoder.auxiliary_weight=0",
        (92.0, 47.9, 84.9, 83.2, 69.8, 81.1, 86.9, 54.4),
    ),
    "No pre-training": (
        "encoder.pretrained=false",
        (84.0, 18.9, 79.4, 30.9, 65.5, 75.7, 71.2, 53.8),
    ),
}
_HEURISTICS = ("sst2/accuracy", "cola/matthews", "race/accuracy", "dprd/accuracy")


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)
    every, count = at.pick((2, 2), (600, 5), (100_000, 10))
    steps = [every * number for number in range(1, count + 1)]
    gpt = at.pretrained(
        ("gpt:tiny", "gpt:tiny", "gpt:paper"),
        f"train.steps={steps[-1]} checkpoint.every_steps={every} checkpoint.keep={count}"
        + at.pick("", " model.context=128 train.batch_size=8", ""),
        on="openwebtext",
        note="A million steps on OpenWebText stand in for 100 epochs of BooksCorpus.",
    )

    ablations: dict[str, dict[str, Cell]] = {}
    rate = at.pick("", "optimizer.learning_rate=3e-4", "")
    for name, (settings, papers) in _ABLATIONS.items():
        row = ablations[name] = {}
        for (task, metric), paper in zip(_TASKS.items(), papers, strict=True):
            run = at.task(f"glue:{task}", gpt, f"{rate} {settings}", examples=4000)
            row[task] = Cell(
                run if len(row) < at.pick(3, 3, 8) else None, f"glue:{task}/{metric}", paper
            )

    options = {"limit": at.limit(500)}
    heuristics = {
        metric: {f"{step:,}": Cell(gpt, metric, options=options, step=step) for step in steps}
        for metric in _HEURISTICS
    }
    return [
        Table(
            "Ablations, on GLUE's development sets",
            ablations,
            source="Radford et al. (2018), Table 5, on the test sets",
            note="Matthews' for cola, F1 for mrpc and qqp, Pearson's for stsb, and else accuracy.",
        ),
        Table(
            "Zero-shot scores, by the step of pre-training",
            heuristics,
            note="The paper only plots these.",
            against=steps,
            axis="steps of pre-training",
        ),
    ]
