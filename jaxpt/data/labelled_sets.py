"""The named classification sets: their columns, their labels and the metrics that they report."""

import dataclasses
from collections.abc import Mapping

from jaxpt.data.tables import Layout


@dataclasses.dataclass(frozen=True)
class LabelledSet:
    layouts: tuple[Layout, ...]
    labels: Mapping[str, str]  # as the files spell each, and as TFDS names it; none for scores
    metrics: tuple[str, ...] = ("accuracy",)
    scored_split: str = "valid"  # GLUE keeps its test labels secret


def _pair(text: str, pair: str, label: str) -> tuple[Layout, ...]:
    return ({"text": text, "pair": pair, "label": label},)


def _binary(no: str, yes: str) -> dict[str, str]:
    return {"0": no, "1": yes}


def _words(*labels: str) -> dict[str, str]:
    return {label: label for label in labels}


_SENTENCE = {"text": "sentence", "label": "label"}
_SENTENCES = _pair("sentence1", "sentence2", "label")
_INFERENCE = LabelledSet(
    _pair("sentence1", "sentence2", "gold_label") + _pair("premise", "hypothesis", "label"),
    _words("entailment", "neutral", "contradiction"),
)
_ENTAILMENT = _words("entailment", "not_entailment")

LABELLED_SETS = {
    "cola": LabelledSet(
        (_SENTENCE,),
        _binary("unacceptable", "acceptable"),
        ("matthews", "accuracy"),
    ),
    "sst2": LabelledSet((_SENTENCE,), _binary("negative", "positive")),
    "mrpc": LabelledSet(
        _pair("#1 String", "#2 String", "Quality") + _SENTENCES,
        _binary("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
    ),
    "stsb": LabelledSet(
        _pair("sentence1", "sentence2", "score") + _SENTENCES, {}, ("pearson", "spearman")
    ),
    "qqp": LabelledSet(
        _pair("question1", "question2", "is_duplicate") + _pair("question1", "question2", "label"),
        _binary("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
    ),
    "mnli": _INFERENCE,
    "qnli": LabelledSet(_pair("question", "sentence", "label"), _ENTAILMENT),
    "rte": LabelledSet(_SENTENCES, _ENTAILMENT),
    "wnli": LabelledSet(_SENTENCES, _binary("not_entailment", "entailment")),
    "sst5": LabelledSet(
        (_SENTENCE,),
        {
            "0": "very negative",
            "1": "negative",
            "2": "neutral",
            "3": "positive",
            "4": "very positive",
        },
        scored_split="test",
    ),
    "snli": dataclasses.replace(_INFERENCE, scored_split="test"),
}

# Every named set's layout, pairs first, because a pair's table may also fit a single text's.
KNOWN_LAYOUTS = sorted(
    (layout for one in LABELLED_SETS.values() for layout in one.layouts), key=len, reverse=True
)
