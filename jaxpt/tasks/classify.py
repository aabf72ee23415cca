"""A class or a score for a text, or for a pair of texts.

    loss = - log P(label | text), or ((score - prediction) / the scores' standard deviation)^2

Devlin, Chang, Lee and Toutanova (2019), "BERT", section 4.1. With `encoder.both_orders`, the
outputs for the two orders of a pair are added, as for similarity in GPT's paper.
"""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import log_softmax, softmax

from jaxpt.data.corpus import files_of, warn_of_training_split
from jaxpt.data.labelled import (
    DEFAULT_LAYOUT,
    KNOWN_LAYOUTS,
    LABELLED_SETS,
    Labelled,
    as_number,
    read_labelled,
    read_unlabelled,
    set_name,
)
from jaxpt.data.tables import Layout
from jaxpt.encoder import LinearHead, Packed, gathered, pack_truncated
from jaxpt.method import Batch, Term
from jaxpt.models import Result
from jaxpt.tasks.base import Facts, Metrics, Task, TaskModel, own_data, read_all, sample_of
from jaxpt.tasks.batches import Example
from jaxpt.tasks.configs import ClassifyConfig
from jaxpt.tasks.heads import TaskNetwork, class_terms, text_head
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import UserError, did_you_mean

_SIMILARITY_SETS = ("mrpc", "qqp", "stsb")


class Classify(Task[ClassifyConfig, Labelled]):
    """The facts are `labels`, `texts` per example and, for scores, `mean` and `deviation`."""

    name = "classify"
    config_class = ClassifyConfig
    linear_reads_pooled = True
    unread_keys = ()

    @classmethod
    def read(cls, config: ClassifyConfig, source: Any) -> list[Labelled]:
        return read_all(source, lambda file: read_labelled(file, layouts_of(config)))

    @classmethod
    def dummy_records(cls, config: ClassifyConfig) -> list[Labelled]:
        name = config.data.set or set_name(config.data.train)
        labels = (LABELLED_SETS[name].labels if name else ()) or ("0", "1")
        return [Labelled("a dummy", ("One text.", "Another."), label) for label in labels]

    @classmethod
    def describe_imported(
        cls, config: ClassifyConfig, head: LinearHead
    ) -> tuple[ClassifyConfig, Facts]:
        facts = {"labels": list(head.labels), "texts": None, "mean": 0.0, "deviation": 1.0}
        return config.replace({"encoder.both_orders": False}), facts

    @classmethod
    def describe(
        cls, config: ClassifyConfig, records: Sequence[Labelled]
    ) -> tuple[ClassifyConfig, Facts]:
        data, texts = config.data, len(records[0].texts)
        name, regression = data.set or set_name(data.train), data.regression
        known = list(LABELLED_SETS[name].labels) if name else None
        if regression is None:
            regression = are_scores(records) if known is None else not known
            if regression and known is None:
                notice("The labels are taken as scores. For classes, set data.regression=false.")
        if config.encoder.both_orders and texts == 1:
            raise UserError(f"encoder.both_orders is for pairs, and {data.train} has single texts.")
        keys: dict[str, Any] = {"data.set": name, "data.regression": regression}
        if not (texts == 2 and (regression or name in _SIMILARITY_SETS)):
            # Only for similarity is the choice left to the encoder's recipe.
            keys["encoder.both_orders"] = bool(config.encoder.both_orders)
        if regression:
            scores = scores_of(records)
            facts = {"labels": [], "mean": scores.mean(), "deviation": scores.std() or 1.0}
        else:
            facts = {"labels": known or _checked_labels(records, data.train)}
        return config.replace(keys), {"texts": texts, **facts}

    @classmethod
    def main_metric(cls, facts: Facts) -> str:
        return "accuracy" if facts["labels"] else "spearman"

    @functools.cached_property
    def labels(self) -> "Labels":
        synonyms = LABELLED_SETS[self.config.data.set].labels if self.config.data.set else {}
        return Labels(self.facts["labels"], synonyms)

    def check_records(self, records: Sequence[Labelled]) -> None:
        self._check_texts(records)
        self._targets(records)

    def _check_texts(self, records: Sequence[Labelled]) -> None:
        texts = self.facts["texts"]
        for record in records:
            if texts not in (None, len(record.texts)):
                has, wants = ("one text", "pairs") if texts == 2 else ("a pair", "single texts")
                raise UserError(
                    f"{record.place} has {has}, and the model takes {wants}. A pair's second text "
                    f"goes in the column {self.config.data.pair_field!r}."
                )

    def _targets(self, records: Sequence[Labelled]) -> np.ndarray:
        if self.facts["labels"]:
            return self.labels.outputs(records)
        return (scores_of(records) - self.facts["mean"]) / self.facts["deviation"]

    def pack(self, records: Sequence[Labelled]) -> Iterator[tuple[Packed, ...]]:
        """Each record, in each order that is read."""
        self._check_texts(records)
        texts, encoder = [one.texts for one in records], self.config.encoder
        orders = [self.truncated(texts, [one.place for one in records])]
        if encoder.both_orders:
            swapped = pack_truncated(
                self.encoder_method, [t[::-1] for t in texts], encoder.max_length
            )
            orders.append(packed for packed, _ in swapped)
        return zip(*orders, strict=True)

    def encode(self, records: Sequence[Labelled]) -> list[Example]:
        pairs = zip(gathered(self.pack(records), len(records)), self._targets(records), strict=True)
        return [Example(orders, {"label": target}) for orders, target in pairs]

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        outputs = len(self.facts["labels"]) or 1
        return text_head(
            self.encoder_method, self.facts["texts"] or 1, outputs, self.config.head, rngs
        )

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        real, outputs = batch["real"][:, 0], outputs.sum(1)
        if self.facts["labels"]:
            return class_terms(outputs, batch["label"], real)
        errors = jnp.square(outputs[:, 0] - batch["label"])
        return {"score": Term(errors.sum(where=real), real.sum())}

    def publish(self, model: TaskNetwork) -> "Classifier":
        return Classifier(self, model)


