"""What the runner asks of a pre-training method or a downstream task.

A method is made in two stages. `resolve` runs once, when a run folder is created: it reads the
data, makes assets such as a vocabulary, and fills in the config. From then on the config and the
assets alone make the method, which is why a run folder opens without its data.
"""

import abc
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
import optax
from etils import epath
from flax import nnx
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from jaxpt import registry
from jaxpt.config import Config, Lora, flatten
from jaxpt.data import seen
from jaxpt.data.corpus import Corpus
from jaxpt.data.datasets import Batch as Batch
from jaxpt.data.datasets import BatchRamp
from jaxpt.data.datasets import Dataset as Dataset
from jaxpt.data.held_out import Corpora
from jaxpt.data.mixture import is_mixture, mixed, sources_of
from jaxpt.data.seen import History, Kind, Seen, joined
from jaxpt.layers.cross_entropy import Head
from jaxpt.layers.lora import merged_weights, with_adapters
from jaxpt.models import Model
from jaxpt.optimizers import make_optimizer
from jaxpt.optimizers.layouts import Layouts, layouts_of
from jaxpt.optimizers.mup import STANDARD, Mup
from jaxpt.optimizers.schedules import Rates, learning_rates, tabulated
from jaxpt.sharding import AbstractModel, Frozen, Weights, constrain, weights_of
from jaxpt.utils import hosts
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike

Assets = Mapping[str, bytes]  # file name to content, stored in the run's `tokenizer/`
Z_WEIGHT = "train.z_loss"  # the key, and its name among the scalars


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
    dry_run: bool = False  # in `jaxpt plan`: make dummy assets of the config's sizes, without data

    @property
    def init(self) -> Model | None:
        """The one model to start from, for a method that cannot combine several."""
        if len(self.inits) > 1:
            raise UserError(f"This method's init takes one model, not {len(self.inits)}.")
        return self.inits[0] if self.inits else None

    @functools.cached_property
    def data_history(self) -> History:
        """What the models in `init` were trained on."""
        return joined(init.data_history for init in self.inits)

    def training_text(self, config: Config) -> Corpus | None:
        """What a tokenizer may learn from: no held-out text. None in a dry run."""
        text = self.data_history.get("text", Seen())
        return None if self.dry_run else Corpora(config, text).train


@dataclasses.dataclass(frozen=True)
class Context:
    """What a loss gets besides the model and the batch."""

    keys: jax.Array | None  # one random key per example in training; None in validation
    scalars: Mapping[str, jax.Array]  # the values of `Method.scalars`

    @property
    def z_weight(self) -> jax.Array | None:
        """The value of `train.z_loss`. None if that is unset, and in validation."""
        return None if self.keys is None else self.scalars.get(Z_WEIGHT)

    def z_terms(self, total: Any, count: Any) -> dict[str, Term]:
        """The term for a sum of (log Z)², if the z-loss applies."""
        return {} if self.z_weight is None else {"z_loss": Term(total, count, self.z_weight)}


