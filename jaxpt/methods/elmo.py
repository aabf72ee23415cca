"""ELMo: forward and backward LSTM language models that share a character CNN and a softmax.

    loss = - mean over t of [log P(word t | words before t) + log P(word t | words after t)] / 2

Peters, Neumann, Iyyer, Gardner, Clark, Lee and Zettlemoyer (2018), "Deep contextualized word
representations".
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.data.corpus import Corpus, training_corpus
from jaxpt.data.datasets import permute
from jaxpt.data.word_store import WordStore, word_store
from jaxpt.encoder import (
    Encoder,
    Featurizer,
    Packed,
    States,
    Text,
    Tokens,
    pad,
    split_words,
    words_and_spans,
)
from jaxpt.layers.basic import Keys, dropout, fold, log_probabilities
from jaxpt.layers.character_cnn import CharacterCnn
from jaxpt.layers.lstm import LSTM, LSTMState
from jaxpt.layers.mix import mean_pooled
from jaxpt.layers.sampled_softmax import SampledSoftmax
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.models import LanguageModel, Model, as_list
from jaxpt.sharding import Carry, constrain, weights_of
from jaxpt.text.words import Vocabulary, WordSplitter, dummy_words
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.padding import bucket

FORWARD, BACKWARD = DIRECTIONS = range(2)

# Padding is character 0, the bytes follow it, and then come the marks.
_SENTENCE_START, _SENTENCE_END, _WORD_START, _WORD_END, CHARACTERS = range(257, 262)

# The softmax's first rows: the end of a sentence in either direction, and any other word.
UNKNOWN, RESERVED = 2, 3


def spell(words: Sequence[str], size: int) -> np.ndarray:
    """(words, size): as many of each word's UTF-8 bytes as fit between two marks."""
    encoded = [word.encode(errors="ignore")[: size - 2] for word in words]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    spellings = np.zeros((len(words), size), np.int16)
    content = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int16) + 1
    spellings[:, 1:][np.arange(size - 1) < lengths[:, None]] = content
    spellings[:, 0], spellings[np.arange(len(words)), lengths + 1] = _WORD_START, _WORD_END
    return spellings


def boundaries(size: int) -> np.ndarray:
    """(2, size): the words before and after a sentence. Each direction starts with one."""
    spellings = np.zeros((2, size), np.int16)
    spellings[:, :3] = [[_WORD_START, m, _WORD_END] for m in (_SENTENCE_START, _SENTENCE_END)]
    return spellings


def target_ids(words: Sequence[str], vocabulary: Vocabulary) -> np.ndarray:
    ranks = (vocabulary.index.get(word, UNKNOWN - RESERVED) for word in words)
    return np.fromiter(ranks, np.int32, len(words)) + RESERVED


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmoSpec:
    """The keys of `config.model`."""

    layers: int
    dim: int  # of a word's vector, and of a layer's output in one direction
    cells: int
    filters: Sequence[Sequence[int]]  # (width, channels)
    highways: int
    character_dim: int = 16
    max_characters: int = 50
    activation: str = "relu"
    cell_clip: float | None = 3.0
    projection_clip: float | None = 3.0
    skip_connections: bool = True
    dropout: float = 0.1

    def __post_init__(self) -> None:
        # JSON gives lists, and a compiled function's static arguments must be hashable.
        object.__setattr__(self, "filters", tuple(map(tuple, self.filters)))

    def zero_state(self, *rows: int) -> LSTMState:
        """The state of a stack: (*rows, layers, size)."""
        return LSTMState(*(jnp.zeros((*rows, self.layers, n)) for n in (self.dim, self.cells)))


class LstmStack(nnx.Module):
    def __init__(self, spec: ElmoSpec, rngs: nnx.Rngs) -> None:
        def layer() -> LSTM:
            return LSTM(
                spec.dim,
                spec.cells,
                rngs,
                projection=spec.dim,
                cell_clip=spec.cell_clip,
                projection_clip=spec.projection_clip,
                forget_bias=1.0,
            )

        self.layers = nnx.List([layer() for _ in range(spec.layers)])
        self.spec = spec

    def __call__(
        self,
        x: jax.Array,
        state: LSTMState,
        lengths: jax.Array | None = None,
        keys: Keys = None,
        *,
        reverse: bool = False,
    ) -> tuple[list[jax.Array], LSTMState]:
        """Each layer's outputs, shaped like `x`, (batch, time, dim), and the last state."""
        outputs, last = [], []
        for index, layer in enumerate(self.layers):
            x = dropout(x, self.spec.dropout, fold(keys, index))
            y, after = layer(x, lengths, _column(state, index), reverse=reverse)
            x = x + y if index and self.spec.skip_connections else y
            outputs.append(x)
            last.append(after)
        return outputs, _side_by_side(last)


