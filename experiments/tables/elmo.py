"""ELMo: a baseline, with the top layer, and with all layers."""

from jaxpt import Cell, Run, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "two minutes on two cores",
    "small": "about 20 minutes of one core",
    "paper": f"{on_a_tpu(6 * 100e6 * 8e9)}; LSTMs reach far less of it",
}

# The preset, its head, and the score.
_TASKS = {
    "NER": ("conll2003", "head.kind=bilstm_crf", "conll2003/f1", {}),
    "SST-5": ("sst5", "head.kind=biattentive", "sst5/accuracy", {}),
    "SNLI": ("snli", "head.kind=biattentive", "snli/accuracy", {"data": "snli:valid"}),
    "SQuAD": ("squad", "head.kind=deep", "squad/f1", {}),
}
_ALL_LAYERS = (92.22, 54.7, 89.5, 85.2)


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)
    presets = ("glove:tiny", "glove", "glove:paper")
    glove = "glove-6b" if at.is_paper and not data_train else at.pretrained(presets, on="")
    elmo = at.pretrained(
        ("elmo:tiny", "elmo:small", "elmo:original"), at.pick("", "train.steps=2000", ""), on="lm1b"
    )

    def scores(init: list[Run | str], settings: str, *papers: float | None) -> dict[str, Cell]:
        row: dict[str, Cell] = {}
        small_head = at.pick("", "head.dim=128", "")
        for (column, (preset, head, metric, options)), paper in zip(
            _TASKS.items(), papers, strict=True
        ):
            run = at.task(preset, init, f"{head} {small_head} {settings}", seeds=at.pick(1, 1, 3))
            is_run = len(row) < at.pick(2, 2, 4)
            row[column] = Cell(run if is_run else None, metric, paper, options=options)
        return row

    rows = {
        "GloVe": scores([glove], "", 90.15, 51.4, 88.1, 80.8),
        "+ ELMo's top layer": scores([glove, elmo], "encoder.mix=top", None, None, 89.1, 84.7),
        "+ all its layers": scores([glove, elmo], "", *_ALL_LAYERS),
    }
    if at.is_paper:
        rows["+ all layers of the published ELMo"] = scores(
            [glove, "elmo-original"], "", *_ALL_LAYERS
        )
    return [
        Table(
            "Test scores on NER and SST-5, and development scores on SNLI and SQuAD",
            rows,
            source="Peters et al. (2018), Tables 1 and 2",
            note="For SNLI and SQuAD the paper has larger heads than ours: ESIM and BiDAF.",
        )
    ]
