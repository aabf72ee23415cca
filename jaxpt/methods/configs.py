"""Each method's config: its keys, with their defaults and bounds. `model` is its network's spec.

They stand apart from the methods because importing JAX takes two seconds, and a mistyped key
should not. The presets in configs/ change these defaults. A stored run that lacks a key takes its
default, so a new key's default must keep the old behaviour.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from jaxpt.config import (
    AUTO,
    Auto,
    BelowOne,
    Config,
    Count,
    Data,
    Fraction,
    Lora,
    MatmulPrecision,
    Natural,
    NonNegative,
    Optimizer,
    Positive,
    Range,
    Section,
    Train,
)
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError, require_choice

Activation = Literal["gelu", "gelu_tanh", "relu"]
WordRule = Literal["split", "whitespace"]


@dataclass(frozen=True, kw_only=True)
class MixedData(Data):
    weights: tuple[float, ...] = ()  # one per entry of data.train; without them it is one corpus
    weight_changes: tuple[Any, ...] = ()  # pairs of a step and the weights that hold after it
    valid_per_source: bool = True
    shuffle_tokens: Count | None = 2**28  # a larger corpus is shuffled about so many at a time

    def check(self) -> None:
        sources = len(self.train) if isinstance(self.train, list | tuple) else 1
        if self.weights and len(self.weights) != sources:
            raise UserError(
                f"data.weights has {len(self.weights)} weight(s) for the {sources} source(s) of "
                "data.train. Give one for each, as in data.train=[web.txt,books.txt] "
                "data.weights=[3,1]."
            )
        if self.weight_changes and len(self.weights) < 2:
            raise UserError("data.weight_changes needs the weights to start with: data.weights.")
        last = 0
        for change in self.weight_changes:
            match change:
                case (int(step), tuple(weights)) if step > last and len(weights) == sources:
                    last = step
                case _:
                    raise UserError(
                        "data.weight_changes takes pairs of a step and a weight for each source, "
                        f"with rising steps, as in [[1000,[1,1]],[2000,[0,1]]]. Mend {change}."
                    )
        phases = [self.weights, *(weights for _, weights in self.weight_changes)]
        are_numbers = all(type(w) in (int, float) and 0 <= w < math.inf for p in phases for w in p)
        if self.weights and not (
            are_numbers and all(map(any, [*phases, *zip(*phases, strict=True)]))
        ):
            given = ", ".join(str(list(weights)) for weights in phases)
            raise UserError(
                f"data.weights must be numbers above 0, not {given}. "
                "With data.weight_changes, a source may have 0 for a part of the run."
            )


@dataclass(frozen=True, kw_only=True)
class CorpusConfig(Config):
    """A method that trains on the text of `data.train`."""

    def check(self) -> None:
        super().check()
        if not self.data.train:
            raise UserError(
                "Say what to train on: data.train=FILE (or a folder, glob or tfds:NAME)."
            )
        if self.init and self.get("tokenizer.source"):
            raise UserError("init brings its own tokenizer. Leave out tokenizer.source.")
        if isinstance(self.data, MixedData):
            self.data.check()

    def has_validation(self) -> bool:
        return bool(self.data.valid or self.data.get("valid_share"))

    def vocabulary_keys(self) -> tuple[str, ...]:
        return _vocabulary_keys(self)

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        # What `init` was trained on is never held out.
        return (
            *super().defining_keys(metric),
            "data.text_field",
            *["init"] * (not self.data.valid),
        )


def _vocabulary_keys(config: Config) -> tuple[str, ...]:
    is_learnt = not (config.init or config.get("tokenizer.source"))
    return ("tokenizer.*", "init", *["data.train"] * is_learnt)


@dataclass(frozen=True, kw_only=True)
class HeldOutData(MixedData):
    valid_share: BelowOne = 0.01  # held out of data.train, if there is no data.valid
    valid_limit: Count = 1024  # the most examples that a validation scores


@dataclass(frozen=True, kw_only=True)
class BlocksSpec(Section):
    """The keys that every Transformer has."""

    layers: Count = 12
    dim: Count = 768
    heads: Count = 12
    mlp_dim: Auto[Count] = AUTO  # 4 x dim
    dropout: BelowOne = 0.0
    attention_dropout: BelowOne = 0.0
    scan: bool = False  # compile one layer and loop over it
    remat: bool = False  # recompute each layer in the backward pass
    base_dim: Count | None = None  # μP: the width at which the hyperparameters were tuned
    base_head_dim: Count | None = None  # a head's size there; unset: this one's, up to base_dim
    base_layers: Count | None = None  # the depth there, for CompleteP

    @property
    def tuned_dim(self) -> int:
        """The width for any rule of a recipe's own. Under μP, only μP follows the true one."""
        return self.base_dim or self.dim

    def check(self) -> None:
        if self.dim % self.heads:
            raise UserError(f"model.heads={self.heads} must divide model.dim={self.dim}.")
        for key in ("base_head_dim", "base_layers"):
            if self[key] and not self.base_dim:
                raise UserError(f"model.{key} is a part of μP. Set model.base_dim too.")
        if self.base_layers and not getattr(self, "pre_norm", False):
            raise UserError(
                "model.base_layers needs blocks that normalise before each branch, and these do so "
                "after each sum, where CompleteP does not hold. Leave it out."
            )

    def sized_as(self, init: Section, *also_kept: str) -> Self:
        """Takes the keys of a starting model, except those of training and the user's own."""
        own = {key: value for key, value in self.extras.items() if key in init}
        if others := [f"model.{key}={init[key]}" for key in own if init[key] != own[key]]:
            notice(f"init had {' '.join(others)}. This run keeps the values of its own config.")
        kept = ("dropout", "attention_dropout", "scan", "remat", *also_kept, *own)
        return self.replace({key: init[key] for key in self if key in init and key not in kept})