class ElmoEncoder(nnx.Module):
    """What the published weights hold: everything but the softmax."""

    def __init__(self, spec: ElmoSpec, dtype: str, rngs: nnx.Rngs) -> None:
        self.words = CharacterCnn(
            CHARACTERS,
            spec.character_dim,
            spec.dim,
            rngs,
            filters=spec.filters,
            highways=spec.highways,
            activation=spec.activation,
            dtype=dtype,
        )
        self.stacks = nnx.List([LstmStack(spec, rngs) for _ in DIRECTIONS])
        self.spec = spec

    def __call__(
        self,
        spellings: jax.Array,
        lengths: jax.Array,
        state: LSTMState | None = None,
        keys: Keys = None,
    ) -> tuple[jax.Array, LSTMState]:
        """Reads sentences, (batch, words, characters), from both ends.

        Gives (layers + 1, batch, words, 2 dim), and the last state, (batch, 2, layers, size).
        """
        first = self.spec.zero_state(len(spellings), 2) if state is None else state
        vectors = self.words(spellings)
        halves, last = [], []
        for way, stack in enumerate(self.stacks):
            outputs, after = stack(
                vectors, _column(first, way), lengths, fold(keys, way), reverse=way == BACKWARD
            )
            halves.append(jnp.stack([vectors, *outputs]))
            last.append(after)
        return jnp.concatenate(halves, -1), _side_by_side(last)


class ElmoNetwork(nnx.Module):
    """The encoder with its softmax, and the state that each row of a training batch has reached."""

    def __init__(self, spec: ElmoSpec, words: int, rows: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.encoder = ElmoEncoder(spec, dtype, rngs)
        self.softmax = SampledSoftmax(words, spec.dim, rngs)
        self.hidden, self.cell = map(Carry, spec.zero_state(rows, 2))

    def read_on(self, spellings: jax.Array, keys: Keys) -> jax.Array:
        """The top states after the next words of each row's two streams, (batch, 2, time, ...).

        Each stream is in the order in which its direction reads it.
        """
        spec, first = self.encoder.spec, LSTMState(self.hidden[...], self.cell[...])
        vectors = self.encoder.words(spellings)
        tops, last = [], []
        for way, stack in enumerate(self.encoder.stacks):
            outputs, after = stack(vectors[:, way], _column(first, way), keys=fold(keys, way))
            tops.append(outputs[-1])
            last.append(after)
        self.hidden[...], self.cell[...] = _side_by_side(last)
        return dropout(jnp.stack(tops, 1), spec.dropout, fold(keys, len(DIRECTIONS)))


def _column(state: LSTMState, index: int) -> LSTMState:
    return LSTMState(state.hidden[:, index], state.cell[:, index])


def _side_by_side(states: Sequence[LSTMState]) -> LSTMState:
    return jax.tree.map(lambda *parts: jnp.stack(parts, 1), *states)


# ELMo for downstream tasks: each word's vector twice, then each layer's two directions.
#
# The texts of a pair are read apart. The pooled vector of a text is the mean u of its words' top
# states, and that of a pair is [u; v; |u - v|; u ⊙ v].


SPLITTER_FILE = "splitter.json"
_SPEC_FILE = "elmo.json"
_FORMAT = 1


class ElmoFeaturizer(Featurizer):
    name = "elmo"
    max_positions = None

    def __init__(self, spec: ElmoSpec, splitter: WordSplitter) -> None:
        self.spec, self.splitter = spec, splitter
        self.dim, self.layer_count = 2 * spec.dim, spec.layers + 1

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        return [self._units(text) for text in texts]

    def _units(self, text: Text) -> Tokens:
        words, spans = words_and_spans(text, self.splitter)
        return Tokens(spell(words, self.spec.max_characters), spans, np.arange(len(words)))

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        start, end = boundaries(self.spec.max_characters)[:, None]
        texts = [first] if second is None else [first, second]
        spellings = np.concatenate([part for text in texts for part in (start, text.values, end)])
        if second is None:
            return Packed({"spellings": spellings}, len(spellings), (1,))
        arrays = {"spellings": spellings, "in_second": np.arange(len(spellings)) >= len(first) + 2}
        return Packed(arrays, len(spellings), (1, len(first) + 3))

    def build_network(self, rngs: nnx.Rngs, precision: str) -> ElmoEncoder:
        return ElmoEncoder(self.spec, precision, rngs)

    def encoder_states(self, network: ElmoEncoder, batch: Batch, keys: jax.Array | None) -> States:
        spellings, lengths = batch["spellings"], batch["length"]
        if "in_second" in batch:
            return _read_pair(network, spellings, lengths, batch["in_second"], keys)
        layers, _ = network(spellings, lengths, keys=keys)
        return States(layers[-1], layers, _mean_of_words(layers[-1], lengths))

    def spec_assets(self) -> Assets:
        return {
            _SPEC_FILE: store_fields(_FORMAT, **dataclasses.asdict(self.spec)),
            SPLITTER_FILE: self.splitter.to_bytes(),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_SPEC_FILE, b""), "description of ELMo", _FORMAT) as fields:
            return cls(ElmoSpec(**fields), WordSplitter.from_bytes(assets[SPLITTER_FILE]))


