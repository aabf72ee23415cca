"""Each task's config. Keys that are `AUTO` come from the recipe of the encoder that `init` names.

Like the methods' configs, these import no JAX.
"""

from dataclasses import dataclass
from typing import Any, Literal

from jaxpt.config import (
    AUTO,
    Auto,
    BelowOne,
    Checkpoint,
    Config,
    Count,
    Data,
    NonNegative,
    Optimizer,
    OptimizerName,
    Positive,
    Schedule,
    ScheduleName,
    Section,
)
from jaxpt.utils.errors import UserError


@dataclass(frozen=True, kw_only=True)
class TaskData(Data):
    valid_share: BelowOne = 0.1  # held out of data.train, if there is no data.valid
    valid_limit: Count = 2000
    train_examples: Count | None = None  # a seeded sample of so many
    buckets: Count = 4  # batch shapes


@dataclass(frozen=True, kw_only=True)
class EncoderKeys(Section):
    frozen: Auto[bool] = AUTO
    max_length: Auto[Count] = AUTO
    pretrained: bool = True
    auxiliary_weight: Auto[NonNegative] = AUTO  # of the encoder's own loss
    mix: Auto[Literal["learned", "top"]] = AUTO  # of its layers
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
    data: TaskData = TaskData()
    encoder: EncoderKeys = EncoderKeys()
    head: Head = Head()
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
    set: str | None = None  # the named set whose labels and metrics the files share


@dataclass(frozen=True, kw_only=True)
class ClassifyEncoderKeys(EncoderKeys):
    both_orders: Auto[bool] = AUTO  # of a pair


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(TaskConfig):
    data: ClassifyData = ClassifyData()
    encoder: ClassifyEncoderKeys = ClassifyEncoderKeys()
    head: TextHead = TextHead()


@dataclass(frozen=True, kw_only=True)
class TagData(TaskData):
    word_column: Any = None  # a number or a name
    tag_column: Any = None


@dataclass(frozen=True, kw_only=True)
class TagHead(Head):
    kind: Auto[Literal["linear", "deep", "bilstm_crf"]] = AUTO
    spelling: bool = True  # features of capitals and suffixes
    scheme: Literal["BIOES", "BIO"] = "BIOES"  # in which a CRF learns spans
    word_dropout: BelowOne = 0.05


@dataclass(frozen=True, kw_only=True)
class TagConfig(TaskConfig):
    data: TagData = TagData()
    head: TagHead = TagHead()


@dataclass(frozen=True, kw_only=True)
class SpanData(TaskData):
    stride: Count | None = None  # a third of encoder.max_length
    max_question_length: Count = 64
    max_answer_length: Count = 30


@dataclass(frozen=True, kw_only=True)
class SpanHead(Head):
    kind: Auto[Literal["linear", "deep"]] = AUTO
    dim: Count = 128


@dataclass(frozen=True, kw_only=True)
class SpanConfig(TaskConfig):
    data: SpanData = SpanData()
    head: SpanHead = SpanHead()