# GPT, GPT-2 and GPT-3


@dataclass(frozen=True, kw_only=True)
class GptSpec(BlocksSpec):
    context: Annotated[int, Range(at_least=2)] = 1024
    pre_norm: bool = True  # GPT normalises after each sum, and GPT-2 before each branch
    window: Count | None = None  # GPT-3's sliding window, in every second layer
    activation: Activation = "gelu_tanh"
    norm_eps: Positive = 1e-5


@dataclass(frozen=True, kw_only=True)
class CorpusTokenizer(Section):
    sample: bool = True  # it learns from a sample of a long text, which workers can pick


@dataclass(frozen=True, kw_only=True)
class GptTokenizer(CorpusTokenizer):
    source: str | None = None  # a MODEL whose tokenizer is used, instead of training one
    kind: Literal["bytes", "words"] = "bytes"
    vocab_size: Annotated[int, Range(at_least=257)] = 50257


@dataclass(frozen=True, kw_only=True)
class GptData(HeldOutData):
    length: Auto[Annotated[int, Range(at_least=2)]] = AUTO  # the context
    blank_lines_end_documents: bool = False


@dataclass(frozen=True, kw_only=True)
class SoftmaxTrain(Train):
    z_loss: NonNegative | None = None  # the weight of (log Z)², where Z is the softmax's sum


@dataclass(frozen=True, kw_only=True)
class GptTrain(SoftmaxTrain):
    first_batch_size: Count | None = None  # grows to batch_size over ramp_steps
    ramp_steps: Natural = 0


@dataclass(frozen=True, kw_only=True)
class GptConfig(CorpusConfig):
    fallback_metric = "valid/bits_per_byte"

    model: GptSpec = GptSpec()
    tokenizer: GptTokenizer = GptTokenizer()
    data: GptData = GptData()
    train: GptTrain = GptTrain()
    lora: Lora = Lora()

    def check(self) -> None:
        super().check()
        self.lora.check(self.init)
        self.model.check()
        if self.train.ramp_steps and not self.train.first_batch_size:
            raise UserError(
                "train.ramp_steps needs the size to start from: train.first_batch_size."
            )
        if not self.init:
            Range(at_most=self.model.context).require("data.length", self.data.length)

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        keys = (*super().defining_keys(metric), "tokenizer.kind")  # `words` drops case and spaces
        if self.data.hold_out == "by_seed":  # it holds out windows
            keys += ("data.length", "model.context")
        return keys if metric == self.fallback_metric else (*keys, "data.blank_lines_end_documents")


