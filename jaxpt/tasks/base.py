"""What every task shares: a head trained on any encoder, its data, and the trained model."""

import abc
import contextlib
import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt import registry
from jaxpt.data import catalogue
from jaxpt.data.corpus import Source, files_of
from jaxpt.encoder import (
    BaseEncoderMethod,
    Encoder,
    LinearHead,
    Packed,
    Text,
    gathered,
    pack_truncated,
    stored_encoder,
)
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.methods.stack import Stack, stack_of
from jaxpt.models import Model, Predictor, WordVectors, require
from jaxpt.sharding import Weights, constrain, weights_of
from jaxpt.tasks.batches import Example, TaskDataset, collate, inference_batches
from jaxpt.tasks.configs import TaskConfig
from jaxpt.tasks.feature_cache import FeatureCache, is_worthwhile
from jaxpt.tasks.heads import LinearOutput, TaskNetwork, mix_spec
from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields

Record = TypeVar("Record")  # one labelled item of a data file
TypedConfig = TypeVar("TypedConfig", bound=TaskConfig)
Facts = dict[str, Any]  # as JSON
Metrics = dict[str, float | None]

_FACTS_FILE, _FORMAT = "task.json", 1  # a task's other assets are its encoder's
_AUXILIARY_WEIGHT = "encoder.auxiliary_weight"
_RECORDS_AT_ONCE = 8192


