"""The `Encoder` interface, which downstream tasks are written against."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpt.core.featurizer import Featurizer
from jaxpt.core.interfaces import Model


@dataclasses.dataclass(frozen=True)
class LinearHead:
    """A task's output layer, in the form that other tools share: one matrix on the top layer."""

    task: str  # classify and multiple_choice read the pooled vector; tag and span, each position
    labels: tuple[str, ...]  # one per output; empty for regression, choices and spans
    kernel: np.ndarray  # (dim, outputs)
    bias: np.ndarray


class Encoder(Model, abc.ABC):
    """A model that gives each word of a text a vector."""

    description = "an encoder"

    @abc.abstractmethod
    def featurizer(self) -> Featurizer: ...

    @abc.abstractmethod
    def encoder_weights(self) -> Mapping[str, Any]:
        """The weights of the featurizer's network, by name."""

    def linear_head(self) -> LinearHead | None:
        """The output layer of a fine-tuned model, if it has that form."""
        return None