# BERT


def check_shares(objective: Section) -> None:
    masked, random = objective["mask_share"], objective["random_share"]
    if masked + random > 1:
        raise UserError(
            f"objective.mask_share={masked} and objective.random_share={random} add up to more "
            "than 1. Lower one of them."
        )


PairLength = Annotated[int, Range(at_least=5)]  # three special tokens, and a token of each passage


@dataclass(frozen=True, kw_only=True)
class BertSpec(BlocksSpec):
    family: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert"  # its heads and export
    context: PairLength = 512
    padding_id: Natural | None = None  # RoBERTa numbers positions from after this id, and skips it
    segments: Natural = 2  # rows of the segment table; with fewer than two, the texts look alike
    left_to_right: bool = False
    local_init: bool = False  # each head starts by attending to a neighbouring position
    activation: Activation = "gelu"
    norm_eps: Positive = 1e-12
    dropout: BelowOne = 0.1
    attention_dropout: BelowOne = 0.1


@dataclass(frozen=True, kw_only=True)
class BertTokenizer(CorpusTokenizer):
    source: str | None = None
    vocab_size: Annotated[int, Range(at_least=64)] = 30522
    lowercase: bool = True


@dataclass(frozen=True, kw_only=True)
class BertObjective(Section):
    mask_rate: Annotated[float, Range(above=0, at_most=1)] = 0.15  # of tokens that are predicted
    mask_share: Fraction = 0.8  # of those, replaced by [MASK]
    random_share: Fraction = 0.1  # and by a random token
    whole_words: bool = False
    next_sentence: bool = True


@dataclass(frozen=True, kw_only=True)
class BertData(HeldOutData):
    length: PairLength = 128
    final_length: Auto[PairLength] = AUTO  # the context
    final_share: Fraction = 0.1  # of the steps, at final_length
    short_share: Fraction = 0.1  # of the examples, cut to a random length
    rng: Literal["splitmix64", "pcg64"] = "splitmix64"  # draws the pairs and the masks


@dataclass(frozen=True, kw_only=True)
class BertConfig(CorpusConfig):
    model: BertSpec = BertSpec()
    tokenizer: BertTokenizer = BertTokenizer()
    objective: BertObjective = BertObjective()
    data: BertData = BertData()
    train: SoftmaxTrain = SoftmaxTrain()
    lora: Lora = Lora()

    def check(self) -> None:
        super().check()
        self.lora.check(self.init)
        check_shares(self.objective)
        if not self.init:
            for key in ("data.length", "data.final_length"):
                Range(at_most=self.model.context).require(key, self[key])
            self.model.check()

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        examples = ("data.length", "data.short_share", "data.rng", "model.left_to_right")
        return (*super().defining_keys(metric), "objective.*", *examples)


# word2vec, fastText and GloVe


@dataclass(frozen=True, kw_only=True)
class WordData(MixedData):
    words: WordRule = "split"
    lowercase: bool = True
    min_count: Count = 5
    max_words: Annotated[int, Range(at_least=2)] | None = None
    phrases: tuple[float, ...] = ()  # a threshold for each pass


@dataclass(frozen=True, kw_only=True)
class TablesSpec(Section):
    dim: Count = 100
    row_multiple: Count | None = None  # tables are padded to it, so that mesh.fsdp divides them


@dataclass(frozen=True, kw_only=True)
class SparseOptimizer(Optimizer):
    unused = (
        *("momentum", "b1", "b2", "eps", "bias_correction"),
        *("weight_decay", "no_decay", "clip_norm"),
        *("muon_momentum", "muon_scale", "groups", "layer_decay", "ema_decay"),
    )

    name: Literal["sgd", "adagrad"] = "sgd"
    learning_rate: NonNegative = 0.025


