"""CoVe: classification with random vectors, GloVe, and GloVe with CoVe."""

from jaxpt import Cell, Run, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "two minutes on two cores",
    "small": "about 20 minutes of one core",
    "paper": f"{on_a_tpu(1e18)}; LSTMs reach far less of it",
}

_TASKS = {"SST-2": ("glue:sst2", 90.3), "SST-5": ("sst5", 53.7), "SNLI": ("snli", 88.1)}


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)
    presets = ("glove:tiny", "glove", "glove:paper")
    glove = "glove-840b" if at.is_paper and not data_train else at.pretrained(presets, on="")
    cove = at.translator(
        ("cove:tiny", "cove:tiny", "cove:paper"),
        at.pick("model.dim=8", "train.epochs=3", ""),
        init=glove,
        note="WMT 2014 stands in for WMT 2017.",
    )

    def scores(init: Run | str, settings: str = "") -> dict[str, Cell]:
        head = f"head.kind=biattentive head.dim={at.pick(8, 128, 600)} {settings}"
        return {
            column: Cell(
                at.task(task, init, head, seeds=at.pick(1, 1, 3)),
                f"{task}/accuracy",
            )
            for column, (task, _) in list(_TASKS.items())[: at.pick(2, 2, 3)]
        }

    fewer_words = "glove-6b" if isinstance(glove, str) else glove  # each row has Adam's state
    rows = {
        "Random vectors": scores(fewer_words, "encoder.pretrained=false encoder.frozen=false"),
        "GloVe": scores(glove),
        "GloVe + CoVe": scores(cove),
    }
    if at.is_paper:
        rows["GloVe + CoVe, published"] = scores("cove-wmt+glove-840b")
    rows["GloVe + character n-grams + CoVe"] = {
        column: Cell(paper=paper) for column, (_, paper) in _TASKS.items()
    }
    note = (
        "SST-2 is scored on its development set. The random vectors learn with the head. The "
        "figures of the paper's Table 2, which has the upper rows, could not be confirmed."
    )
    source = "McCann et al. (2017), Table 4, on the test sets"
    return [Table("Accuracy under the biattentive head", rows, source=source, note=note)]
