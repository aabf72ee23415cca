"""A class, several labels or a score for a text, or for a pair of texts.

    loss = - log P(label | text), or ((score - prediction) / the scores' standard deviation)^2

With several labels, each has a sigmoid, and the loss is the mean of their binary cross-entropies.

Devlin, Chang, Lee and Toutanova (2019), "BERT", section 4.1. With `encoder.both_orders`, the
outputs for the two orders of a pair are added, as for similarity in GPT's paper.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy.special import expit, log_softmax, softmax

from jaxpt.data.held_out import held_out_source
from jaxpt.data.labelled import (
    DEFAULT_LAYOUT,
    KNOWN_LAYOUTS,
    LABELLED_SETS,
    Labelled,
    in_fixed_order,
    read_labelled,
    read_unlabelled,
    set_name,
)
from jaxpt.data.tables import Layout
from jaxpt.encoder import LinearHead
from jaxpt.method import Batch, Term
from jaxpt.models import Result
from jaxpt.tasks.base import Facts, Metrics, TaskModel, TextTask
from jaxpt.tasks.batches import Example
from jaxpt.tasks.configs import ClassifyConfig
from jaxpt.tasks.heads import TaskNetwork, class_terms, text_head
from jaxpt.tasks.labels import LabelColumn, Labels, scores_of
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import UserError

_SIMILARITY_SETS = ("mrpc", "qqp", "stsb")
_MAX_LABEL_SETS_KEPT = 4096
_LEARNT_OFFSET = 5  # deviations: so far from zero, a network finds the scores' mean without a bias


class Classify(TextTask[ClassifyConfig, Labelled]):
    """The facts are `labels`, `texts` per example and, for scores, `mean` and `deviation`.

    With several labels, `indicators` tells whether the data has a 0 or a 1 for each.
    """

    name = "classify"
    config_class = ClassifyConfig
    unread_keys = ()

    @classmethod
    def read(cls, config: ClassifyConfig, file: str, trained: bool = False) -> Iterable[Labelled]:
        return read_labelled(
            file,
            layouts_of(config, trained),
            may_be_empty=bool(config.data.multi_label),
            # A split by seed draws positions, so every row must stay in its place.
            keep_totals=config.data.hold_out == "by_seed" and not trained,
        )

    @classmethod
    def read_scored(cls, config: ClassifyConfig, file: str) -> Iterable[Labelled]:
        return cls.read(config, file, trained=True)

    @classmethod
    def scored_sources(cls, source: str) -> list[str]:
        if source == set_name(source) and source in LABELLED_SETS:
            return [f"{source}:{LABELLED_SETS[source].scored_split}"]
        return [held_out_source(source)]

    @classmethod
    def texts_of(cls, record: Labelled) -> Sequence[str]:
        return in_fixed_order(record.texts)

    @classmethod
    def passages_of(cls, record: Labelled) -> Sequence[str]:
        return record.texts if len(record.texts) == 2 else ()

    @classmethod
    def dummy_records(cls, config: ClassifyConfig) -> list[Labelled]:
        name = config.data.set or set_name(config.data.train)
        labels = (LABELLED_SETS[name].labels if name else ()) or ("0", "1")
        # A label that occurred once would bring a warning.
        return [Labelled("a dummy", ("One text.", "Another."), label) for label in 2 * [*labels]]

    @classmethod
    def describe_imported(
        cls, config: ClassifyConfig, head: LinearHead
    ) -> tuple[ClassifyConfig, Facts]:
        facts = {"labels": list(head.labels), "texts": None, "mean": 0.0, "deviation": 1.0}
        keys = {"encoder.both_orders": False, "data.multi_label": head.multi_label}
        return config.replace(keys), facts

    @classmethod
    def describe(
        cls, config: ClassifyConfig, records: Sequence[Labelled]
    ) -> tuple[ClassifyConfig, Facts]:
        data, texts = config.data, len(records[0].texts)
        name, regression = data.set or set_name(data.train), data.regression
        known = list(LABELLED_SETS[name].labels) if name else None
        column, several = LabelColumn(records), data.multi_label
        if known is None:
            column.require_no_gaps()
        if several is None:
            several = known is None and column.has_several(regression)
            if several and not regression:
                notice("An example may have several labels. Otherwise, set data.multi_label=false.")
        if several and regression:
            raise UserError(
                f"data.regression takes one score for each example, and {data.train} is read as "
                "having several labels. Train a model for each score."
            )
        if regression is None:
            regression = not several and (column.are_scores() if known is None else not known)
            if regression and known is None:
                notice("The labels are taken as scores. For classes, set data.regression=false.")
        if config.encoder.both_orders and texts == 1:
            raise UserError(f"encoder.both_orders is for pairs, and {data.train} has single texts.")
        keys: dict[str, Any] = {"data.set": name, "data.regression": regression}
        keys["data.multi_label"] = several
        if not (texts == 2 and (regression or name in _SIMILARITY_SETS)):
            # Only for similarity is the choice left to the encoder's recipe.
            keys["encoder.both_orders"] = bool(config.encoder.both_orders)
        if regression:
            scores = scores_of(records)
            facts: Facts = {"labels": [], "mean": scores.mean(), "deviation": scores.std() or 1.0}
        elif several:
            count = column.indicator_count()
            names = [str(n) for n in range(count)] if count else column.names(several=True)
            facts = {"labels": names, "indicators": bool(count)}
        else:
            facts = {"labels": known or _checked_classes(column.names(), len(records), data.train)}
        return config.replace(keys), {"texts": texts, **facts}

    @classmethod
    def main_metric(cls, facts: Facts) -> str:
        if "indicators" in facts:
            return "f1"
        return "accuracy" if facts["labels"] else "spearman"

    @functools.cached_property
    def labels(self) -> "Labels":
        synonyms = LABELLED_SETS[self.config.data.set].labels if self.config.data.set else {}
        return Labels(self.facts["labels"], synonyms)

    @property
    def offset(self) -> float:
        """What a regression adds to its outputs. It is a bias, so a head without one avoids it."""
        mean, deviation = self.facts["mean"], self.facts["deviation"]
        has_bias = self.config.head.kind != "linear" or self.encoder_method.has_pooled_bias
        return mean if has_bias or abs(mean) > _LEARNT_OFFSET * deviation else 0.0

    def check_records(self, records: Sequence[Labelled]) -> None:
        self.check_texts(records)
        for _ in self._targets(records):
            pass

    def check_texts(self, records: Sequence[Labelled]) -> None:
        texts = self.facts["texts"]
        for record in records:
            if texts not in (None, len(record.texts)):
                has, wants = ("one text", "pairs") if texts == 2 else ("a pair", "single texts")
                raise UserError(
                    f"{record.place} has {has}, and the model takes {wants}. A pair's second text "
                    f"goes in the column {self.config.data.pair_field!r}."
                )

    def indicators(self, records: Sequence[Labelled], labels: Labels) -> Iterator[np.ndarray]:
        """Per record, whether it has each label."""
        found: dict[Any, np.ndarray] = {}
        for record in records:
            if record.label not in found:
                if len(found) > _MAX_LABEL_SETS_KEPT:
                    found.clear()
                found[record.label] = labels.indicators(record, self.facts.get("indicators", True))
            yield found[record.label]

    def _targets(self, records: Sequence[Labelled]) -> Iterator[Any]:
        if self.config.data.multi_label:
            return (marks[None] for marks in self.indicators(records, self.labels))
        if self.facts["labels"]:
            return map(int, self.labels.outputs(records))
        return map(float, (scores_of(records) - self.offset) / self.facts["deviation"])

    def inputs_of(self, record: Labelled) -> list[tuple[str, ...]]:
        return [record.texts, record.texts[::-1]][: 2 if self.config.encoder.both_orders else 1]

    def encode(self, records: Sequence[Labelled]) -> Iterator[Example]:
        for orders, target in zip(self.pack(records), self._targets(records), strict=True):
            yield Example(orders, {"label": target})

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        outputs = len(self.facts["labels"]) or 1
        return text_head(self.encoder_method, self.facts["texts"] or 1, outputs, self.config, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        real, outputs = batch["real"][:, 0], outputs.sum(1)
        if self.config.data.multi_label:
            truth = batch["label"][:, 0]
            losses = optax.sigmoid_binary_cross_entropy(outputs, truth.astype(outputs.dtype))
            hits = ((outputs > 0) == truth).all(1)
            return {
                "label": Term(losses.mean(1).sum(where=real), real.sum()),
                "accuracy": Term(hits.sum(where=real), real.sum(), weight=0),
            }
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


def _checked_classes(labels: list[str], examples: int, source: Any) -> list[str]:
    if len(labels) < 2:
        raise UserError(
            f"Every example of {source} has the label {labels[0]!r}. Give examples "
            "of two classes or more, or name another column in data.label_field."
        )
    if len(labels) > max(examples / 2, 20):
        raise UserError(
            f"{source} has {len(labels):,} different labels in {examples:,} examples. Check "
            "data.label_field. If they are scores, set data.regression=true, and if they are "
            "lists, data.multi_label=true."
        )
    return labels


class Classifier(TaskModel[Labelled]):
    description = "a classifier"
    task: Classify

    def predict(self, texts: Sequence[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """Per text or pair: the `prediction` and, for labels, each one's `probabilities`.

        If an example may have several labels, the prediction lists those above one half.
        """
        if isinstance(texts, str):
            raise UserError("Give a list of texts, not one string.")
        records = [
            Labelled(f"text {number}", (text,) if isinstance(text, str) else tuple(text), "")
            for number, text in enumerate(texts)
        ]
        return list(self._predictions(records, self.labels))

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Labels are spelt as a named set spells them, so that they can be submitted."""
        path = held_out_source(path)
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
        return self._predictions(records, names)

    def _predictions(
        self, records: Sequence[Labelled], names: list[str]
    ) -> Iterator[dict[str, Any]]:
        for output in self._outputs(records, streamed=True):
            if not names:
                yield {"prediction": output.item()}
            elif self.task.config.data.multi_label:
                yield {
                    "prediction": [names[index] for index in np.flatnonzero(output > 0)],
                    "probabilities": dict(zip(names, expit(output).tolist(), strict=True)),
                }
            else:
                probabilities = dict(zip(names, softmax(output).tolist(), strict=True))
                yield {"prediction": names[output.argmax()], "probabilities": probabilities}

    def _outputs(self, records: Sequence[Labelled], streamed: bool = False) -> Iterator[np.ndarray]:
        """Per record, a logit for each class, or one score."""
        facts = self.task.facts
        self.task.check_texts(records)
        examples = ([Example(orders)] for orders in self.task.pack(records))
        for (by_order,) in self.outputs(examples, len(records), streamed):
            output = by_order.sum(0, dtype=np.float64)
            yield output if facts["labels"] else output * facts["deviation"] + self.task.offset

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
        row: Any = np.dtype((np.float64, (len(self.labels),)))
        if self.task.config.data.multi_label:
            truth = np.array([*self.task.indicators(records, self._spelt(named_set, spellings))])
            logits = np.fromiter(self._outputs(records), row)
            loss = np.logaddexp(0, np.where(truth, -logits, logits)).mean()
            metrics = multi_label_metrics(truth, logits > 0)
        elif self.labels:
            truth = self._spelt(named_set, spellings).outputs(records)
            logits = np.fromiter(self._outputs(records), row)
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
        if head is None:
            return None
        if self.labels:
            return dataclasses.replace(head, multi_label=bool(self.task.config.data.multi_label))
        offset, deviation = self.task.offset, self.task.facts["deviation"]
        return dataclasses.replace(
            head, kernel=head.kernel * deviation, bias=head.bias * deviation + offset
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


def multi_label_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """F1 over all decisions and averaged over the labels, and the fraction of exact sets."""
    hits, occurring = (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0)
    by_label = 2 * hits[occurring > 0] / occurring[occurring > 0]
    return {
        "f1": float(2 * hits.sum() / max(occurring.sum(), 1)),
        "macro_f1": float(by_label.sum() / max(len(by_label), 1)),
        "accuracy": float((truth == predicted).all(1).mean()),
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
    """By default, on the run's named set or its validation rows.

    `labels` gives the data's name for each of the model's outputs, if the two differ.
    """
    own = model.task.config.data.set
    data = data or own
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
    data: str | None,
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
    records, protocol = model.sample(data, limit)
    metrics = model.measure(records, name, spellings)
    positive = model.positive(name, spellings)
    f1_rule = "mean over the classes" if positive is None else f"of {model.labels[positive]!r}"
    if config.data.multi_label:
        f1_rule = "over all labels, each predicted where its probability is above 0.5"
    protocol |= {
        "labels": ", ".join(model.labels) or None,
        "f1": f1_rule if "f1" in metrics else None,
    }
    return Result(task=task, protocol=protocol, examples=len(records), metrics=metrics)


def _outcomes(labels: list[str]) -> str:
    return f"the labels {', '.join(labels)}" if labels else "scores"