def check_thresholds(thresholds: Any) -> None:
    if not isinstance(thresholds, list | tuple) or not all(
        type(value) in (int, float) and 0 <= value < math.inf for value in thresholds
    ):
        raise UserError(
            "data.phrases takes one threshold of at least 0 for each pass, such as [200,100], "
            f"not {thresholds!r}."
        )


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig(CorpusConfig):
    token_unit = "words"

    precision: Literal["auto", "float32", "bfloat16"] = "float32"
    matmul_precision: MatmulPrecision = "high"  # sampling's noise is far above its rounding
    data: WordData = WordData()
    model: TablesSpec = TablesSpec()
    optimizer: SparseOptimizer = SparseOptimizer()

    def check(self) -> None:
        super().check()
        check_thresholds(self.data.phrases)
        if self.precision != "float32":
            raise UserError("Word vectors are trained in float32. Leave precision as it is.")
        if self.train.micro_batch_size is not None:
            raise UserError(
                "Word vectors do not accumulate gradients. Leave train.micro_batch_size unset, "
                "and set train.batch_size."
            )

    def vocabulary_keys(self) -> tuple[str, ...]:
        words = ("words", "lowercase", "min_count", "max_words", "phrases")
        return ("init", "data.train", *(f"data.{key}" for key in words))


@dataclass(frozen=True, kw_only=True)
class Word2VecSpec(TablesSpec):
    architecture: Literal["skipgram", "cbow"] = "skipgram"
    objective: Literal["negative_sampling", "hierarchical_softmax", "softmax"] = "negative_sampling"
    window: Annotated[int, Range(at_least=1, at_most=100)] = 5
    negatives: Count = 5
    shared_negatives: Count = 16  # drawn for each tile of words
    noise_power: Fraction = 0.75
    nodes_per_word: Count = 10  # a tile's room for Huffman paths


@dataclass(frozen=True, kw_only=True)
class Word2VecData(WordData):
    subsample: Auto[Fraction] = AUTO  # 1e-4, or more for a text of few distinct words


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(EmbeddingConfig):
    model: Word2VecSpec = Word2VecSpec()
    data: Word2VecData = Word2VecData()

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        loss = ("architecture", "objective", "window", "negatives", "noise_power")
        return (*super().defining_keys(metric), "data.subsample", *(f"model.{key}" for key in loss))


@dataclass(frozen=True, kw_only=True)
class FastTextSpec(Word2VecSpec):
    min_ngram: Count = 3
    max_ngram: Count = 6
    buckets: Count = 2_000_000
    noise_power: Fraction = 0.5


@dataclass(frozen=True, kw_only=True)
class FastTextTrain(Train):
    ngram_updates: Literal["deferred", "exact"] = "deferred"
    # Of deferred updates. `adagrad` learns far less from a small corpus; runs of format 1 have it.
    ngram_damping: Literal["curvature", "adagrad"] = "curvature"


@dataclass(frozen=True, kw_only=True)
class FastTextOptimizer(SparseOptimizer):
    learning_rate: Auto[NonNegative] = AUTO  # 0.05, falling to 0.035 for a larger corpus


@dataclass(frozen=True, kw_only=True)
class FastTextConfig(Word2VecConfig):
    optimizer: FastTextOptimizer = FastTextOptimizer()
    model: FastTextSpec = FastTextSpec()
    train: FastTextTrain = FastTextTrain()

    def check(self) -> None:
        super().check()
        model = self.model
        # An opened model holds every bucket, so the limit is 16 GB of them.
        Range(at_least=1, at_most=2**32 // max(model.dim, 4)).require(
            "model.buckets", model.buckets
        )
        Range(at_least=model.min_ngram, at_most=64).require("model.max_ngram", model.max_ngram)


@dataclass(frozen=True, kw_only=True)
class GloveSpec(TablesSpec):
    window: Count = 10
    x_max: Positive = 10.0
    alpha: NonNegative = 0.75


@dataclass(frozen=True, kw_only=True)
class GloveConfig(EmbeddingConfig):
    model: GloveSpec = GloveSpec()

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        return (*super().defining_keys(metric), "model.window", "model.x_max", "model.alpha")


