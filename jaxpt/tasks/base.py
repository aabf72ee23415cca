"""What every task shares in training: the encoder, the recipe and the held-out data."""

import abc
import contextlib
import dataclasses
import functools
import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt import registry
from jaxpt.config import flatten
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
from jaxpt.methods.stack import stacked
from jaxpt.models import Model, Predictor, WordVectors, require
from jaxpt.sharding import AbstractModel, Weights, constrain
from jaxpt.tasks import config as keys
from jaxpt.tasks.batches import Example, TaskDataset, collate, inference_batches
from jaxpt.tasks.config import fill_in_recipe
from jaxpt.tasks.feature_cache import FeatureCache, is_worthwhile
from jaxpt.tasks.heads import LinearOutput, TaskNetwork
from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import UserError


class Split(NamedTuple):
    training: list[Any]
    held_out: list[Any]


def split(config: ConfigDict, records: Sequence[Any]) -> Split:
    """With one seed, a larger `data.train_examples` adds to a smaller, and holds out the same."""
    data = config.data
    count = 0 if data.valid else min(int(data.valid_share * len(records)), data.valid_limit)
    order = np.random.default_rng([config.seed, 0]).permutation(len(records))
    training, held_out = order[count:][: data.get("train_examples")], order[:count]
    return Split([records[i] for i in sorted(training)], [records[i] for i in sorted(held_out)])


Record = TypeVar("Record")  # one labelled item of a data file
Metrics = dict[str, float | None]

_RECORDS_AT_ONCE = 8192


class TaskModel(Encoder, Predictor, Generic[Record]):
    """A model that was trained on a task. It is an encoder again, for other tasks."""

    module: TaskNetwork
    feature_cache: FeatureCache | None = None  # for a run's validations, which repeat their inputs

    def __init__(self, task: "Task[Record]", module: TaskNetwork) -> None:
        super().__init__(module, task)
        self.task = task

    @abc.abstractmethod
    def measure(self, records: Sequence[Record]) -> Metrics:
        """The task's metrics. The one named `loss` picks a run's best checkpoint."""

    def as_encoder(self) -> tuple[BaseEncoderMethod, nnx.Module]:
        return self.task.encoder_method, self.module.encoder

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
        for group, batch in inference_batches(examples, self.task.config, fitted):
            leaves, tree = jax.tree.flatten(jax.device_get(self.task.forward(self.module, batch)))
            yield {
                index: jax.tree.unflatten(
                    tree, (x[row, : len(examples[index].inputs)] for x in leaves)
                )
                for row, index in enumerate(group.tolist())
            }


_DESCRIPTION, _FORMAT = "task.json", 1
_AUXILIARY_WEIGHT = "encoder.auxiliary_weight"