class Task(Method, Generic[TypedConfig, Record]):
    """A head on any encoder. `facts` is what the training data decided, such as the `labels`."""

    config: TypedConfig
    name: ClassVar[str]  # as `task_recipe` and `LinearHead.task` call it
    linear_reads_pooled: ClassVar[bool] = False  # and not the states, where a stack has its mixes
    unread_keys: ClassVar[Sequence[str]] = ("data.text_field",)

    def __init__(self, config: TypedConfig, assets: Assets) -> None:
        super().__init__(config, assets)
        with stored_fields(assets[_FACTS_FILE], "task", _FORMAT) as fields:
            self.facts: Facts = {"labels": [], **fields["facts"]}
        encoders_assets = {name: file for name, file in assets.items() if name != _FACTS_FILE}
        self.encoder_method = stored_encoder(encoders_assets, self.config.precision)

    # What each task defines.

    @classmethod
    @abc.abstractmethod
    def read(cls, config: TypedConfig, source: Any) -> list[Record]:
        """The labelled records of `data.train` or `data.valid`."""

    @classmethod
    @abc.abstractmethod
    def dummy_records(cls, config: TypedConfig) -> list[Record]:
        """For `jaxpt plan`: a few records. They may be short, since batches are padded."""

    @classmethod
    def describe(cls, config: TypedConfig, records: Sequence[Record]) -> tuple[TypedConfig, Facts]:
        """The config with the task's own keys filled in, and the facts, from `data.train`."""
        return config, {}

    @classmethod
    def describe_imported(cls, config: TypedConfig, head: LinearHead) -> tuple[TypedConfig, Facts]:
        """The same for a model that another tool has fine-tuned."""
        return config, {}

    @classmethod
    def main_metric(cls, facts: Facts) -> str:
        """The one score by which a table compares models on a user's data."""
        return "accuracy"

    def check_records(self, records: Sequence[Record]) -> None:
        """Refuses records that the trained model could not be scored on."""

    @abc.abstractmethod
    def encode(self, records: Sequence[Record]) -> list[Example]:
        """The training examples. A record may give several."""

    @abc.abstractmethod
    def build_head(self, rngs: nnx.Rngs) -> nnx.Module:
        """Maps `Features` and keys to outputs. A linear head has a `LinearOutput` as `output`."""

    @abc.abstractmethod
    def task_loss(self, model: TaskNetwork, outputs: Any, batch: Batch) -> dict[str, Term]:
        """The loss of outputs of shape (examples, choices, ...), where `batch["real"]`."""

    @abc.abstractmethod
    def publish(self, model: TaskNetwork) -> "TaskModel[Record]": ...

    # Starting a run.

    @classmethod
    def resolve(cls, config: TypedConfig, pretrained: Pretrained) -> tuple[TypedConfig, Assets]:
        """Reads the labels, applies the encoder's recipe, and stores the encoder's method."""
        asked, dry_run = config, pretrained.dry_run
        with _quietly():
            records = cls.dummy_records(config) if dry_run else cls.read(config, config.data.train)
        config, facts = cls.describe(config, records)
        methods = [method for method, _ in _encoders(pretrained)]
        # A stack holds its kind of mix, and its recipe leaves `encoder.mix` at the default.
        method = methods[0] if len(methods) == 1 else stack_of(methods, mix_spec(config.encoder))
        config = config.with_recipe(method.task_recipe(cls.name), method.max_positions)
        if not dry_run:
            cls._notice_unread_keys(asked, config.head.kind, is_stack=len(methods) > 1)
            examples = len(split(config, records).training)
            is_whole_set = catalogue.is_named(config.data.train) and not config.data.train_examples
            if not (asked.train.steps or asked.train.epochs or is_whole_set):
                config = config.with_enough_epochs(examples)
            config = config.with_checkpoint_interval(examples)
        return config, _assets(method, facts)

    @classmethod
    def _notice_unread_keys(cls, asked: TaskConfig, head: str, is_stack: bool) -> None:
        unread = dict.fromkeys(cls.unread_keys, f"in the task {cls.name}")
        if head == "linear":
            names = ["head.dim"]
            if cls.linear_reads_pooled or not is_stack:
                names += ["encoder.mix", "encoder.layer_norm", "encoder.gamma"]
            unread |= dict.fromkeys(names, "under head.kind=linear")
        defaults = cls.config_class()
        for key, where in unread.items():
            if asked[key] != defaults[key]:
                notice(f"{key} has no effect {where}.")

    def with_keys(self, values: Mapping[str, Any]) -> Self:
        task = super().with_keys(values)
        task.encoder_method.share_shapes(self.encoder_method)
        return task

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        if not self.config.encoder.pretrained:
            return {}
        networks = [network for _, network in _encoders(pretrained)]
        if len(networks) == 1:
            return _under_encoder(networks[0])
        assert isinstance(self.encoder_method, Stack)
        return _under_encoder(self.encoder_method.around(networks))

    # The network and its loss.

    def build(self, rngs: nnx.Rngs) -> TaskNetwork:
        return TaskNetwork(self.encoder_method, self.build_head(rngs), self.config, rngs)

    def scalars(self) -> dict[str, float]:
        """The weight of the encoder's own loss. Without one, that loss is not computed."""
        weight = self.config.encoder.auxiliary_weight
        return {_AUXILIARY_WEIGHT: weight} if weight else {}

    def loss(self, model: TaskNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        """The task's loss + λ · the encoder's own, as in GPT's paper."""
        outputs, auxiliary = model(self.encoder_method, batch, context.keys)
        terms = self.task_loss(model, outputs, batch)
        terms |= {name: Term(value, 1, 0) for name, value in model.layer_weights().items()}
        if (weight := context.scalars.get(_AUXILIARY_WEIGHT)) is not None:
            if not auxiliary:
                raise UserError(
                    f"This encoder has no loss of its own. Leave {_AUXILIARY_WEIGHT} out."
                )
            for name, term in auxiliary.items():
                terms[name] = dataclasses.replace(term, weight=weight * term.weight)
        return terms

    # Data.

    def truncated(
        self, examples: Sequence[Sequence[Text]], places: Sequence[str]
    ) -> Iterator[Packed]:
        """Packs texts or pairs, and at the end says how many were too long."""
        limit, cut = self.config.encoder.max_length, []
        for index, (packed, is_cut) in enumerate(
            pack_truncated(self.encoder_method, examples, limit)
        ):
            if is_cut:
                cut.append(places[index])
            yield packed
        if cut:
            notice(
                f"Truncated {len(cut):,} of {len(examples):,} inputs to {limit} positions "
                f"(encoder.max_length). The first is at {cut[0]}."
            )

    def stand_in_batch(self) -> Batch:
        config = self.config
        example = self.encode(self.dummy_records(config))[0]
        sizes = config.train.batch_size, len(example.inputs), config.encoder.max_length
        return collate([example], *sizes)

    def dataset(self) -> Dataset:
        return self._dataset

    @functools.cached_property
    def _dataset(self) -> TaskDataset:
        data = self.config.data
        records = self.read(self.config, data.train)
        self.check_records(records)
        training, held_out = split(self.config, records)
        self.validation_records = held_out  # which spares `precompute` a reading
        if data.valid:  # a fault in it shows now, and not after training
            self.validation_records = self.read(self.config, data.valid)
            self.check_records(self.validation_records)
        if held_out:
            notice(
                f"{len(held_out):,} of {len(records):,} examples are held out for validation. "
                "To train on all, give data.valid=FILE or data.valid_share=0."
            )
        if data.train_examples:
            available = len(records) - len(held_out)
            notice(f"Training on {len(training):,} of {available:,} examples.")
        return TaskDataset(self.config, self.encode(training))

    def partial_training(self) -> str | None:
        """How many examples it trains on, if a sample or a short file makes them fewer."""
        source = self.config.data.train
        with _quietly():
            count = len(self.read(self.config, source))
            whole = catalogue.check_size(source, count) or count
        used = min(self.config.data.train_examples or count, count)
        return f"{used:,} of {whole:,} examples" if used < whole else None

    @functools.cached_property
    def feature_cache(self) -> FeatureCache | None:
        if not is_worthwhile(self.config, self.encoder_method):
            return None
        return FeatureCache(self.config, self.encoder_method, self.name)

    def precompute(self, weights: Weights) -> None:
        config, dataset = self.config, self._dataset
        steps = config.train.steps or dataset.steps_for(config.train.epochs or 0)
        if self.feature_cache is None or steps < dataset.steps_for(1):
            return
        # Another seed holds out other examples. With these too, it finds the same store.
        is_shared = not (config.data.valid or config.data.train_examples)
        with _quietly():
            others = self.encode(self.validation_records) if is_shared else []
        model = self.abstract_model.merge(weights)
        dataset.use(self.feature_cache.with_states(model, dataset.members, others))

    # Validation and prediction.

    @functools.cached_property
    def validation_records(self) -> list[Record]:
        data = self.config.data
        with _quietly():
            records = self.read(self.config, data.valid or data.train)
        return records if data.valid else split(self.config, records).held_out

    def score(self, model: TaskNetwork) -> Metrics:
        records, published = self.validation_records, self.publish(model)
        if shown := [f"{name} {x:.3f}" for name, x in published.layer_weights().items()]:
            notice("  ".join(shown))
        published.feature_cache = self.feature_cache
        return published.measure(records) if records else {}

    @functools.cached_property
    def forward(self) -> Callable[[TaskNetwork, Batch], Any]:
        """The compiled forward pass. It is kept here so that all validations share it."""

        @jax.jit
        def forward(network: TaskNetwork, batch: Batch) -> Any:
            batch = jax.tree.map(lambda array: constrain(array, "batch"), batch)
            with jax.default_matmul_precision("highest"):
                outputs, _ = network(self.encoder_method, batch, None)
            return jax.tree.map(constrain, outputs)  # whole on every host

        return forward


class TaskModel(Encoder, Predictor, Generic[Record]):
    """A model that was trained on a task. It is an encoder again, for other tasks."""

    module: TaskNetwork
    feature_cache: FeatureCache | None = None  # for a run's validations, which repeat their inputs

    def __init__(self, task: Task[Any, Record], module: TaskNetwork) -> None:
        super().__init__(module, task)
        self.task = task

    @property
    def labels(self) -> list[str]:
        """The classes or tags, in the order of a linear head's outputs. Other tasks have none."""
        return list(self.task.facts["labels"])

    @abc.abstractmethod
    def measure(self, records: Sequence[Record]) -> Metrics:
        """The task's metrics. The one named `loss` picks a run's best checkpoint."""

    def as_encoder(self) -> tuple[BaseEncoderMethod, nnx.Module]:
        return self.task.encoder_method, self.module.encoder

    def layer_weights(self) -> dict[str, float]:
        """The learned weight of each of the encoder's layers, and γ, named as in the run's log."""
        return {name: float(value) for name, value in self.module.layer_weights().items()}

    def linear_head(self) -> LinearHead | None:
        if self.task.config.head.kind != "linear" or not self._has_stock_head():
            return None
        output: LinearOutput = self.module.head.output
        kernel, bias = np.asarray(output.kernel[...]), np.asarray(output.bias[...])
        max_length = self.task.config.encoder.max_length
        return LinearHead(self.task.name, tuple(self.labels), kernel, bias, max_length)

    def _has_stock_head(self) -> bool:
        """Whether the head is made of the built-in task's modules, so one matrix describes it."""
        if self.task.name not in registry.BUILT_IN or type(self.module) is not TaskNetwork:
            return False
        build = registry.method_class(self.task.name).build_head
        heads = self.module.head, nnx.eval_shape(lambda: build(self.task, nnx.Rngs(0)))
        own, stock = ([(path, type(one)) for path, one in nnx.iter_modules(h)] for h in heads)
        return own == stock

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
        for group, batch in inference_batches(examples, self.task.config, fitted):
            leaves, tree = jax.tree.flatten(jax.device_get(self.task.forward(self.module, batch)))
            yield {
                index: jax.tree.unflatten(
                    tree, (x[row, : len(examples[index].inputs)] for x in leaves)
                )
                for row, index in enumerate(group.tolist())
            }


def with_its_head(model: Model) -> Model:
    """An imported model as that of its task, if it was fine-tuned. Any other is unchanged."""
    if not isinstance(model, Encoder) or (head := model.linear_head()) is None:
        return model
    kind, (method, network) = registry.method_class(head.task), model.as_encoder()
    keys = {
        "encoder.frozen": False,
        "encoder.max_length": head.max_length or method.max_positions,
        "encoder.auxiliary_weight": 0.0,
        "head.kind": "linear",
    }
    config = kind.config_class(method=head.task, precision="float32").replace(keys)
    config, facts = kind.describe_imported(config, head)
    config = config.with_recipe(method.task_recipe(head.task), method.max_positions)
    task = kind(config, _assets(method, facts))
    output = {"head.output.kernel": head.kernel, "head.output.bias": head.bias}
    weights = jax.tree.map(jnp.asarray, _under_encoder(network) | output)
    return task.as_model(task.abstract_model.merge(weights))


def _encoders(pretrained: Pretrained) -> list[tuple[BaseEncoderMethod, nnx.Module]]:
    """The method and the network of each model in `init`."""
    encoders = []
    for init in pretrained.inits:
        if isinstance(init, WordVectors) and not isinstance(init, Encoder):
            init = WordEmbeddings.of(init)
        encoders.append(require(init, Encoder, "init").as_encoder())
    return encoders


def _under_encoder(network: nnx.Module) -> dict[str, Any]:
    return {f"encoder.{name}": value for name, value in weights_of(network).items()}


def _assets(method: BaseEncoderMethod, facts: Facts) -> Assets:
    return {**method.to_assets(), _FACTS_FILE: store_fields(_FORMAT, facts=facts)}


class Split(NamedTuple):
    training: list[Any]
    held_out: list[Any]


def split(config: TaskConfig, records: Sequence[Any]) -> Split:
    """Holds out validation records. A larger `data.train_examples` adds to a smaller sample."""
    data = config.data
    count = 0 if data.valid else min(int(data.valid_share * len(records)), data.valid_limit)
    order = np.random.default_rng([config.seed, 0]).permutation(len(records))
    training, held_out = order[count:][: data.train_examples], order[:count]
    return Split([records[i] for i in sorted(training)], [records[i] for i in sorted(held_out)])


def read_all(source: Source, read: Callable[[str], list[Record]]) -> list[Record]:
    """The records of a file, a folder, a glob or a named set, or of a list of these."""
    records = []
    with progress("Reading"):
        for file in files_of(source):
            records += (own := read(file))
            catalogue.check_size(file, len(own))
    return records


def _quietly() -> contextlib.AbstractContextManager[Any]:
    """For reading data that `Task.dataset` also reads, so that its notices show once."""
    return contextlib.redirect_stderr(io.StringIO())


def own_data(model: TaskModel, task: str) -> str:
    """The file that the model's run validated on."""
    valid = model.task.config.data.valid
    if not isinstance(valid, str):
        raise UserError(
            f"Say what to score on: jaxpt eval MODEL {task} --data FILE, or in a table's cell "
            "options={'data': FILE}. The scores on held-out rows are in the run's results.json."
        )
    return valid


def sample_of(
    records: list[Record], data: str, split: str, limit: int | None
) -> tuple[list[Record], dict[str, Any]]:
    """The records to score, and the start of a protocol, which tells if they are not all."""
    whole = catalogue.check_size(data, len(records), split) or len(records)
    scored = records[:limit]
    part = None if len(scored) == whole else f"{len(scored):,} of {whole:,} examples"
    file = catalogue.locate(data, split) if catalogue.is_named(data) else data
    return scored, {"data": str(file), "partial": part}
