"""Each task's config, and the recipes that fill in its `AUTO` keys for a given encoder.

Like the methods' configs, these import no JAX.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from jaxpt.config import (
    AUTO,
    Auto,
    BelowOne,
    Checkpoint,
    Config,
    Count,
    Data,
    Lora,
    NonNegative,
    Optimizer,
    OptimizerName,
    Positive,
    Range,
    Schedule,
    ScheduleName,
    Section,
    flatten,
)
from jaxpt.data.labelled import LABELLED_SETS
from jaxpt.utils.errors import UserError, require_choice

_RATE, _IS_FROZEN = "optimizer.learning_rate", "encoder.frozen"
_FINE_TUNING: dict[str, Any] = {
    "encoder.auxiliary_weight": 0.0,
    "encoder.both_orders": False,
    "encoder.mix": "learned",
    "head.kind": "linear",
    "head.dropout": 0.1,
    "train.batch_size": 32,
    "train.epochs": 3.0,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-4,
    "optimizer.weight_decay": 0.01,
    "optimizer.clip_norm": 1.0,
    "optimizer.eps": 1e-8,
    "optimizer.bias_correction": True,
    "schedule.name": "linear",
    "schedule.warmup": 0.1,
}
_FROZEN = _FINE_TUNING | {
    "head.kind": "deep",
    "head.dropout": 0.2,
    "train.epochs": 8.0,
    "optimizer.learning_rate": 2e-3,
    "optimizer.clip_norm": 5.0,
    "schedule.warmup": 0.05,
}
# What differs from _FROZEN under these heads.
_HEAD_RECIPES: dict[str, dict[str, Any]] = {
    "bilstm_crf": {"head.dropout": 0.25, "train.epochs": 5.0, "optimizer.learning_rate": 4e-3},
    "bilstm": {"head.dropout": 0.25, "train.epochs": 5.0, "optimizer.learning_rate": 1e-3},
    "biattentive": {"train.epochs": 6.0, "optimizer.learning_rate": 1e-3},
}
_MAX_LENGTH = 512
_DOCUMENTS_PER_BATCH = 2  # a recipe's batch is for sentences, and would leave few steps
# Adapters need a higher learning rate than whole weights. A narrow model's is already high.
_LORA_FACTOR, _MAX_LORA_RATE = 10, 2e-3

# A recipe's epochs suit thousands of examples. Fewer get more epochs, to reach enough steps.
_MIN_STEPS, _MAX_EPOCHS = 200, 50
# Scoring and saving a large encoder is slow, so a short run does it only a few times.
_CHECKPOINTS_PER_RUN, _MAX_STEPS_BETWEEN_CHECKPOINTS = 3, 2000


@dataclass(frozen=True, kw_only=True)
class TaskData(Data):
    valid_share: BelowOne = 0.1  # held out of data.train, if there is no data.valid
    valid_limit: Count = 2000
    train_examples: Count | None = None  # a seeded sample of so many
    pack: Auto[bool] = AUTO  # training examples share rows; by default under a linear head
    buckets: Count = 4  # without packing, the most lengths that batches are padded to


@dataclass(frozen=True, kw_only=True)
class EncoderKeys(Section):
    frozen: Auto[bool] = AUTO
    max_length: Auto[Count] = AUTO
    # One, or one for each member of a stack. Without any, it learns at the optimizer's rate.
    learning_rates: Auto[tuple[float, ...]] = AUTO
    pretrained: bool = True  # false: the same network, with random weights
    scan: bool = (
        False  # compile one of a Transformer's layers and loop over it, as `model.scan` does
    )
    auxiliary_weight: Auto[NonNegative] = AUTO  # of the encoder's own loss
    mix: Auto[Literal["learned", "top", "last_four"]] = AUTO  # of its layers
    layer_norm: bool = True  # of each layer, before the mix
    gamma: bool = True  # whether the mix learns a scale, as ELMo's does
    cache_gb: NonNegative = 20.0  # for a frozen encoder's hidden states


@dataclass(frozen=True, kw_only=True)
class Head(Section):
    kind: Auto[str] = AUTO
    dim: Count = 256
    dropout: Auto[BelowOne] = AUTO


@dataclass(frozen=True, kw_only=True)
class TaskOptimizer(Optimizer):
    name: Auto[OptimizerName] = AUTO
    learning_rate: Auto[NonNegative] = AUTO
    eps: Auto[NonNegative] = AUTO
    bias_correction: Auto[bool] = AUTO
    weight_decay: Auto[NonNegative] = AUTO
    clip_norm: Positive | None = AUTO


@dataclass(frozen=True, kw_only=True)
class TaskSchedule(Schedule):
    name: Auto[ScheduleName] = AUTO
    warmup: Auto[NonNegative] = AUTO


@dataclass(frozen=True, kw_only=True)
class TaskConfig(Config):
    frozen_recipe: ClassVar[Mapping[str, Any]] = _FROZEN

    data: TaskData = TaskData()
    encoder: EncoderKeys = EncoderKeys()
    head: Head = Head()
    lora: Lora = Lora()
    optimizer: TaskOptimizer = TaskOptimizer()
    schedule: TaskSchedule = TaskSchedule()
    checkpoint: Checkpoint = Checkpoint(keep=1)

    def check(self) -> None:
        super().check()
        if not self.init:
            raise UserError(
                "Say which encoder to use: init=MODEL, such as init=google-bert/bert-base-uncased, "
                "a run folder or a file of word vectors."
            )
        if not self.data.train:
            raise UserError("Say what to train on: data.train=FILE.")
        self.lora.check(self.init)
        if self.lora.rank and self.encoder.frozen:
            raise UserError("lora.rank has no effect on a frozen encoder. Leave one of them out.")

    def with_recipe(self, encoders_recipe: Mapping[str, Any], max_positions: int | None) -> Self:
        """Fills in the unset keys from an encoder's `task_recipe`, and then from the defaults."""
        recipe = dict(encoders_recipe)
        usually_frozen = recipe.pop("encoder.frozen", False)
        by_default = usually_frozen and not self.lora.rank
        frozen = by_default if self.encoder.frozen is None else self.encoder.frozen
        length = recipe.pop("encoder.max_length", _MAX_LENGTH)
        values = {
            "encoder.frozen": frozen,
            "encoder.max_length": min(length, max_positions or length),
        }
        if frozen and not usually_frozen:
            recipe = {}
        if frozen or usually_frozen:  # even when fine-tuned, such an encoder needs the larger head
            head = self.head.kind or recipe.get("head.kind") or self.frozen_recipe["head.kind"]
            values |= {**self.frozen_recipe, **_HEAD_RECIPES.get(head, {}), **recipe}
        else:
            values |= _FINE_TUNING | recipe
            values[_RATE] = self._fine_tuning_rate(values[_RATE])
        if self.train.steps is not None:
            del values["train.epochs"]
        unset = {key for key, value in flatten(self).items() if value is None}
        config = self.replace({key: value for key, value in values.items() if key in unset})
        config.validate()  # a custom encoder's recipe may be wrong
        if frozen and config.encoder.auxiliary_weight:
            raise UserError(
                "encoder.auxiliary_weight has no effect on a frozen encoder. "
                "Leave it out, or set encoder.frozen=false."
            )
        if frozen and config.data.pack:
            raise UserError(
                "data.pack has no effect on a frozen encoder. "
                "Leave it out, or set encoder.frozen=false."
            )
        limit = Range(at_most=max_positions or math.inf)
        limit.require("encoder.max_length", config.encoder.max_length)
        return config

    def with_encoder_rates(
        self, parts: Sequence[tuple[Mapping[str, Any], bool]], is_chosen: bool
    ) -> Self:
        """Gives a new head, and each pre-trained part under it, the learning rate that suits it.

        `parts` has each one's recipe and whether it is contextual. An `optimizer.learning_rate`
        that the user has chosen applies to all.
        """
        rates, head = self.encoder.learning_rates, self.optimizer.learning_rate
        if rates:
            self._check_encoder_rates(len(parts))
        if self.encoder.frozen or is_chosen or not self.encoder.pretrained:
            return self
        if self.head.kind != "linear" and len(parts) == 1 and not parts[0][0].get(_IS_FROZEN):
            head = {**self.frozen_recipe, **_HEAD_RECIPES.get(self.head.kind, {})}[_RATE]

        def rate(recipe: Mapping[str, Any], is_contextual: bool) -> float:
            if not recipe.get(_IS_FROZEN):
                return self._fine_tuning_rate(recipe.get(_RATE, _FINE_TUNING[_RATE]))
            # Its recipe's rate is a head's. That suits a table, whose rows are seldom updated.
            return self._fine_tuning_rate(_FINE_TUNING[_RATE]) if is_contextual else head

        own = rates or tuple(rate(*part) for part in parts)
        is_one_rate = not rates and set(own) == {head}
        return self.replace({_RATE: head, "encoder.learning_rates": None if is_one_rate else own})

    def _fine_tuning_rate(self, usual: float) -> float:
        if not self.lora.rank:
            return usual
        return max(usual, min(float(f"{_LORA_FACTOR * usual:.3g}"), _MAX_LORA_RATE))

    def _check_encoder_rates(self, parts: int) -> None:
        key, rates = "encoder.learning_rates", self.encoder.learning_rates
        if self.encoder.frozen:
            raise UserError(f"{key} has no effect on a frozen encoder. Set encoder.frozen=false.")
        if len(rates) not in (1, parts) or not all(type(x) in (int, float) for x in rates):
            raise UserError(f"{key} takes one number, or one for each of init's {parts} model(s).")
        for rate in rates:
            Range(at_least=0).require(key, rate)
        Range(above=0).require(_RATE, self.optimizer.learning_rate)

    def with_enough_epochs(self, examples: int) -> Self:
        """Lengthens training on a small data set."""
        needed = math.ceil(_MIN_STEPS / self._steps_per_epoch(examples))
        epochs = max(self.train.epochs or 0, min(needed, _MAX_EPOCHS))
        return self.replace({"train.epochs": float(epochs)})

    def with_checkpoint_interval(self, examples: int) -> Self:
        steps = self.train.steps or (self.train.epochs or 0) * self._steps_per_epoch(examples)
        usual = self.checkpoint_interval(steps)
        return self.replace({"checkpoint.every_steps": self.checkpoint.every_steps or usual})

    def checkpoint_interval(self, steps: float) -> int:
        return min(math.ceil(steps / _CHECKPOINTS_PER_RUN), _MAX_STEPS_BETWEEN_CHECKPOINTS)

    def _steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.train.batch_size)