# Columns and labels.


def layouts_of(config: ClassifyConfig, trained: bool = False) -> list[Layout]:
    """The columns that a run's files may have. Training insists on any that the config names."""
    own = {role: config.data[f"{role}_field"] for role in DEFAULT_LAYOUT}
    layouts: list[Layout] = [own]
    if own["pair"] == DEFAULT_LAYOUT["pair"]:
        layouts.append({"text": own["text"], "label": own["label"]})
    if trained or own == DEFAULT_LAYOUT:
        layouts += [DEFAULT_LAYOUT, {"text": "text", "label": "label"}, *KNOWN_LAYOUTS]
    return layouts


def _key(label: str) -> tuple[int, float | str]:
    """What identifies a label: equal for `1` and `1.0`, and in any case. Numbers sort by value."""
    if (number := as_number(label)) is not None:
        return 0, number
    return 1, re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold())


def labels_of(records: Sequence[Labelled]) -> list[str]:
    """The distinct labels in order, each in its commonest spelling."""
    spellings: dict[tuple[int, float | str], str] = {}
    lone = []
    for label, count in collections.Counter(record.label for record in records).most_common():
        if (usual := spellings.setdefault(_key(label), label)) != label:
            notice(f"The label {label!r} is taken to be {usual!r}.")
        elif count == 1:
            lone.append(label)
    if lone:
        place = next(record.place for record in records if record.label == lone[0])
        warn(f"{len(lone):,} label(s) occur once, and may be mistyped: {lone[0]!r} is at {place}.")
    return [spellings[key] for key in sorted(spellings)]


def _checked_labels(records: Sequence[Labelled], source: Any) -> list[str]:
    labels = labels_of(records)
    if len(labels) < 2:
        raise UserError(
            f"Every example of {source} has the label {records[0].label!r}. Give examples "
            "of two classes or more, or name another column in data.label_field."
        )
    if len(labels) > max(len(records) / 2, 20):
        raise UserError(
            f"{source} has {len(labels):,} different labels in {len(records):,} "
            "examples. Check data.label_field. If they are scores, set data.regression=true."
        )
    return labels


def are_scores(records: Sequence[Labelled]) -> bool:
    """Whether the labels are mostly numbers, and not all whole."""
    numbers = [n for record in records if (n := as_number(record.label)) is not None]
    return 2 * len(numbers) > len(records) and not all(n.is_integer() for n in numbers)


def scores_of(records: Sequence[Labelled]) -> np.ndarray:
    numbers = [as_number(record.label) for record in records]
    for record, number in zip(records, numbers, strict=True):
        if number is None:
            raise UserError(
                f"{record.place}: the score {record.label!r} is not a number like 1234.5. Mend it "
                "or, if the labels are classes, train with data.regression=false."
            )
    return np.array(numbers)