class BaseMethod(abc.ABC):
    """The part of the contract that does not depend on how weights are updated."""

    config_class: ClassVar[type[Config]] = Config
    """The frozen dataclass of the method's keys. Without one, `self.config` is a `ConfigDict`."""

    ignores_length: ClassVar[bool] = False
    """Set it if only the learning rate depends on the run's length and `schedule.*`. A sweep over
    these then trains the steps that its trials have in common once."""

    data_kind: ClassVar[Kind] = "text"
    # What `init` was trained on, and that with the run's own data. The runner sets them.
    init_data_history: History = MappingProxyType({})
    data_history: History = MappingProxyType({})

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        registry.register(cls)

    def __init__(self, config: Config | ConfigDict, assets: Assets) -> None:
        frozen = self.config_class.of(config)
        self.config: Any = frozen.editable() if self.config_class is Config else frozen
        self.assets = assets

    def with_keys(self, values: Mapping[str, Any]) -> Self:
        """The same method and assets, with other values for some dotted keys."""
        method = type(self)(self.config_class.of(self.config).replace(values), self.assets)
        method.init_data_history, method.data_history = self.init_data_history, self.data_history
        return method

    @property
    def seen_by_init(self) -> Seen:
        return self.init_data_history.get(self.data_kind, Seen())

    def trained_on(self) -> Seen | None:
        """The keys of the training data. Without them, a run knows its data by whole files."""
        corpora = vars(self).get("corpora")
        return corpora.trained_on() if isinstance(corpora, Corpora) else None

    def validated_on(self) -> str | None:
        """A digest of what validation scores. A sweep ranks only runs that agree in it."""
        corpora = vars(self).get("corpora")
        return corpora.validated_on() if isinstance(corpora, Corpora) else None

    def stored_history(self) -> bytes:
        return seen.to_bytes({"init": self.init_data_history, "all": self.data_history})

    @functools.cached_property
    def corpora(self) -> Corpora:
        """`train` and `valid`: the run's text, each a `Corpus`, with no line in common."""
        return Corpora(self.config, self.seen_by_init)

    @classmethod  # noqa: B027 (an optional hook)
    def check(cls, config: Any) -> None:
        """Raises `UserError` for a value that cannot work, before any data is read."""

    @classmethod
    def sources(cls, config: Any) -> dict[str, Any]:
        """The data that training reads, by config key. A run refuses to resume if it changes."""
        return {f"data.{key}": config.data[key] for key in ("train", "valid") if config.data[key]}

    @classmethod
    def resolve(cls, config: Any, pretrained: Pretrained) -> tuple[Config, Assets]:
        """A new config, with what follows from the data and from `init`, and the assets."""
        return config, {}

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        """`resolve` for a `ConfigDict`: returns the assets, and fills in the keys in place."""
        given = cls.config_class.of(config)
        resolved, assets = cls.resolve(given, pretrained)
        before = flatten(given)
        with config.ignore_type():
            for key, value in flatten(resolved).items():
                if (key, value) not in before.items():
                    section, _, name = key.rpartition(".")
                    (config[section] if section else config)[name] = value
        return assets

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        """`prepare` for `jaxpt plan`. If the config names no data, `data.train` is a short text."""
        return cls.prepare(config, dataclasses.replace(pretrained, dry_run=True))

    @classmethod
    def has_own_optimizer(cls) -> bool:
        return getattr(cls, "optimizer", None) not in (None, Method.optimizer)

    @classmethod
    def has_own_schedule(cls) -> bool:
        return cls.learning_rate_schedule is not BaseMethod.learning_rate_schedule

    def learning_rate_schedule(self, total_steps: int) -> optax.Schedule:
        """Any optax schedule: the learning rate at a step, counted from 0.

        The default is the config's. It is computed before training, and is not compiled in.
        """
        rates = learning_rates(self.config, np.arange(total_steps), total_steps)
        return lambda step: jax.numpy.asarray(rates)[step]

    def steps_alike(self, total_steps: int, other_total: int) -> int:
        """How many steps two runs of different lengths begin alike, but for the learning rate."""
        return min(total_steps, other_total)

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """The network, with random weights. Training, evaluation and tasks all call this one."""

    @functools.cached_property
    def abstract_model(self) -> AbstractModel[Any]:
        """The structure of the network that is trained, without values. It is traced once."""
        if not self._has_adapters:
            return AbstractModel(self.build)
        return AbstractModel(lambda rngs: self.adapted(self.build(rngs), rngs))

    @property
    def _has_adapters(self) -> bool:
        return isinstance(keys := self.config.get("lora"), Lora) and keys.rank is not None

    def adapted(self, network: Any, rngs: nnx.Rngs) -> nnx.Module:
        """What is trained under `lora.rank`: the built network, frozen and with adapters."""
        return with_adapters(network, self.config.lora, rngs)

    @functools.cached_property
    def _without_adapters(self) -> Self:
        return self.with_keys({"lora": Lora()})

    def check_network(self, model: Any) -> None:  # noqa: B027 (an optional hook)
        """Raises `UserError` if the network lacks something. It is traced before the first step."""

    def check_outputs(self, model: Any) -> None:  # noqa: B027 (an optional hook)
        """Like `check_network`, for faults that show only in values. A new run calls it once."""

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The weights, by name, that are taken from `init`. The others start at random."""
        return init.weights()

    def matching_weights(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of a starting model's weights that this network has. It may lack a head."""
        taken = {name: weights[name] for name in self.abstract_model.names() if name in weights}
        if not taken:
            raise UserError(
                f"init has none of the weights of {type(self).__name__}'s network. Start from a "
                "run of the same method, or take only the tokenizer with tokenizer.source=MODEL."
            )
        return taken

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        """`warm_start`, if there is an `init`. A method that takes several overrides this."""
        given = {} if pretrained.init is None else self.warm_start(pretrained.init)
        frozen = self.abstract_model.names(Frozen) if self._has_adapters else []
        if lacking := [name for name in frozen if name not in given]:
            raise UserError(
                f"init lacks {len(lacking)} weight(s) of this network, which LoRA would leave "
                f"random. Train them too: lora.also_train=[{','.join(lacking)}]"
            )
        return given

    def precompute(self, weights: Weights) -> None:  # noqa: B027 (an optional hook)
        """Runs before the first step, also on resuming, for work that frozen weights decide."""

    def score(self, model: Any) -> dict[str, float | None]:
        """Validation metrics that are not sums over batches, such as F1."""
        return {}

    def publish(self, model: Any) -> Model:
        """Wraps the trained module in the interfaces that it offers."""
        return Model(model)

    def as_model(self, module: nnx.Module, metrics: Mapping[str, Any] | None = None) -> Model:
        """`publish`, with the module in evaluation mode, and with what it needs to be saved.

        Adapters are merged, so the model is like one whose weights were trained whole.
        """
        if self._has_adapters:
            plain, weights = self._without_adapters, weights_of(module) | merged_weights(module)
            plain.init_data_history, plain.data_history = self.init_data_history, self.data_history
            return plain.as_model(plain.abstract_model.merge(weights), metrics)
        module.eval()
        model = self.publish(module)
        if getattr(model, "module", None) is None:
            model.module = module
        model.method, model.metrics = self, dict(metrics or {})
        model._whole = None if model.module is module else module
        return model

    def save(self, module: nnx.Module, path: PathLike) -> None:
        """Writes a run folder that holds these weights, and no training state."""
        from jaxpt.storage.outputs import Output
        from jaxpt.storage.run_folder import RunFolder  # Orbax takes a second to import

        hosts.on_leader(lambda: bool(Output(path, "save", overwrite=None, is_folder=True)))
        config = self.config_class.of(self.config).replace({"checkpoint.average": 1})
        code = registry.source_of(type(self))
        history, built = self.stored_history(), AbstractModel(self.build)
        RunFolder(path).write_model(config, self.assets, history, code, built, module)


