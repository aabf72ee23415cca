"""A class or a score for a text, or for a pair of texts.

    loss = - log P(label | text), or ((score - prediction) / deviation of the training scores)^2

Devlin, Chang, Lee and Toutanova (2019), "BERT", section 4.1. With `encoder.both_orders`, the
outputs for the two orders of a pair are added, as for similarity in GPT's paper.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.core.encoder import LinearHead
from jaxpt.core.encoding import gathered, pack_truncated
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.featurizer import Packed
from jaxpt.core.method import Batch, Term
from jaxpt.core.progress import notice
from jaxpt.data.labelled import Labelled, read_labelled, set_name
from jaxpt.data.labelled_sets import LABELLED_SETS
from jaxpt.tasks.base import Task, read_all
from jaxpt.tasks.batches import Example
from jaxpt.tasks.classify.config import classify_config, layouts_of
from jaxpt.tasks.classify.labels import Labels, are_scores, labels_of, scores_of
from jaxpt.tasks.classify.model import Classifier
from jaxpt.tasks.heads import TEXT_HEADS, class_terms, text_head
from jaxpt.tasks.network import TaskNetwork

_SIMILARITY_SETS = ("mrpc", "qqp", "stsb")


class Classify(Task[Labelled]):
    """The facts are `labels`, `texts` per example and, for scores, `mean` and `deviation`."""

    name = "classify"
    head_kinds = TEXT_HEADS
    linear_reads_pooled = True
    unread_keys = ()

    @classmethod
    def check(cls, config: ConfigDict) -> None:
        super().check(config)
        if config.data.set is not None:
            require_choice("data.set", config.data.set, LABELLED_SETS)

    @classmethod
    def read(cls, config: ConfigDict, source: Any) -> list[Labelled]:
        return read_all(source, lambda file: read_labelled(file, layouts_of(config)))

    @classmethod
    def stand_in_records(cls, config: ConfigDict) -> list[Labelled]:
        name = config.data.set or set_name(config.data.train)
        labels = (LABELLED_SETS[name].labels if name else ()) or ("0", "1")
        return [Labelled("a stand-in", ("One text.", "Another."), label) for label in labels]

    @classmethod
    def imported(cls, head: LinearHead) -> tuple[ConfigDict, dict[str, Any]]:
        facts = {"labels": list(head.labels), "texts": None, "mean": 0.0, "deviation": 1.0}
        config = classify_config()
        config.encoder.both_orders = False
        return config, facts

    @classmethod
    def main_metric(cls, facts: Mapping[str, Any]) -> str:
        return "accuracy" if facts["labels"] else "spearman"

    @classmethod
    def describe(cls, config: ConfigDict, records: Sequence[Labelled]) -> dict[str, Any]:
        data = config.data
        data.set = data.set or set_name(data.train)
        known = list(LABELLED_SETS[data.set].labels) if data.set else None
        if data.regression is None:
            data.regression = are_scores(records) if known is None else not known
            if data.regression and known is None:
                notice("The labels are taken as scores. For classes, set data.regression=false.")
        facts: dict[str, Any] = {"texts": len(records[0].texts), "labels": []}
        _decide_on_orders(config, facts["texts"])
        if data.regression:
            scores = scores_of(records)
            return facts | {"mean": scores.mean(), "deviation": scores.std() or 1.0}
        facts["labels"] = known or labels_of(records)
        if len(facts["labels"]) < 2:
            raise UserError(
                f"Every example of {data.train} has the label {records[0].label!r}. Give examples "
                "of two classes or more, or name another column in data.label_field."
            )
        if not known and len(facts["labels"]) > max(len(records) / 2, 20):
            raise UserError(
                f"{data.train} has {len(facts['labels']):,} different labels in {len(records):,} "
                "examples. Check data.label_field. If they are scores, set data.regression=true."
            )
        return facts

    @functools.cached_property
    def labels(self) -> Labels:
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
        if encoder.get("both_orders"):
            swapped = pack_truncated(self.featurizer, [t[::-1] for t in texts], encoder.max_length)
            orders.append(packed for packed, _ in swapped)
        return zip(*orders, strict=True)

    def encode(self, records: Sequence[Labelled]) -> list[Example]:
        pairs = zip(gathered(self.pack(records), len(records)), self._targets(records), strict=True)
        return [Example(orders, {"label": target}) for orders, target in pairs]

    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        outputs = len(self.facts["labels"]) or 1
        return text_head(self.featurizer, self.facts["texts"] or 1, outputs, self.config, rngs)

    def task_loss(self, model: TaskNetwork, outputs: jax.Array, batch: Batch) -> dict[str, Term]:
        real, outputs = batch["real"][:, 0], outputs.sum(1)
        if self.facts["labels"]:
            return class_terms(outputs, batch["label"], real)
        errors = jnp.square(outputs[:, 0] - batch["label"])
        return {"score": Term(errors.sum(where=real), real.sum())}

    def publish(self, model: TaskNetwork) -> Classifier:
        return Classifier(self, model)


def _decide_on_orders(config: ConfigDict, texts: int) -> None:
    """Only for similarity is `encoder.both_orders` left to the encoder's recipe."""
    data, both_orders = config.data, config.encoder.get("both_orders")
    if both_orders and texts == 1:
        raise UserError(f"encoder.both_orders is for pairs, and {data.train} has single texts.")
    is_similarity = texts == 2 and (data.regression or data.set in _SIMILARITY_SETS)
    if both_orders is None and not is_similarity and "both_orders" in config.encoder:
        config.encoder.both_orders = False
