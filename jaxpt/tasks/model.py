"""A trained task: its encoder for other tasks, and its outputs for scores and predictions."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxpt.core.encoder import Encoder, LinearHead
from jaxpt.core.encoding import gathered
from jaxpt.core.featurizer import Featurizer
from jaxpt.core.interfaces import Predictor
from jaxpt.core.progress import progress
from jaxpt.core.weights import weights_of
from jaxpt.tasks.batches import Example, inference_batches
from jaxpt.tasks.feature_cache import FeatureCache
from jaxpt.tasks.network import LinearOutput, TaskNetwork

if TYPE_CHECKING:
    from jaxpt.tasks.base import Task

Record = TypeVar("Record")  # one labelled item of a data file
Metrics = dict[str, float | None]

_RECORDS_AT_ONCE = 8192


class TaskModel(Encoder, Predictor, Generic[Record]):
    """A model that was trained on a task. It is an encoder again, for other tasks."""

    module: TaskNetwork
    feature_cache: FeatureCache | None = None  # for a run's validations, which repeat their inputs

    def __init__(self, task: "Task[Record]", module: TaskNetwork) -> None:
        super().__init__(module)
        self.task = task

    @abc.abstractmethod
    def measure(self, records: Sequence[Record]) -> Metrics:
        """The task's metrics. The one named `loss` picks a run's best checkpoint."""

    def featurizer(self) -> Featurizer:
        return self.task.featurizer

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.module.encoder)

    def layer_weights(self) -> dict[str, float]:
        """The learned share of each of the encoder's layers, and γ, named as in the run's log."""
        return {name: float(value) for name, value in self.module.layer_weights().items()}

    def linear_head(self) -> LinearHead | None:
        if self.task.config.head.kind != "linear":
            return None
        output: LinearOutput = self.module.head.output
        labels = tuple(self.task.facts.get("labels", ()))
        kernel, bias = np.asarray(output.kernel[...]), np.asarray(output.bias[...])
        return LinearHead(self.task.name, labels, kernel, bias, self.task.config.encoder.max_length)

    def outputs(
        self, records: Iterable[Sequence[Example]], count: int, streamed: bool = False
    ) -> Iterator[list[Any]]:
        """For each of `count` records, its examples' outputs as (choices, ...), still padded.

        If `streamed`, only a group of records is held at a time.
        """
        groups = math.ceil(count / _RECORDS_AT_ONCE) if streamed and count else 1
        # Groups are equal, because a short last one would be compiled with fewer rows.
        bounds, rest = [count * n // groups for n in range(groups + 1)], iter(records)
        for start, stop in itertools.pairwise(bounds):
            size = stop - start
            group = gathered(rest if stop == count else itertools.islice(rest, size), size)
            examples = [example for record in group for example in record]
            if self.feature_cache and examples:
                examples = list(self.feature_cache.with_states(self.module, examples))
            found = {}
            # The bar is gone before the caller prints, perhaps to the same terminal.
            with progress("Predicting", count, start) as bar:
                for batch in self._batches(examples, fitted=groups == 1):
                    found.update(batch)
                    bar.advance(size * len(batch) / len(examples))
            in_order = map(found.pop, range(len(examples)))
            yield from ([next(in_order) for _ in record] for record in group)

    def _batches(self, examples: Sequence[Example], fitted: bool) -> Iterator[dict[int, Any]]:
        """Per batch, the outputs by the example's index."""
        graph, state = nnx.split(self.module)
        for group, batch in inference_batches(examples, self.task.config, fitted):
            leaves, tree = jax.tree.flatten(jax.device_get(self.task.forward(graph, state, batch)))
            yield {
                index: jax.tree.unflatten(
                    tree, (x[row, : len(examples[index].inputs)] for x in leaves)
                )
                for row, index in enumerate(group.tolist())
            }