class Task(Method, Generic[Record]):
    """A head on any encoder. `facts` is what the training data decided, such as the labels."""

    name: ClassVar[str]  # as `BaseEncoderMethod.recipe` and `LinearHead.task` call it
    head_kinds: ClassVar[Sequence[str]] = ("linear", "deep")
    frozen_defaults: ClassVar[Mapping[str, Any]] = keys.FROZEN
    linear_reads_pooled: ClassVar[bool] = False  # and not the states, where a stack has its mixes
    unread_keys: ClassVar[Sequence[str]] = ("data.text_field",)

    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        description = json.loads(assets[_DESCRIPTION])
        if description["format"] != _FORMAT:
            raise UserError(f"This run's {_DESCRIPTION} is from a newer jaxpt. Upgrade to open it.")
        stored = {name: file for name, file in assets.items() if name != _DESCRIPTION}
        self.encoder_method = stored_encoder(stored, self.config.precision)
        self.facts: dict[str, Any] = description["facts"]

    @classmethod
    def default_config(cls) -> ConfigDict:
        return keys.task_config(cls.name)

    @classmethod
    @abc.abstractmethod
    def read(cls, config: ConfigDict, source: Any) -> list[Record]:
        """The labelled records of `data.train` or `data.valid`."""

    @classmethod
    def describe(cls, config: ConfigDict, records: Sequence[Record]) -> dict[str, Any]:
        """The `facts`, as JSON, from all of `data.train`. It may fill in the task's own keys."""
        return {}

    @classmethod
    def main_metric(cls, facts: Mapping[str, Any]) -> str:
        """The one score by which a table compares models on a user's data."""
        return "accuracy"

    @classmethod
    @abc.abstractmethod
    def imported(cls, head: LinearHead) -> tuple[ConfigDict, dict[str, Any]]:
        """The config and the `facts` of a model that another tool has fine-tuned."""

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
    def publish(self, model: TaskNetwork) -> TaskModel[Record]: ...

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        asked = flatten(config)
        length_is_open = config.train.steps is None and config.train.epochs is None
        with _quietly():
            records = cls.read(config, config.data.train)
        facts = cls.describe(config, records)
        encoder_method = _encoder(config, pretrained).as_encoder()[0]
        keys.fill_in_recipe(config, encoder_method, cls.name, cls.frozen_defaults)
        cls._notice_keys_set_in_vain(asked, config.head.kind, len(pretrained.inits) > 1)
        examples = len(split(config, records).training)
        is_published_set = catalogue.is_named(config.data.train) and not _is_sampled(config)
        if length_is_open and not is_published_set:
            keys.lengthen_if_short(config, examples)
        keys.fill_in_cadence(config, examples)
        # A stack's encoder_method holds its kind of mix, which the recipe may just have decided.
        return cls.assets_of(_encoder(config, pretrained).as_encoder()[0], facts)

    @classmethod
    def _notice_keys_set_in_vain(cls, asked: Mapping[str, Any], head: str, is_stack: bool) -> None:
        unread = dict.fromkeys(cls.unread_keys, f"in the task {cls.name}")
        if head == "linear":
            mix_is_read = is_stack and not cls.linear_reads_pooled
            names = ["head.dim", *(() if mix_is_read else ("encoder.mix", "encoder.layer_norm"))]
            unread |= dict.fromkeys(names, "under head.kind=linear")
        defaults = flatten(cls.default_config())
        for key, where in unread.items():
            if asked.get(key, defaults[key]) != defaults[key]:
                notice(f"{key} has no effect {where}.")

    @classmethod
    @abc.abstractmethod
    def stand_in_records(cls, config: ConfigDict) -> list[Record]:
        """For `jaxpt plan`: a few records. They may be short, since batches are padded."""

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        facts = cls.describe(config, cls.stand_in_records(config))
        encoder_method = _encoder(config, pretrained).as_encoder()[0]
        keys.fill_in_recipe(config, encoder_method, cls.name, cls.frozen_defaults)
        return cls.assets_of(_encoder(config, pretrained).as_encoder()[0], facts)

    def stand_in_batch(self) -> Batch:
        config = self.config
        example = self.encode(self.stand_in_records(config))[0]
        sizes = config.train.batch_size, len(example.inputs), config.encoder.max_length
        return collate([example], *sizes)

    @staticmethod
    def assets_of(encoder_method: BaseEncoderMethod, facts: Mapping[str, Any]) -> Assets:
        description = {"format": _FORMAT, "facts": facts}
        return {
            **encoder_method.to_assets(),
            _DESCRIPTION: json.dumps(description, indent=2).encode(),
        }

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        if not self.config.encoder.pretrained:
            return {}
        weights = _encoder(self.config, pretrained).encoder_weights()
        return {f"encoder.{name}": value for name, value in weights.items()}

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

    def build(self, rngs: nnx.Rngs) -> TaskNetwork:
        return TaskNetwork(self.encoder_method, self.build_head(rngs), self.config, rngs)

    def scalars(self) -> dict[str, float]:
        """Without a weight, the encoder's own loss is not even computed."""
        weight = self.config.encoder.get("auxiliary_weight")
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
        if _is_sampled(self.config):
            available = len(records) - len(held_out)
            notice(f"Training on {len(training):,} of {available:,} examples.")
        return TaskDataset(self.config, self.encode(training))

    def partial_training(self) -> str | None:
        """How many examples it trains on, if a sample or a short file makes them fewer."""
        source = self.config.data.train
        with _quietly():
            count = len(self.read(self.config, source))
            whole = catalogue.check_size(source, count) or count
        used = min(self.config.data.get("train_examples") or count, count)
        return f"{used:,} of {whole:,} examples" if used < whole else None

    @functools.cached_property
    def feature_cache(self) -> FeatureCache | None:
        if not is_worthwhile(self.config, self.encoder_method):
            return None
        return FeatureCache(self.config, self.encoder_method, self.name)

    def precompute(self, weights: Weights) -> None:
        config, dataset = self.config, self._dataset
        steps = config.train.steps or dataset.steps_for(config.train.epochs)
        if self.feature_cache is None or steps < dataset.steps_for(1):
            return
        # Another seed holds out other examples. With these too, it finds the same store.
        is_shared = not (config.data.valid or _is_sampled(config))
        with _quietly():
            others = self.encode(self.validation_records) if is_shared else []
        model = AbstractModel(self.build).merge(weights)
        dataset.use(self.feature_cache.with_states(model, dataset.members, others))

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
        """It belongs to the task, so that the models of all validations share its programs."""

        @jax.jit
        def forward(network: TaskNetwork, batch: Batch) -> Any:
            batch = jax.tree.map(lambda array: constrain(array, "batch"), batch)
            with jax.default_matmul_precision("highest"):
                outputs, _ = network(self.encoder_method, batch, None)
            return jax.tree.map(constrain, outputs)  # whole on every host

        return forward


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


def _encoder(config: ConfigDict, pretrained: Pretrained) -> Encoder:
    return stacked([_as_encoder(init) for init in pretrained.inits], keys.mix_spec(config))


def _as_encoder(init: Model) -> Encoder:
    if isinstance(init, WordVectors) and not isinstance(init, Encoder):
        return WordEmbeddings.of(init)
    return require(init, Encoder, "init")


def _is_sampled(config: ConfigDict) -> bool:
    return config.data.get("train_examples") is not None


def with_its_head(model: Model) -> Model:
    """A model that has no task head comes back as it is."""
    if not isinstance(model, Encoder) or (head := model.linear_head()) is None:
        return model
    kind, encoder_method = registry.method_class(head.task), model.as_encoder()[0]
    config, facts = kind.imported(head)
    config.precision, config.encoder.frozen, config.head.kind = "float32", False, "linear"
    config.encoder.max_length = head.max_length or encoder_method.max_positions
    config.encoder.auxiliary_weight = 0.0
    fill_in_recipe(config, encoder_method, kind.name, kind.frozen_defaults)
    task = kind(config, kind.assets_of(encoder_method, facts))
    weights = {f"encoder.{name}": value for name, value in model.encoder_weights().items()}
    weights |= {"head.output.kernel": head.kernel, "head.output.bias": head.bias}
    return task.as_model(AbstractModel(task.build).merge(jax.tree.map(jnp.asarray, weights)))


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