class Method(BaseMethod):
    """A method that is trained by the gradient of a loss, with the config's optimizer."""

    likelihood_term: ClassVar[str | None] = None
    """The term of the loss that is a whole text's cross-entropy. It gives `valid/bits_per_byte`."""
    pads_batches: ClassVar[bool] = False  # its dataset adds spare rows, to divide among any devices

    @abc.abstractmethod
    def dataset(self) -> Dataset:
        """The training and validation batches."""

    def mixture(
        self, make: Callable[[Corpus, Corpus | None], Dataset], ramp: BatchRamp | None = None
    ) -> Dataset:
        """For `dataset`: `make(train, valid)` for each source, mixed by `data.weights`."""
        sources = sources_of(self.config, self.corpora)
        parts = [make(source.train, source.valid) for source in sources]
        dataset = mixed(self.config, parts, ramp)
        if self.likelihood_term:
            dataset.valid_bytes = self.corpora.valid_bytes()
        return dataset

    @abc.abstractmethod
    def loss(self, model: Any, batch: Batch, context: Context) -> dict[str, Term]:
        """The named terms of the loss. Changes to the model's other variables are kept."""

    def optimizer(self, learning_rate: jax.Array) -> optax.GradientTransformation:
        """Any optax transformation, given the schedule's value at the step.

        The default is the config's. It is made inside the compiled step, and sees the weights as a
        flat dictionary, by their names in checkpoints.
        """
        config, factors, layouts = self.config, self.learning_rate_factors(), self.weight_layouts
        return make_optimizer(
            config.optimizer, learning_rate, None, factors, layouts, config.precision, self.mup
        )

    @property
    def mup(self) -> Mup:
        """The multipliers of μP. A Transformer method has them from `model.base_dim`."""
        return STANDARD

    def activations(self, model: Any, batch: Batch) -> dict[str, jax.Array]:
        """What `coordinate_check` watches on a training batch, by name: states and logits."""
        return {}

    @functools.cached_property
    def weight_layouts(self) -> Layouts:
        """Which axes of each trained weight are stacked layers, and which are matrices."""
        return layouts_of(self.abstract_model.merge(self.abstract_model.abstract()))

    def learning_rate_factors(self) -> dict[str, float]:
        """What multiplies the learning rate of some weights, by the start of their names."""
        return {}

    @classmethod
    def trained_width(cls, config: Any, assets: Assets) -> int:
        """The width of the built-in network that is trained, or 0. `precision=auto` goes by it.

        On a CPU only jaxpt's own layers gain from bfloat16.
        """
        width, is_built_in = config.get("model.dim"), cls.build.__module__.startswith("jaxpt.")
        return width if is_built_in and isinstance(width, int) else 0

    def scalars(self) -> dict[str, float]:
        """Hyperparameters that reach `loss` as `context.scalars`, so that a sweep compiles once."""
        return {}

    def stand_in_batch(self) -> Batch:
        """For `jaxpt plan`: the run's largest global batch. Only its shapes and types are read."""
        dataset = self.dataset()
        last = (self.config.train.steps or dataset.steps_for(self.config.train.epochs)) - 1
        return dataset.batch(last, range(dataset.batch_size(last)))

    def stand_in_tokens(self) -> int | None:
        """The tokens in that batch, for `train.tokens`. None if they follow from the data."""
        is_the_datasets = type(self).stand_in_batch is Method.stand_in_batch
        return self.dataset().tokens(self.stand_in_batch()) if is_the_datasets else None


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

    def tokens_per_step(self) -> float:
        """The mean, for `train.tokens`. 0 if it is not known."""
        return 0.0

    def steps_per_call(self, step: int) -> int:
        """The most steps that one call takes from `step`. Signals wait for a call to end."""
        return 1

    @abc.abstractmethod
    def advance(
        self, state: State, step: int, learning_rates: np.ndarray
    ) -> tuple[State, Measures]:
        """Takes one step per learning rate, from `step`, and may give up the state's arrays.

        The result must not depend on how the runner cuts the steps into calls.
        """

    def validate(self, weights: Weights) -> dict[str, Term]:
        """The loss on held-out data, if there is any."""
        return {}

    def dummy_step(self) -> tuple[Callable[[State, Any], State], Any]:
        """For `jaxpt plan`: one step as a function of the state and some data, and such data."""
        raise UserError(f"To be planned, {type(self).__name__} must define dummy_step.")


