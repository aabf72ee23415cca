"""What a trained or imported model offers. Tasks and evaluations see nothing else of a method."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from jaxpt.core.errors import UserError

Interface = TypeVar("Interface", bound="Model")


class Model:
    """A trained or imported model."""

    description: ClassVar[str] = "a model"

    def __init__(self, module: Any = None) -> None:
        self.module = module  # the NNX module, where the model has one

    def weights(self) -> dict[str, Any]:
        """The module's arrays, under their names in checkpoints."""
        from jaxpt.core.weights import weights_of

        return {} if self.module is None else weights_of(self.module)


def require(model: Model, interface: type[Interface], purpose: str) -> Interface:
    """The model, if it offers the interface."""
    if not isinstance(model, interface):
        raise UserError(f"{purpose} needs {interface.description}, not {model.description}.")
    return model


class Predictor(Model, abc.ABC):
    """A model that `jaxpt predict` can run on a file."""

    description = "a model that predicts"

    @abc.abstractmethod
    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """One record per example of the file, in order. Each has a `prediction`."""


class LanguageModel(Model, abc.ABC):
    """A model of the probability of text. Logarithms are natural."""

    description = "a language model"

    context_length: int  # the most tokens that the model sees at once

    @abc.abstractmethod
    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """Per (context, continuation): its log-probability, and whether it is the greedy one."""

    @abc.abstractmethod
    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        """Per text of any length: its log-probability, and the number of tokens scored.

        Windows start `stride` tokens apart, and score the tokens that no earlier window has. The
        first token of a window is never scored by it. Both sizes default to the context length.
        """

    @abc.abstractmethod
    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> list[str]:
        """The continuation of each prompt. It is greedy unless an option asks for sampling."""