@dataclass(frozen=True, kw_only=True)
class TextHead(Head):
    kind: Auto[Literal["linear", "deep", "biattentive"]] = AUTO


@dataclass(frozen=True, kw_only=True)
class MultipleChoiceConfig(TaskConfig):
    head: TextHead = TextHead()


@dataclass(frozen=True, kw_only=True)
class ClassifyData(TaskData):
    pair_field: str = "text_pair"
    label_field: str = "label"
    regression: Auto[bool] = AUTO  # true if a label is a fraction
    multi_label: Auto[bool] = AUTO  # true if the labels are lists
    set: str | None = None  # the named set whose labels and metrics the files share


@dataclass(frozen=True, kw_only=True)
class ClassifyEncoderKeys(EncoderKeys):
    both_orders: Auto[bool] = AUTO  # of a pair


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(TaskConfig):
    data: ClassifyData = ClassifyData()
    encoder: ClassifyEncoderKeys = ClassifyEncoderKeys()
    head: TextHead = TextHead()

    def check(self) -> None:
        if self.data.set is not None:
            require_choice("data.set", self.data.set, LABELLED_SETS)
        super().check()

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        labels = ("data.label_field", "data.regression", "data.multi_label")
        texts = () if self.data.valid else ("data.text_field", "data.pair_field")  # pick the rows
        return (*super().defining_keys(metric), *labels, *texts)