def _read_pair(
    network: ElmoEncoder, spellings: jax.Array, lengths: jax.Array, in_second: jax.Array, keys: Keys
) -> States:
    """Each text takes a row of its own, and the second's states move back behind the first's."""
    rows, positions, size = spellings.shape
    second = in_second.sum(1)
    first = lengths - second
    shift = jax.vmap(lambda row, by: jnp.roll(row, by, axis=-2))
    texts = jnp.stack([spellings, shift(spellings, -first)], 1).reshape(-1, positions, size)
    if keys is not None:
        keys = jnp.stack(jax.tree.leaves([fold(keys, 0), fold(keys, 1)]), 1).reshape(-1)
    layers, _ = network(texts, jnp.stack([first, second], 1).reshape(-1), keys=keys)
    one, other = jnp.unstack(layers.reshape(len(layers), rows, 2, positions, -1), axis=2)
    moved = shift(other.swapaxes(0, 1), first).swapaxes(0, 1)
    layers = jnp.where(in_second[..., None], moved, one)
    u, v = _mean_of_words(one[-1], first), _mean_of_words(other[-1], second)
    return States(layers[-1], layers, jnp.concatenate([u, v, jnp.abs(u - v), u * v], -1))


def _mean_of_words(states: jax.Array, lengths: jax.Array) -> jax.Array:
    return mean_pooled(states[:, 1:], lengths - 2, None)  # without the two boundaries


# Batches for truncated back-propagation, in which a row goes on where it stopped a step before.
#
# An epoch's sentences are shuffled and laid in a ring, with one boundary before each. Every row has
# its own stretch of the ring to read forwards, and another to read backwards.


class _Text:
    """A store, with the spelling and target of each of its words, and then of each boundary."""

    def __init__(self, store: WordStore, vocabulary: Vocabulary, size: int) -> None:
        self.store = store
        self.spellings = np.concatenate([spell(store.words, size), boundaries(size)])
        self.targets = np.append(target_ids(store.words, vocabulary), DIRECTIONS).astype(np.int32)
        self.line_starts = np.concatenate([[0], store.line_ends[:-1]])


class _Ring:
    def __init__(self, text: _Text, lines: np.ndarray) -> None:
        self._text, self._starts = text, text.line_starts[lines]
        self._boundaries = np.cumsum(np.append(0, text.store.line_ends[lines] - self._starts + 1))
        self.size = int(self._boundaries[-1])

    def read(self, starts: np.ndarray, length: int) -> dict[str, np.ndarray]:
        """From each start, `length` words in each direction, with the words that follow them."""
        text, ahead = self._text, starts[:, None] + np.arange(length + 1)
        places = np.stack([ahead, -ahead], 1) % self.size
        lines = np.searchsorted(self._boundaries, places, "right") - 1
        offsets = places - self._boundaries[lines] - 1
        words = np.asarray(text.store.tokens[self._starts[lines] + offsets])
        words = np.where(offsets < 0, len(text.store.words) + np.c_[DIRECTIONS], words)
        return {
            "spellings": text.spellings[words[..., :-1]],
            "targets": text.targets[words[..., 1:]],
            "scored": ahead[:, :-1] < self.size,
        }


