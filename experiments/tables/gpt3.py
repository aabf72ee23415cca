"""GPT-3: zero-, one- and few-shot scores, at the size of its smallest model."""

from typing import Any

from jaxpt import Cell, Table
from jaxpt.studies.scales import Scale, on_a_tpu

COST = {
    "smoke": "a minute on two cores",
    "small": "about 30 minutes of one core",
    "paper": on_a_tpu(6 * 125e6 * 300e9),
}

_ADDITION = {"data": "arithmetic:two_digit_addition", "max_new_tokens": 4}
_CYCLED = {"data": "scrambling:cycle_letters_in_word", "max_new_tokens": 8}
_BY_CONTRAST = {"rule": "unconditional"}
# The metric and its options, the paper's K, the examples that `small` scores, and the figures.
_TASKS: dict[str, tuple[str, dict[str, Any], int, int, tuple[float | None, ...]]] = {
    "LAMBADA": ("lambada/accuracy", {}, 15, 80, (42.7, 22.0, 22.0)),
    "HellaSwag": ("hellaswag/accuracy", {}, 20, 50, (33.7, 33.0, 33.5)),
    "StoryCloze": ("storycloze/accuracy", {}, 70, 100, (63.3, 62.3, 62.3)),
    "Winograd": ("winograd/accuracy", {}, 7, 100, (66.3, 63.4, 63.4)),
    "ARC, easy": ("arc-easy/accuracy", {}, 50, 100, (43.6, 42.7, 42.7)),
    "ARC, challenge": ("arc-challenge/accuracy", {}, 50, 100, (26.6, 25.5, 25.5)),
    "OpenBookQA": ("openbookqa/accuracy", {}, 100, 100, (35.6, 37.0, 37.0)),
    "RACE, high": (
        "race/accuracy",
        {"data": "race:test-high", **_BY_CONTRAST},
        10,
        100,
        (35.2, 34.3, 34.3),
    ),
    "RACE, middle": (
        "race/accuracy",
        {"data": "race:test-middle", **_BY_CONTRAST},
        10,
        100,
        (42.1, 42.3, 42.3),
    ),
    "CoQA": ("coqa/f1", {}, 5, 100, (34.5, 30.6, 31.1)),
    "Two-digit addition": ("arithmetic/accuracy", _ADDITION, 50, 50, (0.70, 2.00, 2.00)),
    "Cycled letters": ("scrambling/accuracy", _CYCLED, 100, 50, (0.62, 1.67, 4.63)),
}


def get_tables(scale: str, data_train: str | None = None) -> list[Table]:
    at = Scale(scale, data_train)
    trained = at.pretrained(
        ("gpt3:tiny", "gpt3:tiny", "gpt3:125m"),
        at.pick("", "model.context=256", ""),  # an answer must fit
        on="c4",
        note="C4 stands in for the paper's mixture.",
    )
    is_borrowed = scale == "small" and not data_train
    model = "openai-community/gpt2" if is_borrowed else trained
    note = "GPT-3's weights are unpublished: this is GPT-2 of the same size. " * is_borrowed

    rows: dict[str, dict[str, Cell]] = {}
    for name, (metric, options, most, examples, papers) in _TASKS.items():
        shots = {"zero-shot": 0, "one-shot": 1, "few-shot": at.pick(2, 4, most)}
        rows[name] = {
            column: Cell(
                model,
                metric,
                paper,
                options={**options, "shots": k, "limit": at.limit(examples)},
                note=(note + f"With {k} shots, not the paper's 5 to 100." * (1 < k < most)).strip(),
            )
            for (column, k), paper in zip(shots.items(), papers, strict=True)
        }
    source = "Brown et al. (2020), Table H.1, for GPT-3 Small (125M)"
    return [Table("Accuracy, or F1 for CoQA", rows, source=source)]
