"""A model that gives a text, or a pair of texts, a class or a score."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import log_softmax, softmax

from jaxpt.core.encoder import LinearHead
from jaxpt.core.errors import UserError
from jaxpt.core.progress import warn
from jaxpt.data.corpus import warn_of_training_split
from jaxpt.data.labelled import Labelled, read_unlabelled, set_name
from jaxpt.data.labelled_sets import LABELLED_SETS
from jaxpt.tasks.batches import Example
from jaxpt.tasks.classify.config import layouts_of
from jaxpt.tasks.classify.labels import Labels, scores_of
from jaxpt.tasks.classify.metrics import class_metrics, score_metrics
from jaxpt.tasks.model import Metrics, TaskModel

if TYPE_CHECKING:
    from jaxpt.tasks.classify.task import Classify


class Classifier(TaskModel[Labelled]):
    description = "a classifier"

    task: "Classify"

    @property
    def labels(self) -> list[str]:
        """The classes, in the order of the outputs. A model of scores has none."""
        return list(self.task.facts["labels"])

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
        records, names = (
            read_unlabelled(path, layouts_of(self.task.config, trained=True)),
            self.labels,
        )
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
                shares = softmax(output)
                probabilities = dict(zip(names, shares.tolist(), strict=True))
                yield {"prediction": names[shares.argmax()], "probabilities": probabilities}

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
        known = LABELLED_SETS.get(named_set or self.task.config.data.set)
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
        known = LABELLED_SETS.get(named_set or self.task.config.data.set)
        return Labels(spellings or self.labels, known.labels if known else {})

    def linear_head(self) -> LinearHead | None:
        head = None if self.task.config.encoder.get("both_orders") else super().linear_head()
        if head is None or self.labels:
            return head
        mean, deviation = self.task.facts["mean"], self.task.facts["deviation"]
        return dataclasses.replace(
            head, kernel=head.kernel * deviation, bias=head.bias * deviation + mean
        )