class SentenceStreams(Dataset):
    """`spellings` and `targets` are (rows, 2, `data.length`, ...), and `scored` is (rows, length).

    `sample` seeds the step's negatives. Every row has it, so every micro-batch draws the same ones.
    Without a validation store, a seeded `data.valid_share` of the sentences is held out.
    """

    def __init__(
        self, config: ConfigDict, vocabulary: Vocabulary, train: WordStore, valid: WordStore | None
    ) -> None:
        super().__init__(config)
        data, size = config.data, config.model.max_characters
        self._train, self._length = _Text(train, vocabulary, size), data.length
        count, held_out = len(train.line_ends), 0
        if valid is None and data.valid_share:
            held_out = min(max(round(data.valid_share * count), 1), data.valid_limit, count - 1)
        lines = permute(np.arange(count), count, config.seed, 0)
        self._lines, self._valid = lines[held_out:], _Ring(self._train, lines[:held_out])
        if valid is not None:
            first_lines = np.arange(min(len(valid.line_ends), data.valid_limit))
            self._valid = _Ring(_Text(valid, vocabulary, size), first_lines)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)
        self._steps_per_epoch = self._steps_around(self._epoch(0))
        self.examples = self._steps_per_epoch * config.train.batch_size

    def _shuffled(self, epoch: int) -> _Ring:
        count = len(self._lines)
        order = permute(np.arange(count), count, self.config.seed, 1 + epoch)
        return _Ring(self._train, self._lines[order])

    def _steps_around(self, ring: _Ring) -> int:
        return -(-ring.size // (self.config.train.batch_size * self._length))

    def _read(self, ring: _Ring, step: int, rows: range) -> dict[str, np.ndarray]:
        windows = np.asarray(rows) * self._steps_around(ring) + step
        return ring.read(windows * self._length, self._length)

    def batch(self, step: int, rows: range) -> Batch:
        epoch, within = divmod(step, self._steps_per_epoch)
        batch = self._read(self._epoch(epoch), within, rows)
        batch["scored"][:] = True  # the last rows go on round the ring
        (sample,) = np.random.SeedSequence([self.config.seed, step]).generate_state(1)
        return {**batch, "sample": np.full(len(rows), sample)}

    def tokens(self, batch: Batch) -> int:
        return int(batch["scored"].sum())

    def validation(self) -> Iterator[Batch]:
        for step in range(self._steps_around(self._valid)):
            yield self._read(self._valid, step, range(self.config.train.batch_size))


@jax.jit
@jax.default_matmul_precision("highest")
def _read(encoder: ElmoEncoder, batch: Batch, state: LSTMState) -> tuple[jax.Array, LSTMState]:
    return jax.tree.map(constrain, encoder(batch["spellings"], batch["length"], state))


class ElmoModel(Encoder):
    description = "an ELMo without its softmax"

    def __init__(self, encoder: ElmoEncoder, splitter: WordSplitter) -> None:
        super().__init__(encoder)
        self.encoder, self.splitter = encoder, splitter

    def featurizer(self) -> ElmoFeaturizer:
        return ElmoFeaturizer(self.encoder.spec, self.splitter)

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.encoder)

    def embed(self, sentences: Sequence[Text], *, carry_state: bool = False) -> list[np.ndarray]:
        """Per sentence, an array (layers, words, dim), with the top layer last.

        With `carry_state`, both directions start each sentence in the state in which they left
        the one before, as in the original programs. No state outlives the call.
        """
        if not carry_state:
            return super().embed(sentences)
        featurizer, state, embedded = self.featurizer(), self.encoder.spec.zero_state(1, 2), []
        for units in featurizer.tokenize_texts(split_words(sentences)):
            packed = featurizer.pack_tokens(units)
            layers, state = _read(self.encoder, pad([packed], (1, bucket(packed.length))), state)
            embedded.append(np.array(layers)[:, 0, 1 : 1 + len(units)])
        return embedded


_BOUNDARY = "\n"  # which no word holds
_ROWS, _STEPS = 64, 16  # of a call; the state carries over to the next
_LOGIT_ROWS = 256


