"""BERT: a bidirectional Transformer that restores hidden tokens and judges pairs of passages.

    loss = - mean over chosen t of log P(token t | the disguised pair)
           - mean over pairs of log P(whether the second passage follows the first)

Devlin, Chang, Lee and Toutanova (2019), "BERT: Pre-training of Deep Bidirectional Transformers for
Language Understanding".
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.config import changed
from jaxpt.data.corpus import Corpus, dummy_text, training_corpus
from jaxpt.data.datasets import shuffled_examples
from jaxpt.data.readers import read_lines
from jaxpt.data.store import TokenStore, trained_wordpiece, wordpiece_store
from jaxpt.encoder import Encoder, Featurizer, LinearHead, Packed, States, Text, Tokens
from jaxpt.layers.basic import (
    Keys,
    LayerNorm,
    Linear,
    TokenEmbedding,
    argmax,
    dropout,
    fold,
    log_probabilities,
    normal_param,
)
from jaxpt.layers.transformer import ACTIVATIONS, Transformer, TransformerSpec
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.models import Attending, AttentionMap, Model, Predictor
from jaxpt.sharding import AbstractModel, constrain, weights_of
from jaxpt.text.wordpiece import CONTINUATION, MASK, WordPiece, dummy_wordpiece
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.padding import by_length, padded

_DEVIATION = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertSpec:
    """The keys of `config.model`."""

    layers: int
    dim: int
    heads: int
    mlp_dim: int
    context: int
    segments: int = 2  # rows of the segment table; with fewer than two, the texts look alike
    left_to_right: bool = False
    activation: str = "gelu"
    norm_eps: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    scan: bool = False
    remat: bool = False

    def transformer(self) -> TransformerSpec:
        shared = dataclasses.asdict(self)
        del shared["context"], shared["segments"]
        causal = shared.pop("left_to_right")
        return TransformerSpec(causal=causal, pre_norm=False, init_std=_DEVIATION, **shared)


class BertEncoder(nnx.Module):
    def __init__(self, spec: BertSpec, vocab_size: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.tokens = TokenEmbedding(vocab_size, spec.dim, _DEVIATION, rngs)
        self.positions = normal_param(rngs, (spec.context, spec.dim), _DEVIATION, (None, "embed"))
        if spec.segments:
            shape = (spec.segments, spec.dim)
            self.segments = normal_param(rngs, shape, _DEVIATION, (None, "embed"))
        self.embedding_norm = LayerNorm(spec.dim, spec.norm_eps)
        self.transformer = Transformer(spec.transformer(), rngs)
        self.pooler = Linear((spec.dim, spec.dim), ("embed", None), _DEVIATION, rngs)
        self.spec, self.dtype = spec, dtype

    def __call__(
        self, ids: jax.Array, segments: jax.Array, lengths: jax.Array, keys: Keys = None
    ) -> States:
        """`ids` and `segments` (0 or 1) are (batch, length), padded on the right."""
        x = dropout(self.embed(ids, segments), self.spec.dropout, fold(keys, 0))
        lengths = jnp.maximum(lengths, 1)  # a row that only fills a batch must attend to something
        top, layers, first = self.transformer.with_first(x, lengths, fold(keys, 1))
        pooled = self.pool(top if self.spec.left_to_right else first[:, None], lengths)
        return States(top, jnp.concatenate([x[None], layers]), pooled)

    def embed(self, ids: jax.Array, segments: jax.Array) -> jax.Array:
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        if self.spec.segments:
            first, second = self.segments[0], self.segments[min(1, self.spec.segments - 1)]
            x += jnp.where(segments[..., None] == 0, first, second)  # its gradient has no scatter
        return self.embedding_norm(constrain(x, "batch")).astype(self.dtype)

    def pool(self, top: jax.Array, lengths: jax.Array) -> jax.Array:
        """The whole text, as `[CLS]` sees it. From left to right, only the last position can."""
        summary = top[jnp.arange(len(top)), lengths - 1] if self.spec.left_to_right else top[:, 0]
        return jnp.tanh(self.pooler(summary))


class WordHead(nnx.Module):
    """States to logits over the vocabulary, through the token table."""

    def __init__(self, spec: BertSpec, rows: int, rngs: nnx.Rngs) -> None:
        self.transform = Linear((spec.dim, spec.dim), ("embed", None), _DEVIATION, rngs)
        self.norm = LayerNorm(spec.dim, spec.norm_eps)
        self.bias = nnx.Param(jnp.zeros(rows), axes=("vocab",))
        self.activation = spec.activation

    def __call__(self, states: jax.Array, tokens: TokenEmbedding) -> jax.Array:
        x = self.norm(ACTIVATIONS[self.activation](self.transform(states)))
        return tokens.logits(x) + self.bias[...].astype(x.dtype)


class BertNetwork(nnx.Module):
    """The encoder, and whichever of the two pre-training heads it has."""

    def __init__(
        self, encoder: BertEncoder, rngs: nnx.Rngs, *, words: bool, next_sentence: bool
    ) -> None:
        spec, rows = encoder.spec, encoder.tokens.embedding.shape[0]
        self.encoder = encoder
        self.word_head = WordHead(spec, rows, rngs) if words else None
        self.sentence_head = (
            Linear((spec.dim, 2), ("embed", None), _DEVIATION, rngs) if next_sentence else None
        )

    def word_logits(self, top: jax.Array, positions: jax.Array) -> jax.Array:
        """(batch, chosen, vocabulary): only the chosen positions are projected."""
        assert self.word_head is not None
        chosen = jnp.take_along_axis(top, positions[..., None], axis=1)
        return self.word_head(chosen, self.encoder.tokens)


TOKENIZER_FILE = "tokenizer.json"
_SPEC_FILE = "bert.json"
_FORMAT = 1

_BASE_DIM = 768
# positions, batch size, learning rate, epochs, dropout before the head
_RECIPES = {
    "classify": (128, 32, 2e-5, 3.0, 0.1),
    "tag": (512, 32, 5e-5, 3.0, 0.1),
    "span": (384, 12, 3e-5, 2.0, 0.0),
    "multiple_choice": (512, 16, 2e-5, 3.0, 0.1),
}


class BertFeaturizer(Featurizer):
    name = "bert"

    def __init__(self, spec: BertSpec, tokenizer: WordPiece) -> None:
        self.spec, self.tokenizer = spec, tokenizer
        self.dim, self.layer_count, self.max_positions = spec.dim, spec.layers + 1, spec.context

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        positions, batch_size, rate, epochs, dropout = _RECIPES[task]
        # The paper's rates barely move a narrow model (Turc et al., 2019, search up to 3e-4).
        rate *= max(_BASE_DIM / self.dim, 1)
        return {
            "encoder.frozen": False,
            "encoder.max_length": min(positions, self.spec.context),
            "head.kind": "linear",
            "head.dropout": dropout,
            "train.batch_size": batch_size,
            "train.epochs": epochs,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": float(f"{rate:.2g}"),
            "optimizer.weight_decay": 0.01,
            "optimizer.clip_norm": 1.0,
            "optimizer.eps": 1e-6,
            "optimizer.bias_correction": False,
            "schedule.name": "linear_from_start",
            "schedule.warmup": 0.1,
        }

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        running = iter(self.tokenizer.align([t for t in texts if isinstance(t, str)]))
        split = iter(self.tokenizer.align_words([t for t in texts if not isinstance(t, str)]))
        aligned = (next(running if isinstance(text, str) else split) for text in texts)
        return [Tokens(rows[:, 0], rows[:, 2:], rows[:, 1]) for rows in aligned]

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        start, separator = [self.tokenizer.start], [self.tokenizer.separator]
        rest: list[Any] = [] if second is None else [second.values, separator]
        ids = np.concatenate([start, first.values, separator, *rest], dtype=np.int32)
        boundary = len(first) + 2
        segments = (np.arange(len(ids)) >= boundary).astype(np.int32)
        return Packed({"ids": ids, "segments": segments}, len(ids), (1, boundary) if rest else (1,))

    def build_network(self, rngs: nnx.Rngs, precision: str) -> BertEncoder:
        return BertEncoder(self.spec, self.tokenizer.vocab_size, precision, rngs)

    def encoder_states(self, network: BertEncoder, batch: Batch, keys: jax.Array | None) -> States:
        return network(batch["ids"], batch["segments"], batch["length"], keys)

    def spec_assets(self) -> Assets:
        return {
            TOKENIZER_FILE: self.tokenizer.to_bytes(),
            _SPEC_FILE: store_fields(_FORMAT, **dataclasses.asdict(self.spec)),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get(_SPEC_FILE, b""), "description of BERT", _FORMAT) as fields:
            return cls(BertSpec(**fields), WordPiece.from_bytes(assets[TOKENIZER_FILE]))


_TRIES_FOR_ANOTHER_DOCUMENT = 10


class Pair(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    follows: bool


class _Document(NamedTuple):
    """As much of a document as lies in one stretch."""

    start: int
    stop: int
    number: int


def word_starts(tokenizer: WordPiece) -> np.ndarray:
    """By id, whether a piece begins a word."""
    return np.array([not piece.startswith(CONTINUATION) for piece in tokenizer.pieces])


class Passages:
    """Some stretches of a store, as (start, stop) rows. No passage reaches outside them."""

    def __init__(self, store: TokenStore, stretches: np.ndarray, starts_word: np.ndarray) -> None:
        self._store, self._stretches, self._starts_word = store, stretches, starts_word
        self._line_ends = np.asarray(store.line_ends)
        self._document_ends = np.asarray(store.document_ends)
        self._ends = np.cumsum(np.diff(stretches))
        self.size = int(np.diff(stretches).sum())  # tokens

    def pair(self, place: int, size: int, follows: bool, rng: np.random.Generator) -> Pair:
        """At most `size` tokens of a document around a place, cut in two between sentences.

        Unless it `follows`, the second passage is replaced by one like it from another document.
        Where there is no end of a sentence to cut at, the cut falls between words.
        """
        anchor, document = self._locate(place)
        start = self._start_near(anchor, size, document)
        tokens = self._store.read(start, min(start + size, document.stop))
        cuts = self._line_starts(start + 1, start + len(tokens)) - start
        at_sentence = len(cuts) > 0
        if not at_sentence:
            cuts = np.flatnonzero(self._starts_word[tokens[1:]]) + 1
        cut = cuts[rng.integers(len(cuts))] if len(cuts) else max(len(tokens) - 1, 1)
        first, second = tokens[:cut], tokens[cut:]
        if follows:
            return Pair(first, second, True)

        # How the stranger begins and ends, and its length, must not give it away.
        anchor, other = self._elsewhere(document, rng)
        ends_document = start + len(tokens) == document.stop
        latest = max(other.stop - max(len(second), 1), other.start)
        start = latest if ends_document else min(anchor, latest)
        if at_sentence:
            start = self._sentence_near(start, other, may_be_later=ends_document)
        else:
            start = self._word_start(start)
        stop = min(start + (size - cut if ends_document else len(second)), other.stop)
        return Pair(first, self._store.read(start, stop), False)

    def _elsewhere(self, document: _Document, rng: np.random.Generator) -> tuple[int, _Document]:
        for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):  # there may be only one
            offset, other = self._locate(int(rng.integers(self.size)))
            if other.number != document.number:
                break
        return offset, other

    def _locate(self, place: int) -> tuple[int, _Document]:
        """The offset in the store of a place in the stretches, and the document there."""
        stretch = self._ends.searchsorted(place, "right")
        start, stop = self._stretches[stretch]
        offset = stop - (self._ends[stretch] - place)
        index = self._document_ends.searchsorted(offset, "right")
        begins = self._document_ends[index - 1] if index else 0
        return offset, _Document(max(start, begins), min(stop, self._document_ends[index]), index)

    def _line_starts(self, start: int, stop: int) -> np.ndarray:
        first, last = self._line_ends.searchsorted([start, stop])
        return self._line_ends[first:last]

    def _sentence_near(self, offset: int, document: _Document, may_be_later: bool) -> int:
        """The start of the sentence that holds the offset, or of the next if that is nearer."""
        line = self._line_ends.searchsorted(offset, "right")
        before = max(self._line_ends[line - 1] if line else 0, document.start)
        after = self._line_ends[line]
        is_nearer = after < document.stop and after - offset < offset - before
        return after if may_be_later and is_nearer else before

    def _word_start(self, offset: int) -> int:
        return offset + self._starts_word[self._store.read(offset, offset + 8)].argmax()

    def _start_near(self, anchor: int, size: int, document: _Document) -> int:
        """Where `size` tokens that hold the anchor begin: at a sentence, if one is near enough."""
        earliest = max(anchor - size + 1, document.start)
        starts = self._line_starts(earliest, anchor + 1).tolist()
        if earliest == document.start:
            starts.insert(0, earliest)
        if not starts:
            return min(self._word_start(max(min(anchor, document.stop - size), earliest)), anchor)
        # Near the end of a document, earlier sentences fill the room that would be padding.
        return next((start for start in starts if start + size >= document.stop), starts[-1])


_MARKERS = 3  # [CLS] first [SEP] second [SEP]
_MAX_BLOCKS = 1000
_SPLIT, _TRAINING, _VALIDATION = range(3)  # streams of random numbers


class MaskedPairs(Dataset):
    """Batches of `ids`, `segments`, `length` and `follows`, and of what is to be predicted.

    That is `targets`, from the states at `positions`, wherever `scored` is true. Without a
    validation store, a seeded `data.valid_share` of the text is held out, in blocks.
    """

    def __init__(
        self, config: ConfigDict, tokenizer: WordPiece, train: TokenStore, valid: TokenStore | None
    ) -> None:
        super().__init__(config)
        self._tokenizer, self._starts_word = tokenizer, word_starts(tokenizer)
        self._ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.special_ids)
        self._objective = config.objective.to_dict()  # a ConfigDict is slow to read
        self._left_to_right, self._short_share = config.model.left_to_right, config.data.short_share

        kept, held_out = self._split(len(train), config.data.valid_share if valid is None else 0)
        self._train = Passages(train, kept, self._starts_word)
        self._valid = (
            Passages(train, held_out, self._starts_word)
            if valid is None
            else Passages(valid, np.array([[0, len(valid)]]), self._starts_word)
        )
        self.examples = -(-self._train.size // config.data.length)
        steps = config.train.steps or self.steps_for(config.train.epochs)
        self._first_long_step = steps - round(config.data.final_share * steps)

    def _split(self, tokens: int, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The stretches to train on, and those that are held out."""
        blocks = min(max(tokens // (4 * self.config.data.length), 1), _MAX_BLOCKS)
        edges = np.arange(blocks + 1) * tokens // blocks
        count = min(int(np.ceil(share * blocks)), blocks - 1)
        rng = np.random.default_rng([self.config.seed, _SPLIT])
        chosen = np.sort(rng.choice(blocks, count, replace=False))
        held_out = np.stack([edges[chosen], edges[chosen + 1]], axis=1)
        return np.r_[0, held_out.ravel(), tokens].reshape(-1, 2), held_out

    def batch(self, step: int, rows: range) -> Batch:
        data, seed, size = self.config.data, self.config.seed, self._train.size
        length = data.length if step < self._first_long_step else data.final_length
        # An epoch visits each window of the text once, at a random place within it.
        positions = step * self.batch_size(step) + np.asarray(rows)
        starts = shuffled_examples(positions, -(-size // length), seed) * length
        rngs = [np.random.default_rng([seed, _TRAINING, step, row]) for row in rows]
        places = [r.integers(s, min(s + length, size)) for s, r in zip(starts, rngs, strict=True)]
        return self._examples(self._train, places, rngs, (len(rows), length))

    def tokens(self, batch: Batch) -> int:
        return int(batch["length"].sum())

    def validation(self) -> Iterator[Batch]:
        """Evenly spread examples, at the first phase's length, with masks that never change."""
        data, rows, size = self.config.data, self.config.train.batch_size, self._valid.size
        count = min(-(-size // data.length), data.valid_limit)
        for start in range(0, count, rows):
            numbers = range(start, min(start + rows, count))
            rngs = [np.random.default_rng([0, _VALIDATION, number]) for number in numbers]
            places = [number * size // count for number in numbers]
            yield self._examples(self._valid, places, rngs, (rows, data.length))

    def _examples(
        self,
        passages: Passages,
        places: Sequence[int],
        rngs: Sequence[np.random.Generator],
        shape: tuple[int, int],
    ) -> Batch:
        """Rows past the last place are empty, and count for nothing."""
        rows, length = shape
        slots = length - 1 if self._left_to_right else self._mask_count(length)
        ids, segments = np.zeros((2, rows, length), np.int32)
        positions, targets = np.zeros((2, rows, slots), np.int32)
        lengths, counts = np.zeros((2, rows), np.int32)
        follows = np.zeros(rows, bool)
        start, separator = [self._tokenizer.start], [self._tokenizer.separator]
        for row, (place, rng) in enumerate(zip(places, rngs, strict=True)):
            size = length - _MARKERS
            if rng.random() < self._short_share:
                size = int(rng.integers(2, size + 1))
            is_true = rng.random() < 0.5 or not self._objective["next_sentence"]
            first, second, follows[row] = passages.pair(place, size, is_true, rng)
            text = np.concatenate([start, first, separator, second, separator])
            if self._left_to_right:
                chosen, wanted = np.arange(len(text) - 1), text[1:]
            else:
                chosen = self._choose(text, rng)
                wanted = text[chosen]
                text[chosen] = self._disguise(wanted, rng)
            lengths[row], counts[row] = len(text), len(chosen)
            ids[row, : len(text)], segments[row, len(first) + 2 : len(text)] = text, 1
            positions[row, : len(chosen)], targets[row, : len(chosen)] = chosen, wanted
        return {
            "ids": ids,
            "segments": segments,
            "length": lengths,
            "follows": follows,
            "positions": positions,
            "targets": targets,
            "scored": np.arange(slots) < counts[:, None],
        }

    def _mask_count(self, length: int) -> int:
        return max(round(self._objective["mask_rate"] * length), 1)

    def _choose(self, text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The positions to predict. A word too long for the count that is left is passed over."""
        count = self._mask_count(len(text))
        is_marker = (text == self._tokenizer.start) | (text == self._tokenizer.separator)
        if not self._objective["whole_words"]:
            return rng.permutation(np.flatnonzero(~is_marker))[:count]
        bounds = np.flatnonzero(self._starts_word[text] | np.roll(is_marker, 1)).tolist()
        chosen: list[int] = []
        for word in rng.permutation(np.flatnonzero(~is_marker[bounds])).tolist():
            if len(chosen) + bounds[word + 1] - bounds[word] <= count:
                chosen += range(bounds[word], bounds[word + 1])
        return np.array(chosen, int)

    def _disguise(self, tokens: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        masked, random = self._objective["mask_share"], self._objective["random_share"]
        draws = rng.random(len(tokens))
        others = self._ordinary[rng.integers(len(self._ordinary), size=len(tokens))]
        unmasked = np.where(draws < masked + random, others, tokens)
        return np.where(draws < masked, self._tokenizer.mask, unmasked)


_CANDIDATES = 5
_LINES_PER_GROUP = 512
_TOKENS_PER_CALL = 2048


@functools.partial(jax.jit, static_argnames="markers")
@jax.default_matmul_precision("highest")
def _likeliest(
    network: BertNetwork,
    ids: jax.Array,
    lengths: jax.Array,
    positions: jax.Array,
    markers: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    top = network.encoder(ids, 0 * ids, lengths).top
    probabilities = jax.nn.softmax(network.word_logits(top, positions[:, None])[:, 0])
    chances, pieces = jax.lax.top_k(probabilities.at[:, markers].set(-1), _CANDIDATES)
    return constrain(chances), constrain(pieces)


@jax.jit
@jax.default_matmul_precision("highest")
def _attention(encoder: BertEncoder, ids: jax.Array) -> jax.Array:
    return constrain(encoder.transformer.attention_maps(encoder.embed(ids, 0 * ids))["self"][:, 0])


class BertModel(Encoder, Predictor, Attending):
    description = "a BERT model"

    def __init__(
        self, network: BertNetwork, tokenizer: WordPiece, head: LinearHead | None = None
    ) -> None:
        super().__init__(network)
        self.tokenizer = tokenizer
        self._head = head

    def featurizer(self) -> BertFeaturizer:
        return BertFeaturizer(self.module.encoder.spec, self.tokenizer)

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.module.encoder)

    def linear_head(self) -> LinearHead | None:
        return self._head

    def attention(self, text: str) -> dict[str, AttentionMap]:
        """Over `[CLS] text [SEP]`. A `[MASK]` in the text is the marker."""
        tokenizer, encoder = self.tokenizer, self.module.encoder
        ids = [tokenizer.start, *self._with_masks(text)[0], tokenizer.separator]
        if len(ids) > encoder.spec.context:
            raise UserError(
                f"The text has {len(ids):,} tokens, and the model sees {encoder.spec.context:,}. "
                "Give a shorter one."
            )
        pieces = [tokenizer.pieces[piece] for piece in ids]
        weights = np.asarray(_attention(encoder, np.array([ids], np.int32)))
        return {"self": AttentionMap(weights, pieces, pieces)}

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Fills in each line of a text file. A line without `[MASK]` comes back as it is."""
        if not any(MASK in line for line in read_lines(path)):
            raise UserError(
                f"{path} has no {MASK} for a pre-trained BERT to fill in. Put one in each line, "
                "or fine-tune the model to predict labels: jaxpt train classify init=MODEL ..."
            )
        lines = read_lines(path)
        while group := list(itertools.islice(lines, _LINES_PER_GROUP)):
            for text, masks in zip(group, self.fill_masks(group), strict=True):
                yield {
                    "text": text,
                    "prediction": _filled(text, [candidates[0][0] for candidates in masks]),
                    "candidates": [dict(candidates) for candidates in masks],
                }

    def fill_masks(self, texts: Sequence[str]) -> list[list[list[tuple[str, float]]]]:
        """Per text and `[MASK]` in it, the five likeliest pieces with their probabilities.

        In a text that is too long for the model, each mask sees a window around itself.
        """
        spec, tokenizer = self.module.encoder.spec, self.tokenizer
        if self.module.word_head is None:
            raise UserError(
                f"This BERT was saved without the head that fills in {MASK}. Use a pre-trained "
                "one, such as google-bert/bert-base-uncased."
            )
        rows, places = [], []
        per_text = [self._windows(text, spec.context - 2) for text in texts]
        for window, place in itertools.chain.from_iterable(per_text):
            rows.append([tokenizer.start, *window, tokenizer.separator])
            places.append(place if spec.left_to_right else place + 1)  # which predicts the next

        found: dict[int, list[tuple[str, float]]] = {}
        for group, shape in by_length(list(map(len, rows)), spec.context, _TOKENS_PER_CALL):
            lengths, positions = padded(
                [[len(rows[i]) for i in group], [places[i] for i in group]], (2, shape[0])
            )
            ids = padded([rows[i] for i in group], shape)
            best = _likeliest(self.module, ids, lengths, positions, tuple(tokenizer.special_ids))
            for index, chances, pieces in zip(group, *map(np.asarray, best), strict=False):
                names = (tokenizer.pieces[piece] for piece in pieces[chances >= 0])
                found[index] = list(zip(names, chances.tolist(), strict=False))
        in_order = (found[index] for index in range(len(rows)))
        return [list(itertools.islice(in_order, len(windows))) for windows in per_text]

    def _with_masks(self, text: str) -> tuple[list[int], list[int]]:
        """A text's ids, and the places of its masks among them."""
        ids, *rest = self.tokenizer.encode_batch(text.split(MASK))
        places = []
        for part in rest:
            places.append(len(ids))
            ids += [self.tokenizer.mask, *part]
        return ids, places

    def _windows(self, text: str, size: int) -> list[tuple[list[int], int]]:
        """Per mask, the ids around it and its place among them."""
        ids, places = self._with_masks(text)
        starts = [max(min(place - size // 2, len(ids) - size), 0) for place in places]
        return [(ids[s : s + size], place - s) for s, place in zip(starts, places, strict=True)]


def _filled(text: str, pieces: Sequence[str]) -> str:
    filled, *rest = text.split(MASK)
    for piece, following in zip(pieces, rest, strict=True):
        if piece.startswith(CONTINUATION):
            filled, piece = filled.rstrip(), piece.removeprefix(CONTINUATION)
        filled += piece + following
    return filled


_SHORTEST = 5  # three markers, and a token of each passage
_SIZES = ("layers", "dim", "heads", "mlp_dim", "context", "segments")


class Bert(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.tokenizer = WordPiece.from_bytes(assets[TOKENIZER_FILE])

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = training_corpus(config.data)
        learn = functools.partial(trained_wordpiece, corpus, lowercase=config.tokenizer.lowercase)
        return _settle(config, pretrained, learn)

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        return _settle(config, pretrained, dummy_wordpiece)

    def stand_in_batch(self) -> Batch:
        config = changed(self.config, {"data.train": dummy_text(), "data.valid": None})
        return Method.stand_in_batch(type(self)(config, self.assets))

    def dataset(self) -> Dataset:
        data = self.config.data

        def store(source: Any) -> TokenStore:
            return wordpiece_store(Corpus(source, data.text_field), self.tokenizer)

        valid = store(data.valid) if data.valid else None
        return MaskedPairs(self.config, self.tokenizer, store(data.train), valid)

    def build(self, rngs: nnx.Rngs) -> BertNetwork:
        config = self.config
        spec = BertSpec(**config.model)
        encoder = BertEncoder(spec, self.tokenizer.vocab_size, config.precision, rngs)
        return BertNetwork(encoder, rngs, words=True, next_sentence=config.objective.next_sentence)

    def warm_start(self, init: Model) -> Mapping[str, Any]:
        """The encoder, and the pre-training heads that `init` still has."""
        assert isinstance(init, Encoder)
        weights = init.weights() if isinstance(init, BertModel) else {}
        weights |= {f"encoder.{name}": value for name, value in init.encoder_weights().items()}
        return {
            name: weights[name] for name in AbstractModel(self.build).names() if name in weights
        }

    def loss(self, model: BertNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        encoder = model.encoder
        states = encoder(batch["ids"], batch["segments"], batch["length"], context.keys)
        logits = model.word_logits(states.top, batch["positions"])
        name = "next_token" if encoder.spec.left_to_right else "masked_token"
        terms = _loss_and_accuracy(name, logits, batch["targets"], batch["scored"])
        if model.sentence_head is not None:
            logits = model.sentence_head(encoder.pool(states.top, batch["length"]))
            labels = 1 - batch["follows"]  # in the published models, 0 means that it follows
            terms |= _loss_and_accuracy("next_sentence", logits, labels, batch["length"] > 0)
        return terms

    def publish(self, model: BertNetwork) -> Model:
        return BertModel(model, self.tokenizer)


def _settle(
    config: ConfigDict, pretrained: Pretrained, learn: Callable[[int], WordPiece]
) -> Assets:
    """Chooses the tokenizer, which `learn` makes if none is given, and fills in the sizes."""
    data, model, settings = config.data, config.model, config.tokenizer
    context = model.context
    if pretrained.init is not None:
        featurizer = _featurizer_of(pretrained.init)
        tokenizer = featurizer.tokenizer
        for key in (*_SIZES, "activation", "norm_eps"):
            model[key] = getattr(featurizer.spec, key)
    elif pretrained.tokenizer is not None:
        tokenizer = WordPiece.from_folder(pretrained.tokenizer)
    else:
        tokenizer = learn(settings.vocab_size)
    settings.vocab_size, settings.lowercase = tokenizer.vocab_size, tokenizer.lowercase
    model.mlp_dim = model.mlp_dim or 4 * model.dim
    data.length = min(data.length, model.context)
    data.final_length = min(data.final_length or max(context, data.length), model.context)
    return {TOKENIZER_FILE: tokenizer.to_bytes()}


def _featurizer_of(init: Model) -> BertFeaturizer:
    featurizer = init.featurizer() if isinstance(init, Encoder) else None
    if not isinstance(featurizer, BertFeaturizer):
        raise UserError(f"init needs a BERT model, not {init.description}.")
    return featurizer


def _loss_and_accuracy(
    name: str, logits: jax.Array, targets: jax.Array, scored: jax.Array
) -> dict[str, Term]:
    losses, right = -log_probabilities(logits, targets), argmax(logits) == targets
    return {
        name: Term(losses.sum(where=scored), scored.sum()),
        f"{name}_accuracy": Term(right.sum(where=scored), scored.sum(), weight=0.0),
    }
