"""What the runner asks of a pre-training method or a downstream task.

A method is made in two stages. `prepare` runs once, when a run folder is created, and reads the
data to make assets such as a vocabulary. From then on the config and the assets alone make the
method, which is why a run folder opens without its data.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from etils import epath
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from jaxpt.models import Model
from jaxpt.sharding import Weights
from jaxpt.utils.errors import UserError

Assets = Mapping[str, bytes]  # file name to content, stored in the run's `tokenizer/`
Batch = Mapping[str, Any]  # arrays whose first axis is the example


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One part of a loss, as a sum and the number of things summed.

    The objective is the sum over terms of weight * total / count, with totals and counts taken
    over the global batch, so accumulation and sharding are exact. The count should depend on the
    batch alone. A term of weight 0, such as an accuracy, is only reported.
    """

    total: ArrayLike
    count: ArrayLike
    weight: ArrayLike = 1.0


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """What the config names from earlier models, loaded by the runner."""

    inits: tuple[Model, ...] = ()  # `init=MODEL`, or `init=[A,B]`
    tokenizer: epath.Path | None = None  # the folder of `tokenizer.source`'s files

    @property
    def init(self) -> Model | None:
        """The one model to start from, for a method that cannot combine several."""
        if len(self.inits) > 1:
            raise UserError(f"This method's init takes one model, not {len(self.inits)}.")
        return self.inits[0] if self.inits else None


@dataclasses.dataclass(frozen=True)
class Context:
    """What a loss gets besides the model and the batch."""

    keys: jax.Array | None  # one random key per example in training; None in validation
    scalars: Mapping[str, jax.Array]  # the values of `Method.scalars`


class BaseMethod(abc.ABC):
    """The part of the contract that does not depend on how weights are updated."""

    # Config keys that runs of an earlier release lack, with the values that those runs imply.
    newer_keys: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        self.config = config
        self.assets = assets

    @classmethod  # noqa: B027 (an optional hook)
    def check(cls, config: ConfigDict) -> None:
        """Raises `UserError` for a value that cannot work, before any data is read."""

    @classmethod
    def sources(cls, config: ConfigDict) -> dict[str, Any]:
        """The data that training reads, by config key. A run refuses to resume if it changes."""
        return {f"data.{key}": config.data[key] for key in ("train", "valid") if config.data[key]}

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        """Makes the assets, and fills in the config keys that follow from the data or `init`."""
        return {}

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        """For `jaxpt plan`: `prepare` without the data. Sizes are the config's, content is made up.

        If the config names no data, `data.train` is a short text, which may do for `prepare`.
        """
        return cls.prepare(config, pretrained)

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """The model, with random weights."""

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The weights, by name, that are taken from `init`. The others start at random."""
        return init.weights()

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        """`warm_start`, if there is an `init`. A method that takes several overrides this."""
        return {} if pretrained.init is None else self.warm_start(pretrained.init)

    def precompute(self, weights: Weights) -> None:  # noqa: B027 (an optional hook)
        """Runs before the first step, also on resuming, for work that frozen weights decide."""

    def score(self, model: Any) -> dict[str, float | None]:
        """Validation metrics that are not sums over batches, such as F1."""
        return {}

    def publish(self, model: Any) -> Model:
        """Wraps the trained module in the interfaces that it offers."""
        return Model(model)


class Dataset(abc.ABC):
    """Batches as a function of the seed and the step, so that resuming needs no iterator."""

    examples: int  # in one epoch

    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    def batch_size(self, step: int) -> int:
        """The examples in the global batch. It may change with the step, as may shapes."""
        return self.config.train.batch_size

    def steps_for(self, epochs: float) -> int:
        return int(np.ceil(epochs * self.examples / self.config.train.batch_size))

    @abc.abstractmethod
    def batch(self, step: int, rows: range) -> Batch:
        """This host's rows of the global batch of a step, counted from 0."""

    def tokens(self, batch: Batch) -> int:
        """The number of tokens in a batch, for the speed in the log."""
        return max(np.size(array) for array in batch.values())

    def validation(self) -> Iterable[Batch]:
        """Whole batches of held-out data, the same on every host."""
        return ()


class Method(BaseMethod):
    """A method that is trained by the gradient of a loss, with the config's optimizer."""

    @abc.abstractmethod
    def dataset(self) -> Dataset: ...

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        """The named terms of the loss. Changes to the model's other variables are kept."""

    def scalars(self) -> dict[str, float]:
        """Numbers that reach `loss` at run time, so that a sweep over them compiles once."""
        return {}

    def stand_in_batch(self) -> Batch:
        """For `jaxpt plan`: the run's largest global batch. Only its shapes and types are read."""
        dataset = self.dataset()
        last = (self.config.train.steps or dataset.steps_for(self.config.train.epochs)) - 1
        return dataset.batch(last, range(dataset.batch_size(last)))


class State(NamedTuple):
    """Everything on the devices that a checkpoint holds."""

    weights: Weights
    optimizer: Any


class Measures(NamedTuple):
    """What a call of `Update.advance` saw."""

    terms: dict[str, Term]  # one total and count per step; entries past the last step are ignored
    tokens: ArrayLike  # in all of the call's steps
    flops: float = 0.0  # likewise, if the update counts them


class Update(abc.ABC):
    """Moves the state on by some steps. The runner calls it under `jax.set_mesh`."""

    @abc.abstractmethod
    def steps_for(self, epochs: float) -> int: ...

    @abc.abstractmethod
    def init(self, weights: Weights) -> Any:
        """The optimizer's first state: a tree of arrays. It must also work under `jax.jit`."""

    def reach(self, step: int) -> int:
        """The most steps that one call takes from `step`. Signals wait for a call to end."""
        return 1

    @abc.abstractmethod
    def advance(self, state: State, step: int, rates: np.ndarray) -> tuple[State, Measures]:
        """Takes one step per learning rate, from `step`, and may give up the state's arrays.

        The result must not depend on how the runner cuts the steps into calls.
        """

    def validate(self, weights: Weights) -> dict[str, Term]:
        """The loss on held-out data, if there is any."""
        return {}

    def stand_in_step(self) -> tuple[Callable[[State, Any], State], Any]:
        """For `jaxpt plan`: one step as a function of the state and some data, and such data."""
        raise UserError(f"To be planned, {type(self).__name__} must define stand_in_step.")


class SparseMethod(BaseMethod):
    """A method that brings its own update, because a step touches only a few rows of its tables."""

    @abc.abstractmethod
    def update(self, mesh: Mesh) -> Update: ...