@jax.jit
@jax.default_matmul_precision("highest")
def _score_steps(
    layers: tuple[CharacterCnn, LstmStack, SampledSoftmax],
    spellings: jax.Array,
    targets: jax.Array,
    state: LSTMState,
) -> tuple[jax.Array, jax.Array, LSTMState]:
    words, stack, softmax = layers
    outputs, state = stack(words(spellings), state)

    def score(position: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits, target = softmax.logits(position[0]), position[1]
        return log_probabilities(logits, target), (logits.argmax() == target) & (target != UNKNOWN)

    positions = outputs[-1].reshape(targets.size, -1), targets.reshape(-1)
    scores, greedy = jax.lax.map(score, positions, batch_size=_LOGIT_ROWS)
    results = scores.reshape(targets.shape), greedy.reshape(targets.shape), state
    return jax.tree.map(constrain, results)


class ElmoLanguageModel(ElmoModel, LanguageModel):
    """A word outside the vocabulary is read by its spelling, and predicted as the unknown word."""

    description = "an ELMo language model"
    generates = False
    context_length = 2**31 - 1  # an LSTM has no window
    rolling_rule = (
        "each line is a sentence, read from a zero state; its words and its end are scored; the "
        "mean of both directions; words outside the vocabulary are one unknown word"
    )

    def __init__(self, network: ElmoNetwork, splitter: WordSplitter, vocabulary: Vocabulary):
        super().__init__(network.encoder, splitter)
        self.module, self.vocabulary = network, vocabulary

    def _tokens(self, text: str) -> list[str]:
        """Words, with a boundary for each line end."""
        lines = ([_BOUNDARY, *self.splitter.split(line)] for line in text.split("\n"))
        return list(itertools.chain.from_iterable(lines))[1:]

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self._tokens(text)) for text in texts]

    def token_loglikelihoods(
        self, pairs: Sequence[tuple[str, str]]
    ) -> list[list[tuple[float, bool]]]:
        """By the forward model. The two texts are split into words apart."""
        split = [(self._tokens(context), self._tokens(following)) for context, following in pairs]
        results = self._score([[_BOUNDARY, *first, *second] for first, second in split], FORWARD)
        return [
            list(zip(scores.tolist(), greedy.tolist(), strict=True))[len(context) :]
            for (context, _), (scores, greedy) in zip(split, results, strict=True)
        ]

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        return [
            (sum((score for score, _ in tokens), 0.0), all(greedy for _, greedy in tokens))
            for tokens in self.token_loglikelihoods(pairs)
        ]

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        """The mean of the two directions' log-probabilities, as in the training loss."""
        if window is not None or stride is not None:
            raise UserError("ELMo reads each line whole. Leave out the window and the stride.")
        texts = as_list(texts)
        owners, sentences = [], []
        for owner, text in enumerate(texts):
            for words in filter(None, map(self.splitter.split, text.split("\n"))):
                owners.append(owner)
                sentences.append([_BOUNDARY, *words, _BOUNDARY])
        forward = self._score(sentences, FORWARD)
        backward = self._score([sentence[::-1] for sentence in sentences], BACKWARD)
        totals = [(0.0, 0)] * len(texts)
        for owner, (one, _), (other, _) in zip(owners, forward, backward, strict=True):
            total, count = totals[owner]
            totals[owner] = total + float(one.sum() + other.sum()) / 2, count + len(one)
        return totals

    def generate(self, prompts: Sequence[str], *arguments: Any, **options: Any) -> list[str]:
        raise UserError(
            "ELMo scores text and does not generate it. Use a GPT, or Flair's forward model."
        )

    def _score(self, sequences: Sequence[list[str]], way: int) -> list[tuple[np.ndarray, ...]]:
        """For each token of a sequence but the first: its log-probability, and if it is greedy."""
        results: dict[int, tuple[np.ndarray, ...]] = {}
        order = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        with progress("Scoring", len(order)) as bar:
            for start in range(0, len(order), _ROWS):
                group = order[start : start + _ROWS]
                scores, greedy = self._score_group([sequences[index] for index in group], way)
                for row, index in enumerate(group):
                    scored = len(sequences[index]) - 1
                    results[index] = scores[row, :scored], greedy[row, :scored]
                bar.advance(len(group))
        return [results[index] for index in range(len(sequences))]

    def _score_group(self, sequences: Sequence[list[str]], way: int) -> tuple[np.ndarray, ...]:
        spec, rows = self.encoder.spec, bucket(len(sequences), smallest=1)
        layers = self.encoder.words, self.encoder.stacks[way], self.module.softmax
        state, scores, greedy = spec.zero_state(rows), [], []
        for start in range(0, max(len(sequences[0]) - 1, 1), _STEPS):
            tokens = np.full((rows, _STEPS + 1), _BOUNDARY, object)
            for row, sequence in enumerate(sequences):
                part = sequence[start : start + _STEPS + 1]
                tokens[row, : len(part)] = part
            flat = tokens.ravel().tolist()
            spellings = spell(flat, spec.max_characters).reshape(*tokens.shape, -1)
            targets = target_ids(flat, self.vocabulary).reshape(tokens.shape)
            spellings[tokens == _BOUNDARY] = boundaries(spec.max_characters)[way]
            targets[tokens == _BOUNDARY] = way
            *found, state = _score_steps(layers, spellings[:, :-1], targets[:, 1:], state)
            scores.append(np.asarray(found[0], np.float64))
            greedy.append(np.asarray(found[1]))
        return np.concatenate(scores, 1), np.concatenate(greedy, 1)