class SparseMethod(BaseMethod):
    """A method that brings its own update, because a step touches only a few rows of its tables."""

    whole: "SparseMethod | None" = None  # for one source of a mixture, the method of all of them

    @abc.abstractmethod
    def update(self, mesh: Mesh) -> Update: ...

    def by_source(self) -> Sequence["SparseMethod"]:
        """A copy for each source of a mixture, with its `corpora`. Their updates take turns."""
        if not is_mixture(self.config):
            return [self]
        parts = []
        for source in sources_of(self.config, self.corpora):
            parts.append(part := self.with_keys({}))
            vars(part).update(corpora=source, whole=self)
        return parts


def learning_rates_of(method: BaseMethod, total_steps: int) -> Rates:
    if method.has_own_schedule():
        return tabulated(method.learning_rate_schedule, total_steps).__getitem__
    return functools.partial(learning_rates, method.config, total_steps=total_steps)


def note_another_method(kind: type[BaseMethod], of_init: object) -> None:
    """Says so if `init` was trained by a class whose code this one does not have."""
    if not issubclass(kind, other := type(of_init)) and other.__name__ != kind.__name__:
        notice(f"init was trained as {other.__name__}. Only its weights are taken.")


def offers(network: object, ability: str, *, over: str) -> bool:
    """Whether a network has a method that is a faster or richer form of its method `over`.

    It does not count if `over` has been overridden since, because it would bypass the override.
    """
    for scope in (vars(network), *map(vars, type(network).__mro__)):
        if ability in scope or over in scope:
            return ability in scope
    return False


def fastest_logits(network: Any, states: jax.Array) -> jax.Array:
    """`logits`, or the built-in networks' wider form, whose last columns are minus infinity."""
    is_offered = offers(network, "padded_logits", over="logits")
    return (network.padded_logits if is_offered else network.logits)(states)