class Labels:
    """A model's outputs, found by name. `synonyms` gives a second name to some labels."""

    def __init__(self, names: Sequence[str], synonyms: Mapping[str, str]) -> None:
        self.names = list(names)
        self._outputs = {_key(name): output for output, name in enumerate(names)}
        for output, name in enumerate(names):
            if name == f"LABEL_{output}":  # what Hugging Face calls an output that has no name
                self._outputs.setdefault(_key(str(output)), output)
        for pair in synonyms.items():
            for one, other in (pair, pair[::-1]):
                if _key(one) in self._outputs:
                    self._outputs.setdefault(_key(other), self._outputs[_key(one)])

    def find(self, label: str) -> int | None:
        return self._outputs.get(_key(label))

    def outputs(self, records: Sequence[Labelled]) -> np.ndarray:
        found = {label: self.find(label) for label in {record.label for record in records}}
        for record in records:
            if found[record.label] is None:
                raise UserError(
                    f"{record.place}: the label {record.label!r} is not one of the model's: "
                    f"{', '.join(self.names[:30])}.{did_you_mean(record.label, self.names)} Mend "
                    "it, or train with examples of it. If the model only spells its labels "
                    "otherwise, give eval the file's spellings in that order: --labels A,B."
                )
        return np.array([found[record.label] for record in records])