# ELMo


@dataclass(frozen=True, kw_only=True)
class ElmoSpec(Section):
    layers: Count = 2
    dim: Count = 512  # of a word's vector, and of a layer's output in one direction
    cells: Count = 4096
    filters: tuple[Any, ...] = ((1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024))
    highways: Natural = 2
    character_dim: Count = 16
    max_characters: Annotated[int, Range(at_least=3)] = 50
    activation: Literal["relu", "tanh"] = "relu"
    cell_clip: Positive | None = 3.0
    projection_clip: Positive | None = 3.0
    skip_connections: bool = True
    dropout: BelowOne = 0.1


@dataclass(frozen=True, kw_only=True)
class ElmoObjective(Section):
    negatives: Count = 8192  # of the sampled softmax


@dataclass(frozen=True, kw_only=True)
class ElmoData(HeldOutData):
    words: WordRule = "split"
    min_count: Count = 3
    max_words: Count = 793_468
    length: Count = 20


@dataclass(frozen=True, kw_only=True)
class ElmoConfig(CorpusConfig):
    token_unit = "words"

    model: ElmoSpec = ElmoSpec()
    objective: ElmoObjective = ElmoObjective()
    data: ElmoData = ElmoData()
    train: SoftmaxTrain = SoftmaxTrain()

    def check(self) -> None:
        super().check()
        model = self.model
        if not are_filters(model.filters, model.max_characters):
            raise UserError(
                "model.filters must be pairs of a width, up to model.max_characters, and a number "
                f"of channels, such as [[1,32],[2,64]], not {model.filters}."
            )
        # The original leaves out a projection that does not narrow, and could not read an export.
        channels = sum(count for _, count in model.filters)
        if not self.init and model.dim >= min(model.cells, channels):
            raise UserError(
                f"model.dim={model.dim} must be less than model.cells={model.cells} and than the "
                f"{channels} channels of model.filters, because both are projected down to it."
            )

    def vocabulary_keys(self) -> tuple[str, ...]:
        return ("init", "data.train", "data.words", "data.min_count", "data.max_words")


def are_filters(value: Any, max_characters: int) -> bool:
    """Whether it is a list of (width, channels)."""

    def is_pair(pair: Any) -> bool:
        is_list = isinstance(pair, list | tuple) and len(pair) == 2
        return is_list and all(type(n) is int and n > 0 for n in pair) and pair[0] <= max_characters

    return isinstance(value, list | tuple) and bool(value) and all(map(is_pair, value))


# Flair

DIRECTIONS = ("forward", "backward")
FLAIR_STD = 0.1 / 3**0.5  # that of Flair's uniform draws from ±0.1


@dataclass(frozen=True, kw_only=True)
class FlairSpec(Section):
    dim: Count = 2048
    layers: Count = 1
    embedding_dim: Count = 100
    embedding_deviation: NonNegative = FLAIR_STD  # the standard deviation at initialisation
    output_dim: Count | None = None  # Flair's `nout`
    dropout: BelowOne = 0.0
    directions: tuple[str, ...] = DIRECTIONS
    start: str = "\n"  # the encoder reads it before a text: Flair's `document_delimiter`
    decoder: bool = True  # false under a task, and for a file that was saved without it

    @property
    def is_language_model(self) -> bool:
        """Whether the model can score and generate text."""
        return self.decoder and "forward" in self.directions


@dataclass(frozen=True, kw_only=True)
class FlairTokenizer(CorpusTokenizer):
    vocab_size: Annotated[int, Range(at_least=4)] = 275  # characters


@dataclass(frozen=True, kw_only=True)
class FlairData(HeldOutData):
    length: Count = 250
    spaced_share: Fraction = 0.0
    recased_share: Fraction = 0.02


@dataclass(frozen=True, kw_only=True)
class FlairTrain(SoftmaxTrain):
    reset_share: Fraction = 0.0  # of the rows, which start a step from a zero state