def fused_head(
    network: Any, *arguments: Any, over: tuple[str, ...] = ("logits", "padded_logits")
) -> Head | None:
    """What the fused loss takes in place of the methods `over`, if the network offers it.

    A network may also give the name `output_layer` to whatever computes its logits.
    """
    is_method = inspect.ismethod(getattr(network, "output_layer", None))
    if not (is_method and all(offers(network, "output_layer", over=name) for name in over)):
        return None
    head = network.output_layer(*arguments)
    return None if isinstance(head, jax.Array) else head


def accepts(function: Callable[..., Any], *names: str) -> bool:
    """Whether a function takes these keyword arguments."""
    try:
        inspect.signature(function).bind_partial(**dict.fromkeys(names))
    except TypeError:
        return False
    return True


def require_methods(method: BaseMethod, network: Any, calls: Mapping[str, Sequence[str]]) -> None:
    """Refuses a network that lacks a method, or whose method does not take these arguments."""
    for name, arguments in calls.items():
        try:
            inspect.signature(getattr(network, name, None)).bind(*arguments)  # type: ignore[arg-type]
        except TypeError:
            raise UserError(
                f"{type(method).__name__}.build returns a {type(network).__name__}, which lacks "
                f"{name}({', '.join(arguments)}). Define it."
            ) from None


def require_shapes(network: Any, ids: jax.Array, states: Any, vocab_size: int) -> None:
    """Refuses a network whose `states` for these ids, or whose logits, have the wrong shape."""
    name = type(network).__name__
    if not hasattr(states, "shape") or states.shape[:-1] != ids.shape:
        raise UserError(
            f"{name}.__call__ must return states of shape (batch, length, dim). For ids of "
            f"shape {ids.shape} it gave {jax.tree.map(np.shape, states)}."
        )
    shape = network.logits(jax.numpy.zeros_like(states)).shape
    if shape[:-1] != ids.shape or shape[-1] < vocab_size:
        raise UserError(
            f"{name}.logits must give a logit for each of the tokenizer's {vocab_size:,} tokens. "
            f"For states of shape {states.shape} it gave {shape}."
        )


def require_logit_scale(method: Method, logits: Callable[[Any], Any], vocab_size: int) -> None:
    """Under μP, refuses a network whose `logits` come from a table, and lack the multiplier."""
    if not method.mup.is_on:
        return

    def program(base_dim: int) -> Any:
        built = method.with_keys({"model.base_dim": base_dim}).abstract_model
        return jax.make_jaxpr(lambda weights: logits(built.merge(weights)))(built.abstract()).jaxpr

    own, weights = program(base := method.config.model.base_dim), method.abstract_model.abstract()
    read = itertools.compress(sorted(weights), dce_jaxpr(own, [True])[1])
    if any(name.endswith("kernel") and weights[name].shape[-1] == vocab_size for name in read):
        return  # the head is a kernel, whose steps shrink with the width instead
    if str(own) == str(program(2 * base)):
        raise UserError(
            f"Under μP (model.base_dim), the network of {type(method).__name__} must multiply its "
            "logits by the method's mup.logits. Pass self.mup.logits to it in build."
        )


def outputs_differ(network: Any, outputs: Callable[[Any], tuple[jax.Array, jax.Array]]) -> bool:
    """Whether two outputs of a network, which should be equal, differ by more than rounding."""

    @jax.default_matmul_precision("highest")
    def difference(network: Any) -> jax.Array:
        # With noise on the weights, a branch that starts at zero shows what it will come to do.
        def noisy(weight: jax.Array) -> jax.Array:
            return weight + 0.02 * jax.random.normal(jax.random.key(0), weight.shape, weight.dtype)

        graph, weights, *rest = nnx.split(network, nnx.Param, ...)
        one, other = outputs(nnx.merge(graph, jax.tree.map(noisy, weights), *rest))
        return constrain(abs(one - other).max() / abs(one).max())

    traced = jax.jit(difference).trace(network)
    is_half_precision = "f16[" in str(traced.jaxpr)  # whatever the config says
    return bool(traced.lower().compile()(network) > (3e-2 if is_half_precision else 1e-4))