@dataclass(frozen=True, kw_only=True)
class TagData(TaskData):
    word_column: Any = None  # a number or a name
    tag_column: Any = None
    tag_names: tuple[str, ...] | None = None  # of tags that are numbers from 0
    document_context: bool = False  # a row holds as many sentences of one document as fit


@dataclass(frozen=True, kw_only=True)
class TagHead(Head):
    kind: Auto[Literal["linear", "deep", "bilstm", "bilstm_crf"]] = AUTO
    layers: Count = 2  # of `bilstm`
    spelling: bool = True  # features of capitals and suffixes
    scheme: Literal["BIOES", "BIO"] = "BIOES"  # in which a CRF learns spans
    word_dropout: BelowOne = 0.05


@dataclass(frozen=True, kw_only=True)
class TagConfig(TaskConfig):
    frozen_recipe = _FROZEN | {"head.kind": "bilstm_crf"}
    fallback_metric = "valid/accuracy"

    data: TagData = TagData()
    head: TagHead = TagHead()

    def with_recipe(self, encoders_recipe: Mapping[str, Any], max_positions: int | None) -> Self:
        is_unset = self.data.document_context and self.train.batch_size is None
        config = self.replace({"train.batch_size": _DOCUMENTS_PER_BATCH} if is_unset else {})
        return TaskConfig.with_recipe(config, encoders_recipe, max_positions)

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        # A CRF's loss is a sentence's, and another head's is a word's.
        head = ("head.kind",) if self.head.kind else ("head.kind", "init", "encoder.frozen")
        tags = ("data.tag_column", "data.tag_names")
        rows = () if self.data.valid else ("data.document_context",)  # it picks the held-out ones
        return (*super().defining_keys(metric), *tags, *rows, *head * (metric == "valid/loss"))


@dataclass(frozen=True, kw_only=True)
class SpanData(TaskData):
    stride: Count | None = None  # a third of encoder.max_length
    max_question_length: Count = 64
    max_answer_length: Auto[Count] = AUTO  # 30, or more if the training answers are longer


@dataclass(frozen=True, kw_only=True)
class SpanHead(Head):
    kind: Auto[Literal["linear", "deep"]] = AUTO
    dim: Count = 128


@dataclass(frozen=True, kw_only=True)
class SpanConfig(TaskConfig):
    frozen_recipe = _FROZEN | {"head.dropout": 0.1}
    fallback_metric = "valid/f1"

    data: SpanData = SpanData()
    head: SpanHead = SpanHead()

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        # The loss is a mean over windows, of a choice among a window's tokens.
        windows = ("init", "encoder.max_length", "data.stride", "data.max_question_length")
        return (*super().defining_keys(metric), *windows * (metric == "valid/loss"))
