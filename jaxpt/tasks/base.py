"""What every task shares: a head trained on any encoder, its data, and the trained model."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt import registry
from jaxpt.config import LENGTH_KEYS
from jaxpt.data import catalogue
from jaxpt.data.held_out import NOTHING_UNSEEN, evaluated_sources, file_digests_of
from jaxpt.data.seen import Seen
from jaxpt.encoder import (
    BaseEncoderMethod,
    Encoder,
    LinearHead,
    Packed,
    Text,
    pack_truncated,
    stored_encoder,
)
from jaxpt.layers.cpu_kernels import on_one_cpu
from jaxpt.layers.lora import with_adapters
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.methods.embeddings import WordEmbeddings
from jaxpt.methods.stack import Stack, parts_of, stack_of
from jaxpt.models import Model, Predictor, WordVectors, require
from jaxpt.sharding import Weights, constrain, weights_of
from jaxpt.tasks.batches import (
    Example,
    Examples,
    TaskDataset,
    by_example,
    collate,
    inference_batches,
    packed_inference_batches,
)
from jaxpt.tasks.configs import TaskConfig
from jaxpt.tasks.feature_cache import FeatureCache, is_worthwhile
from jaxpt.tasks.heads import LinearOutput, TaskNetwork, mix_spec
from jaxpt.tasks.splits import Sources, Split, Table, with_options
from jaxpt.utils.bin_packing import Packer
from jaxpt.utils.console import notice, progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.spool import in_groups, selected

Record = TypeVar("Record")  # one labelled item of a data file
TypedConfig = TypeVar("TypedConfig", bound=TaskConfig)
Facts = dict[str, Any]  # as JSON
Metrics = dict[str, float | None]

_FACTS_FILE, _FORMAT = "task.json", 1  # a task's other assets are its encoder's
_AUXILIARY_WEIGHT = "encoder.auxiliary_weight"
_RECORDS_AT_ONCE, _TEXTS_AT_ONCE = 8192, 4096


class _AssetsWithData(dict[str, bytes]):
    """Takes what was read from `resolve` to each method that is made of the assets."""

    def __init__(self, assets: Assets, sources: Sources) -> None:
        super().__init__(assets)
        self.sources = sources


class Task(Method, Generic[TypedConfig, Record]):
    """A head on any encoder. `facts` is what the training data decided, such as the `labels`."""

    config: TypedConfig
    name: ClassVar[str]  # as `task_recipe` and `LinearHead.task` call it
    linear_reads_pooled: ClassVar[bool] = False  # and not the states, where a stack has its mixes
    unread_keys: ClassVar[Sequence[str]] = ("data.text_field",)
    scored_split: ClassVar[str] = "test"  # what `eval` takes a set's bare name to mean
    data_kind = "examples"
    pads_batches = True

    def __init__(self, config: TypedConfig, assets: Assets) -> None:
        super().__init__(config, assets)
        if not (isinstance(assets, _AssetsWithData) and assets.sources.serves(self.config)):
            assets = _AssetsWithData(assets, Sources(type(self), self.config))
        self.assets, self._sources = assets, assets.sources
        self._tokenised: list[Examples] = []  # the training examples, once any copy has made them
        with stored_fields(assets[_FACTS_FILE], "task", _FORMAT) as fields:
            self.facts: Facts = {"labels": [], **fields["facts"]}
        encoders_assets = {name: file for name, file in assets.items() if name != _FACTS_FILE}
        self.encoder_method = stored_encoder(encoders_assets, self.config.precision)
        if self.config.encoder.scan:
            if self.encoder_method.config.get("model.scan") is None:
                raise UserError("encoder.scan needs one Transformer as init. Leave it out.")
            self.encoder_method = self.encoder_method.with_keys({"model.scan": True})

    # What each task defines.

    @classmethod
    @abc.abstractmethod
    def read(cls, config: TypedConfig, file: str) -> Iterable[Record]:
        """The labelled records of one file, or of one split of a named set."""

    @classmethod
    def read_scored(cls, config: TypedConfig, file: str) -> Iterable[Record]:
        """The same for `eval`, whose files need not be laid out like the run's."""
        return cls.read(config, file)

    @classmethod
    def scored_sources(cls, source: str) -> list[str]:
        """What `eval` reads when it is given this."""
        is_bare = catalogue.is_named(source) and source in catalogue.CATALOGUE
        has_splits = is_bare and len(catalogue.CATALOGUE[source].splits) > 1
        return [f"{source}:{cls.scored_split}" if has_splits else source]

    @classmethod
    @abc.abstractmethod
    def texts_of(cls, record: Record) -> Sequence[Text]:
        """All that the model reads of a record. Records with equal texts are one example."""

    @classmethod
    def passages_of(cls, record: Record) -> Sequence[str]:
        """Texts that other records may share. Such records are held out together."""
        return ()

    @classmethod
    def sampling_order(
        cls, config: TypedConfig, records: Sequence[Record], order: np.ndarray
    ) -> np.ndarray:
        """The order in which `data.train_examples` takes the records, given a random one."""
        return order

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
    def encode(self, records: Sequence[Record]) -> Iterable[Example]:
        """The training examples. A record may give several."""

    @classmethod
    def count_examples(
        cls, config: TypedConfig, records: Sequence[Record], method: BaseEncoderMethod
    ) -> int:
        """About how many training examples the records give, to choose a run's length by."""
        return len(records)

    def count_truncated(self, records: Sequence[Record]) -> int:
        """How many records the model does not read whole."""
        return 0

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
        sources = Sources(cls, config)
        records = (
            cls.dummy_records(config)
            if dry_run
            else selected(sources.train.records, sources.usable)
        )
        config, facts = cls.describe(config, records)
        methods, networks = zip(*_encoders(pretrained), strict=True)
        # A stack holds its kind of mix, and its recipe leaves `encoder.mix` at the default.
        method = methods[0] if len(methods) == 1 else stack_of(methods, mix_spec(config.encoder))
        config = config.with_recipe(method.task_recipe(cls.name), method.max_positions)
        if config.data.pack is None:
            may_pack = (
                cls._packs_by_default(config) and not config.encoder.frozen and len(methods) == 1
            )
            config = config.replace({"data.pack": may_pack and method.can_pack(networks[0])})
        parts = [
            (part.task_recipe(cls.name), part.contextual) for part in parts_of(method).values()
        ]
        config = config.with_encoder_rates(
            parts, is_chosen=asked.optimizer.learning_rate is not None
        )
        if not dry_run:
            cls._notice_unread_keys(asked, config.head.kind, is_stack=len(methods) > 1)
            seen = pretrained.data_history.get(cls.data_kind, Seen())
            training = selected(sources.train.records, sources.split(config.seed, seen).training)
            examples = cls.count_examples(config, training, method)
            is_whole_set = catalogue.is_named(config.data.train) and not config.data.train_examples
            if not (asked.train.steps or asked.train.epochs or is_whole_set):
                config = config.with_enough_epochs(examples)
            config = config.with_checkpoint_interval(examples)
        sources.config = config  # nothing that was filled in changes what was read
        return config, _AssetsWithData(_assets(method, facts), sources)

    @classmethod
    def _packs_by_default(cls, config: TaskConfig) -> bool:
        """A custom task may read batches in its own way. A head gets each example padded to a
        whole row, which under a deep one can cost more than packing saves.
        """
        return config.head.kind == "linear" and not registry.is_custom(registry.method_name(cls))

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
        if values.keys() <= {"precision", *LENGTH_KEYS}:  # a budget tries several lengths
            task._tokenised = self._tokenised
        return task

    @classmethod
    def trained_width(cls, config: TypedConfig, assets: Assets) -> int:
        if config.encoder.frozen:
            return 0
        encoder = cls(config, assets).encoder_method
        return encoder.trained_width(encoder.config, assets) if isinstance(encoder, Method) else 0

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

    def adapted(self, network: TaskNetwork, rngs: nnx.Rngs) -> TaskNetwork:
        """The head is new, so it is trained whole."""
        network.encoder = with_adapters(network.encoder, self.config.lora, rngs, "encoder.")
        return network

    def check_network(self, model: TaskNetwork) -> None:
        if self.config.data.pack and not self.encoder_method.can_pack(model.encoder):
            raise UserError(
                f"data.pack needs an encoder that keeps the examples of a row apart, and "
                f"{type(self.encoder_method).__name__}.can_pack does not say so of this network. "
                "Leave data.pack out."
            )

    def packs_inference(self, model: TaskNetwork) -> bool:
        is_allowed = self.config.data.pack or self._packs_by_default(self.config)
        return is_allowed and self.encoder_method.can_pack(model.encoder)

    def scalars(self) -> dict[str, float]:
        """The weight of the encoder's own loss. Without one, that loss is not computed."""
        weight = self.config.encoder.auxiliary_weight
        return {_AUXILIARY_WEIGHT: weight} if weight else {}

    def learning_rate_factors(self) -> dict[str, float]:
        if not (rates := self.config.encoder.learning_rates):
            return {}
        parts, head = parts_of(self.encoder_method), self.config.optimizer.learning_rate
        return {f"encoder.{path}": rate / head for path, rate in zip(parts, itertools.cycle(rates))}

    def loss(self, model: TaskNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        """The task's loss + λ · the encoder's own, as in GPT's paper."""
        outputs, auxiliary = model(self.encoder_method, batch, context.keys)
        terms = self.task_loss(model, outputs, by_example(batch))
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

    def stand_in_batch(self) -> Batch:
        config = self.config
        example = next(iter(self.encode(self.dummy_records(config))))
        sizes = config.train.batch_size, len(example.inputs), config.encoder.max_length
        batch = collate([example], *sizes)  # at worst, each example fills a row
        return jax.tree.map(lambda array: array[:, None], batch) if config.data.pack else batch

    def dataset(self) -> Dataset:
        return self._dataset

    @functools.cached_property
    def split(self) -> Split:
        return self._sources.split(self.config.seed, self.seen_by_init)

    @functools.cached_property
    def _dataset(self) -> TaskDataset:
        if not self._tokenised:
            self._tokenised.append(self._training_examples())
        return TaskDataset(self.config, self._tokenised[0])

    def _training_examples(self) -> Examples:
        sources = self._sources
        self.check_records(selected(sources.train.records, sources.usable))
        if self.config.data.valid:  # a fault in it shows now, and not after training
            self.check_records(self.validation_records)
        self._notice_split()
        records = selected(sources.train.records, self.split.training)
        return _examples(self.encode(records), len(records))

    def _notice_split(self) -> None:
        data, sources = self.config.data, self._sources
        training, held_out, lacks_unseen = self.split
        usable = len(sources.usable)
        if barred := len(sources.train.keys) - usable:
            notice(
                f"{barred:,} example(s) of data.train are in data.valid or in the data of "
                "eval.tasks, and are not trained on."
            )
        if data.valid:
            if seen := len(sources.valid.keys) - len(self.validation_records):
                notice(f"init was trained on {seen:,} example(s) of data.valid: not scored.")
        elif len(held_out):
            notice(
                f"{len(held_out):,} of {usable:,} examples are held out for validation. "
                "To train on all, give data.valid=FILE or data.valid_share=0."
            )
        elif lacks_unseen:
            notice(NOTHING_UNSEEN)
        elif data.valid_share:
            notice("data.train has too few different examples to hold any out for validation.")
        if data.train_examples:
            notice(f"Training on {len(training):,} of {usable - len(held_out):,} examples.")

    def trained_on(self) -> Seen:
        return Seen.of([self._sources.train.keys[self.split.training]])

    def validated_on(self) -> str | None:
        if self.config.data.hold_out == "by_seed":
            return None
        table, rows = self.validation_rows()
        return hashlib.sha256(table.keys[rows].tobytes()).hexdigest()

    def partial_training(self) -> str | None:
        """How many examples it trains on, if a sample or a short file makes them fewer."""
        with _quietly():
            count, whole = len(self._sources.train.keys), self._sources.train.published
        used = min(self.config.data.train_examples or count, count)
        return f"{used:,} of {whole:,} examples" if used < whole else None

    @functools.cached_property
    def feature_cache(self) -> FeatureCache | None:
        if not is_worthwhile(self.config, self.encoder_method):
            return None
        return FeatureCache(self.config, self.encoder_method, self.name)

    def steps_alike(self, total_steps: int, other_total: int) -> int:
        """A run shorter than an epoch caches no states, which changes them by rounding."""
        shorter, longer = sorted((total_steps, other_total))
        is_apart = self.feature_cache and shorter < self._dataset.steps_for(1) <= longer
        return 0 if is_apart else shorter

    def precompute(self, weights: Weights) -> None:
        config, dataset = self.config, self._dataset
        steps = config.train.steps or dataset.steps_for(config.train.epochs or 0)
        if self.feature_cache is None or steps < dataset.steps_for(1):
            return
        # On a CPU, bfloat16 is only for the products in a step, and the states stay float32.
        task = self.with_keys({"precision": "float32"}) if on_one_cpu() else self
        assert task.feature_cache
        model = task.abstract_model.merge(weights)
        dataset.use(task.feature_cache.with_states(model, dataset.members))

    # Validation and prediction.

    @functools.cached_property
    def validation_records(self) -> Sequence[Record]:
        table, rows = self.validation_rows()
        return selected(table.records, rows)

    def validation_rows(self) -> tuple[Table, np.ndarray]:
        if self.config.data.valid:
            return self._sources.valid, self._sources.unseen_valid(self.seen_by_init)
        return self._sources.train, self.split.held_out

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


class TextTask(Task[TypedConfig, Record]):
    """A task that reads texts or pairs whole, and truncates those that are too long."""

    linear_reads_pooled = True

    @abc.abstractmethod
    def inputs_of(self, record: Record) -> Sequence[Sequence[str]]:
        """The texts or pairs that the encoder reads for a record."""

    def pack(self, records: Sequence[Record]) -> Iterator[tuple[Packed, ...]]:
        """Each record's inputs. At the end, it says how many records were too long."""
        count, first = 0, None
        for record, inputs, is_cut in self._packed(records):
            if is_cut:
                count, first = count + 1, first or record.place
            yield inputs
        if count:
            notice(
                f"Truncated {count:,} of {len(records):,} inputs to "
                f"{self.config.encoder.max_length} positions (encoder.max_length). The first is at "
                f"{first}."
            )

    def count_truncated(self, records: Sequence[Record]) -> int:
        return sum(is_cut for _, _, is_cut in self._packed(records))

    def _packed(self, records: Sequence[Record]) -> Iterator[tuple[Any, tuple[Packed, ...], bool]]:
        for group in in_groups(records, _TEXTS_AT_ONCE):
            inputs = [self.inputs_of(record) for record in group]
            flat = list(itertools.chain.from_iterable(inputs))
            packed = pack_truncated(self.encoder_method, flat, self.config.encoder.max_length)
            for record, own in zip(group, inputs, strict=True):
                found = [next(packed) for _ in own]
                yield record, tuple(one for one, _ in found), any(cut for _, cut in found)


class TaskModel(Encoder, Predictor, Generic[Record]):
    """A model that was trained on a task. It is an encoder again, for other tasks."""

    module: TaskNetwork
    feature_cache: FeatureCache | None = None  # for a run's validations, which repeat their inputs

    def __init__(self, task: Task[Any, Record], module: TaskNetwork) -> None:
        super().__init__(module, task)
        self.task, self._input_packer = task, Packer()

    @property
    def labels(self) -> list[str]:
        """The classes or tags, in the order of a linear head's outputs. Other tasks have none."""
        return list(self.task.facts["labels"])

    @abc.abstractmethod
    def measure(self, records: Sequence[Record]) -> Metrics:
        """The task's metrics. The one named `loss` picks a run's best checkpoint."""

    def sample(
        self, data: str | None, limit: int | None, **options: Any
    ) -> tuple[Sequence[Record], dict[str, Any]]:
        """The records to score, by default the run's validation rows, and the start of a protocol.

        `options` replace keys of the run's `data`, such as `tag_column`.
        """
        task, config = self.task, with_options(self.task.config, options)
        seen, digests = self.data_history.get(task.data_kind, Seen()), []
        if data:
            table = Table(type(task), config, task.scored_sources(str(data)), scored=True)
            rows = np.arange(len(table.keys))
        else:
            task = (
                task if config == task.config else task.with_keys({"data": config.data.to_dict()})
            )
            table, rows = _own_rows(task, seen)
        name, whole = "; ".join(_located(file) for file, _ in table.files), table.published
        if not (data or config.data.valid):
            name, whole = f"the held-out rows of {name}", len(rows)
            seen |= task.trained_on()  # a split by seed may have left copies in training
        elif seen.unkeyed_files:
            digests = table.digests(seen.unkeyed_files)
        records = selected(table.records, rows := rows[:limit])
        return records, {
            "data": name,
            "partial": None if len(rows) == whole else f"{len(rows):,} of {whole:,} examples",
            "trained_on": seen.overlap(table.keys[rows], digests),
            "truncated": task.count_truncated(records),
            "known_words": self._known_words(records),
            "max_length": config.encoder.max_length,
        }

    def _known_words(self, records: Sequence[Record]) -> float | None:
        """The fraction of the words that have a vector, if the encoder has word vectors."""
        known = total = 0
        texts = itertools.chain.from_iterable(map(self.task.texts_of, records))
        for group in in_groups(texts, _TEXTS_AT_ONCE):
            if (is_known := self.task.encoder_method.known_words(group)) is None:
                return None
            known, total = known + int(is_known.sum()), total + len(is_known)
        return round(known / total, 4) if total else None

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
            size, counts = stop - start, list[int]()
            group = rest if stop == count else itertools.islice(rest, size)
            examples = _examples(_flattened(group, counts), size)
            if self.feature_cache and examples:
                examples = self.feature_cache.with_states(self.module, examples)
            found = {}
            # The bar is gone before the caller prints, perhaps to the same terminal.
            with progress("Predicting", count, start) as bar:
                for batch in self._batches(examples, fitted=groups == 1):
                    found.update(batch)
                    bar.advance(size * len(batch) / len(examples))
            in_order = map(found.pop, range(len(examples)))
            yield from (list(itertools.islice(in_order, own)) for own in counts)

    def _batches(self, examples: Examples, fitted: bool) -> Iterator[dict[int, Any]]:
        """Per batch, the outputs by the example's index."""
        task = self.task
        if self.feature_cache is None and task.packs_inference(self.module):
            batches = packed_inference_batches(examples, task.config, self._input_packer)
        else:
            batches = inference_batches(examples, task.config, fitted)
        for group, batch in batches:
            leaves, tree = jax.tree.flatten(jax.device_get(task.forward(self.module, batch)))
            rows = np.flatnonzero(batch["real"][..., 0])
            yield {
                index: jax.tree.unflatten(tree, (x[row, : examples.choices[index]] for x in leaves))
                for row, index in zip(rows.tolist(), group.tolist(), strict=True)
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


def _examples(examples: Iterable[Example], records: int) -> Examples:
    """Gathers examples that are tokenised as they are asked for, and shows the progress."""
    with progress("Tokenising", records) as bar:

        def counted() -> Iterator[Example]:
            for group in in_groups(examples, 256):
                yield from group
                bar.advance(min(len(group), records - bar.done))  # a record may give several

        return Examples.of(counted())


def _flattened(records: Iterable[Sequence[Example]], counts: list[int]) -> Iterator[Example]:
    for examples in records:
        counts.append(len(examples))
        yield from examples


def _own_rows(task: Task, seen: Seen) -> tuple[Table, np.ndarray]:
    """The rows that a run validated on."""
    data = task.config.data
    remedy = (
        f"Say what to score on: jaxpt eval MODEL {task.name} --data FILE, or in a table's cell "
        "options={'data': FILE}."
    )
    if not (data.valid or data.train):
        raise UserError(remedy)
    try:
        table, rows = task.validation_rows()
    except UserError as error:
        raise UserError(f"The run's validation rows cannot be read. {error} {remedy}") from None
    if not len(rows):
        raise UserError(f"The run held no rows out. {remedy}")
    known = {*seen.files, *file_digests_of(evaluated_sources(task.config)).values()}
    if not data.valid and seen.files and not known.issuperset(table.digests(known)):
        raise UserError(f"{data.train} has changed since the run held out rows of it. {remedy}")
    return table, rows


def _located(file: str) -> str:
    return str(catalogue.locate(file)) if catalogue.is_named(file) else file


def _quietly() -> contextlib.AbstractContextManager[Any]:
    """For reading data again, whose notices the run has shown."""
    return contextlib.redirect_stderr(io.StringIO())