@dataclass(frozen=True, kw_only=True)
class FlairConfig(CorpusConfig):
    fallback_metric = "valid/bits_per_byte"
    token_unit = "characters"

    model: FlairSpec = FlairSpec()
    tokenizer: FlairTokenizer = FlairTokenizer()
    data: FlairData = FlairData()
    train: FlairTrain = FlairTrain()

    def check(self) -> None:
        super().check()
        for direction in self.model.directions or [""]:
            require_choice("model.directions", direction, DIRECTIONS)
        if not self.model.decoder:
            raise UserError("Flair cannot be trained without its decoder. Leave model.decoder out.")

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        # A small alphabet flatters every score, since one unknown character is easy to predict.
        keys = (*super().defining_keys(metric), "tokenizer.vocab_size", "tokenizer.sample")
        return (*keys, "model.directions") if metric == "valid/loss" else keys


# The Transformer and CoVe


@dataclass(frozen=True, kw_only=True)
class ParallelData(HeldOutData):
    source: str | None = None  # the two languages
    target: str | None = None
    max_length: Annotated[int, Range(at_least=2)] = 256
    buckets: Count = 6  # batch shapes
    valid_limit: Count = 3000


@dataclass(frozen=True, kw_only=True)
class TranslationTokenizer(Section):
    source: str | None = None
    kind: Literal["bpe", "words"] = "bpe"
    vocab_size: int = 37_000


@dataclass(frozen=True, kw_only=True)
class TranslationTrain(SoftmaxTrain):
    batch_tokens: Count = 25_000  # decides batch_size, if that is unset
    label_smoothing: BelowOne = 0.1


@dataclass(frozen=True, kw_only=True)
class TranslationConfig(Config):
    fallback_metric = "valid/bits_per_byte"

    data: ParallelData = ParallelData()
    tokenizer: TranslationTokenizer = TranslationTokenizer()
    train: TranslationTrain = TranslationTrain()

    def check(self) -> None:
        super().check()
        data, smallest = self.data, 257 if self.tokenizer.kind == "bpe" else 3
        if not data.train:
            raise UserError(
                "Say what to train on: data.train=PREFIX data.source=en data.target=de reads "
                "PREFIX.en and PREFIX.de. A two-column TSV, tfds:NAME and multi30k also work."
            )
        data.check()
        if data.source and data.source == data.target:
            raise UserError(f"data.source and data.target are both {data.source}. Change one.")
        Range(at_least=smallest).require("tokenizer.vocab_size", self.tokenizer.vocab_size)

    def has_validation(self) -> bool:
        return bool(self.data.valid or self.data.valid_share)

    def vocabulary_keys(self) -> tuple[str, ...]:
        return _vocabulary_keys(self)

    def defining_keys(self, metric: str) -> tuple[str, ...]:
        keys = (*super().defining_keys(metric), "data.source", "data.target", "data.max_length")
        if self.tokenizer.kind == "words":  # unknown words are easy to predict
            keys += self.vocabulary_keys()
        return (*keys, "train.label_smoothing") if metric == "valid/loss" else keys


@dataclass(frozen=True, kw_only=True)
class TranslatorSpec(BlocksSpec):
    layers: Count = 6  # in the encoder, and again in the decoder
    dim: Count = 512
    heads: Count = 8
    key_size: Count | None = None  # dim / heads
    positions: Literal["sinusoidal", "learned"] = "sinusoidal"
    pre_norm: bool = False
    dropout: BelowOne = 0.1


@dataclass(frozen=True, kw_only=True)
class TransformerOptimizer(Optimizer):
    learning_rate: Auto[NonNegative] = AUTO  # the paper's, from dim and the warm-up


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(TranslationConfig):
    model: TranslatorSpec = TranslatorSpec()
    optimizer: TransformerOptimizer = TransformerOptimizer()

    def check(self) -> None:
        super().check()
        self.model.check()


@dataclass(frozen=True, kw_only=True)
class CoveSpec(Section):
    dim: Count = 300  # cells in each direction
    layers: Count = 2
    dropout: BelowOne = 0.2


@dataclass(frozen=True, kw_only=True)
class CoveConfig(TranslationConfig):
    model: CoveSpec = CoveSpec()