class Classifier(TaskModel[Labelled]):
    description = "a classifier"
    task: Classify

    def predict(self, texts: Sequence[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """Per text or pair: the `prediction` and, for a class, each one's `probabilities`."""
        if isinstance(texts, str):
            raise UserError("Give a list of texts, not one string.")
        records = [
            Labelled(f"text {number}", (text,) if isinstance(text, str) else tuple(text), "")
            for number, text in enumerate(texts)
        ]
        return list(self._predictions(records, self.labels))

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Labels are spelt as a named set spells them, so that they can be submitted."""
        records = read_unlabelled(path, layouts_of(self.task.config, trained=True))
        names = self.labels
        if name := set_name(path):
            known = LABELLED_SETS[name].labels
            spelling = {Labels(names, known).find(label): label for label in known}
            if None in spelling:
                warn(
                    f"The model's labels ({', '.join(names)}) are not those of {name} "
                    f"({', '.join(known)}), so these predictions cannot be submitted as they are."
                )
            names = [spelling.get(output, label) for output, label in enumerate(names)]
            warn_of_training_split(path)
        return self._predictions(records, names)

    def _predictions(
        self, records: Sequence[Labelled], names: list[str]
    ) -> Iterator[dict[str, Any]]:
        for output in self._outputs(records, streamed=True):
            if not names:
                yield {"prediction": output.item()}
            else:
                probabilities = dict(zip(names, softmax(output).tolist(), strict=True))
                yield {"prediction": names[output.argmax()], "probabilities": probabilities}

    def _outputs(self, records: Sequence[Labelled], streamed: bool = False) -> Iterator[np.ndarray]:
        """Per record, a logit for each class, or one score."""
        facts = self.task.facts
        examples = ([Example(orders)] for orders in self.task.pack(records))
        for (by_order,) in self.outputs(examples, len(records), streamed):
            output = by_order.sum(0, dtype=np.float64)
            yield output if facts["labels"] else output * facts["deviation"] + facts["mean"]

    def measure(
        self,
        records: Sequence[Labelled],
        named_set: str | None = None,
        spellings: Sequence[str] | None = None,
    ) -> Metrics:
        """A named set, by default the run's, decides which metrics are given.

        `spellings` are the records' names for the model's labels, if they have others.
        """
        known = LABELLED_SETS.get(named_set or self.task.config.data.set or "")
        if self.labels:
            truth = self._spelt(named_set, spellings).outputs(records)
            logits = np.array([*self._outputs(records)])
            loss = -log_softmax(logits, axis=-1)[np.arange(len(truth)), truth].mean()
            positive = self.positive(named_set, spellings)
            metrics = class_metrics(truth, logits.argmax(-1), len(self.labels), positive)
        else:
            truth, predicted = scores_of(records), np.concatenate([*self._outputs(records)])
            loss = np.square((truth - predicted) / self.task.facts["deviation"]).mean()
            metrics = score_metrics(truth, predicted)
        shown = [name for name in known.metrics if name in metrics] if known else []
        return {name: metrics[name] for name in shown or metrics} | {"loss": float(loss)}

    def positive(self, named_set: str | None, spellings: Sequence[str] | None) -> int | None:
        """The output that F1 is given for: of two classes, the one labelled 1."""
        return self._spelt(named_set, spellings).find("1") if len(self.labels) == 2 else None

    def _spelt(self, named_set: str | None, spellings: Sequence[str] | None) -> Labels:
        known = LABELLED_SETS.get(named_set or self.task.config.data.set or "")
        return Labels(spellings or self.labels, known.labels if known else {})

    def linear_head(self) -> LinearHead | None:
        head = None if self.task.config.encoder.both_orders else super().linear_head()
        if head is None or self.labels:
            return head
        mean, deviation = self.task.facts["mean"], self.task.facts["deviation"]
        return dataclasses.replace(
            head, kernel=head.kernel * deviation, bias=head.bias * deviation + mean
        )


# Metrics and evaluations.


def class_metrics(
    truth: np.ndarray, predicted: np.ndarray, classes: int, positive: int | None
) -> dict[str, float | None]:
    """Accuracy, Matthews correlation, and F1: of the positive class if any, else macro-averaged."""
    hits = np.bincount(truth[truth == predicted], minlength=classes).astype(float)
    actual, claimed = (np.bincount(x, minlength=classes).astype(float) for x in (truth, predicted))
    total, occurring = float(len(truth)), actual + claimed
    f1 = 2 * hits / np.maximum(occurring, 1)
    spread = np.sqrt((total**2 - actual @ actual) * (total**2 - claimed @ claimed))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[occurring > 0].mean() if positive is None else f1[positive]),
        "matthews": float((hits.sum() * total - actual @ claimed) / spread) if spread else 0.0,
    }


def score_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """Correlations and the root-mean-square error. A correlation with a constant is None."""
    from scipy import stats

    varies = np.ptp(truth) > 0 and np.ptp(predicted) > 0
    return {
        "pearson": float(stats.pearsonr(truth, predicted).statistic) if varies else None,
        "spearman": float(stats.spearmanr(truth, predicted).statistic) if varies else None,
        "rmse": float(np.sqrt(np.mean(np.square(truth - predicted)))),
    }


def classify(
    model: Classifier,
    data: str | None = None,
    limit: int | None = None,
    labels: tuple | None = None,
) -> Result:
    """By default, on the run's named set or its `data.valid`.

    `labels` gives the data's name for each of the model's outputs, if the two differ.
    """
    own = model.task.config.data.set
    data = data or own or own_data(model, "classify")
    return _score(model, "classify", set_name(data) or own, data, limit, labels)


def _named(task: str) -> Callable[..., Result]:
    name = task.removeprefix("glue:")

    def evaluate(
        model: Classifier, data: str = name, limit: int | None = None, labels: tuple | None = None
    ) -> Result:
        return _score(model, task, name, data, limit, labels)

    return evaluate


cola, sst2, mrpc = _named("glue:cola"), _named("glue:sst2"), _named("glue:mrpc")
stsb, qqp, mnli = _named("glue:stsb"), _named("glue:qqp"), _named("glue:mnli")
qnli, rte, wnli = _named("glue:qnli"), _named("glue:rte"), _named("glue:wnli")
sst5, snli = _named("sst5"), _named("snli")


def _score(
    model: Classifier,
    task: str,
    name: str | None,
    data: str,
    limit: int | None,
    labels: tuple | None,
) -> Result:
    config = model.task.config
    known = LABELLED_SETS.get(name or "")
    if known and len(known.labels) != len(model.labels):
        raise UserError(
            f"{name} has {_outcomes(list(known.labels))}, and the model gives "
            f"{_outcomes(model.labels)}. Score a model that was trained for it."
        )
    spellings = None if labels is None else [str(label) for label in labels]
    if spellings is not None and not len(spellings) == len(set(spellings)) == len(model.labels):
        raise UserError(f"--labels needs one new name for each of {_outcomes(model.labels)}.")
    if known and data == set_name(data):
        data = f"{data}:{known.scored_split}"
    warn_of_training_split(data)
    layouts = layouts_of(config, trained=True)
    records = [record for file in files_of(data) for record in read_labelled(file, layouts)]
    records, protocol = sample_of(records, data, "valid", limit)
    metrics = model.measure(records, name, spellings)
    positive = model.positive(name, spellings)
    f1_rule = "mean over the classes" if positive is None else f"of {model.labels[positive]!r}"
    protocol |= {
        "labels": ", ".join(model.labels) or None,
        "f1": f1_rule if "f1" in metrics else None,
        "max_length": config.encoder.max_length,
    }
    return Result(task=task, protocol=protocol, examples=len(records), metrics=metrics)


def _outcomes(labels: list[str]) -> str:
    return f"the labels {', '.join(labels)}" if labels else "scores"