_VOCABULARY_FILE = "vocabulary.json"


class Elmo(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.splitter = WordSplitter.from_bytes(assets[SPLITTER_FILE])
        self.vocabulary = Vocabulary.from_bytes(assets[_VOCABULARY_FILE])

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        data = config.data
        corpus = training_corpus(config.data)
        splitter, vocabulary = _adopt(config, pretrained.init)
        if vocabulary is None:
            vocabulary = word_store(corpus, splitter).vocabulary(data.min_count, data.max_words)
        return _assets(splitter, vocabulary)

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        splitter, vocabulary = _adopt(config, pretrained.init)
        if vocabulary is None:
            words = dummy_words(config.data.max_words)
            vocabulary = Vocabulary(words, np.ones(len(words)))
        return _assets(splitter, vocabulary)

    def dataset(self) -> Dataset:
        data = self.config.data

        def store(source: Any) -> WordStore:
            return word_store(Corpus(source, data.text_field), self.splitter)

        valid = store(data.valid) if data.valid else None
        return SentenceStreams(self.config, self.vocabulary, store(data.train), valid)

    def build(self, rngs: nnx.Rngs) -> ElmoNetwork:
        config, words = self.config, RESERVED + len(self.vocabulary)
        spec = ElmoSpec(**config.model)
        return ElmoNetwork(spec, words, config.train.batch_size, config.precision, rngs)

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The encoder, and the softmax if `init` has one. The carried state starts at zero."""
        assert isinstance(init, Encoder)
        weights = {name: w for name, w in init.weights().items() if name.startswith("softmax.")}
        return weights | {f"encoder.{name}": w for name, w in init.encoder_weights().items()}

    def loss(self, model: ElmoNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        states = model.read_on(batch["spellings"], context.keys)
        states, targets = states.reshape(-1, states.shape[-1]), batch["targets"].reshape(-1)
        if context.keys is None:
            losses = model.softmax.loss(states, targets)
        else:
            count, key = self.config.objective.negatives, jax.random.key(batch["sample"][0])
            losses = model.softmax.sampled_loss(states, targets, count, key)
        losses, scored = losses.reshape(batch["targets"].shape), batch["scored"]
        return {
            name: Term(losses[:, way].sum(where=scored), scored.sum(), weight=0.5)
            for way, name in enumerate(("forward", "backward"))
        }

    def publish(self, model: ElmoNetwork) -> Model:
        return ElmoLanguageModel(model, self.splitter, self.vocabulary)


def _adopt(config: ConfigDict, init: Model | None) -> tuple[WordSplitter, Vocabulary | None]:
    """Gives the config the sizes of `init`. One that has a softmax also decides the words."""
    if init is not None:
        featurizer = init.featurizer() if isinstance(init, Encoder) else None
        if not isinstance(featurizer, ElmoFeaturizer):
            raise UserError(f"init needs an ELMo model, not {init.description}.")
        sizes = dataclasses.asdict(featurizer.spec)
        config.model.update({key: value for key, value in sizes.items() if key != "dropout"})
    if isinstance(init, ElmoLanguageModel):
        config.data.words = init.splitter.rule
        return init.splitter, init.vocabulary
    return WordSplitter(config.data.words, lowercase=False), None


def _assets(splitter: WordSplitter, vocabulary: Vocabulary) -> Assets:
    return {SPLITTER_FILE: splitter.to_bytes(), _VOCABULARY_FILE: vocabulary.to_bytes()}
