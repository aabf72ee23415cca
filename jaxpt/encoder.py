"""The `Encoder` interface, which downstream tasks are written against."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.method import Assets, Batch, Term
from jaxpt.models import Model
from jaxpt.sharding import AbstractModel, to_host, weights_of
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.padding import by_length

# How an encoder turns text into states, apart from its weights.
#
# On the host, a text becomes units (subwords or words), and one text or a pair is packed into
# arrays. Then a pure function gives the states. Truncation and sliding windows work on units,
# between the two host steps, so they are the same for every encoder.


Text = str | Sequence[str]  # running text, or words that are already split


def joined_spans(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where each word starts and stops, once spaces join them."""
    stops = itertools.accumulate(len(word) + 1 for word in words)
    return [(stop - 1 - len(word), stop - 1) for word, stop in zip(words, stops, strict=True)]


@dataclasses.dataclass(frozen=True)
class Tokens:
    """One text, tokenised. Given words, each has at least one unit, and spaces join them."""

    values: np.ndarray  # (units, ...): the featurizer's own business, such as ids
    spans: np.ndarray  # (units, 2): character offsets into the text
    words: np.ndarray  # (units,): the index of the word that each unit is part of

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.values[part], self.spans[part], self.words[part])


@dataclasses.dataclass(frozen=True)
class Packed:
    """One example. Its states will have one position per unit, and one per marker like `[SEP]`."""

    arrays: Mapping[str, np.ndarray]  # a batch pads the first axis of each with zeros
    length: int  # positions
    starts: tuple[int, ...]  # per text, the position of its first unit; the others follow it


class States(NamedTuple):
    """The compiler drops the fields that a caller does not use."""

    top: jax.Array  # (batch, positions, dim)
    layers: jax.Array  # (layers, batch, positions, dim): the embeddings first, the top layer last
    pooled: jax.Array  # (batch, any size): the whole text or pair
    auxiliary: Mapping[str, Term] = {}  # losses that are trained along with a task's


class Featurizer(abc.ABC):
    """An encoder without its weights. A task's run stores it as assets."""

    name: ClassVar[str]  # its key in `jaxpt.methods.FEATURIZERS`

    contextual: bool = True  # false for a look-up, whose states are not worth storing

    dim: int
    layer_count: int  # of `States.layers`
    max_positions: int | None

    def recipe(self, task: str) -> Mapping[str, Any]:
        """Values for the config keys that a task's user left unset, such as `encoder.frozen`."""
        return {"encoder.frozen": True}

    @abc.abstractmethod
    def tokenize(self, texts: Sequence[Text]) -> list[Tokens]: ...

    def word_units(self, text: Tokens) -> np.ndarray:
        """Per word, the index of the unit whose state stands for it: the first, as in BERT."""
        return np.flatnonzero(np.diff(text.words, prepend=-1))

    @abc.abstractmethod
    def pack(self, first: Tokens, second: Tokens | None = None) -> Packed:
        """Adds the same number of markers whatever the units, even none, and truncates nothing."""

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs, precision: str) -> nnx.Module:
        """The network, with random weights."""

    @abc.abstractmethod
    def apply(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        """The states of padded `Packed.arrays`, with each example's positions under `length`.

        Padding changes no real position's state, and a row of zeros gives finite states. Without
        keys there is no dropout.
        """

    def fixed_states(self, network: Any, batch: Batch, depth: int) -> dict[str, jax.Array]:
        """What a task stores of the top `depth` layers when frozen, as (batch, positions, ...).

        A network with weights that are `always_trained` stops short of them here, and applies
        them in `layers_from`.
        """
        return {"layers": jnp.moveaxis(self.apply(network, batch, None).layers[-depth:], 0, 2)}

    def layers_from(self, network: Any, fixed: Batch) -> jax.Array:
        """Those layers of `States.layers`. Each position is computed from its own arrays alone."""
        return jnp.moveaxis(fixed["layers"], 2, 0)

    @abc.abstractmethod
    def to_assets(self) -> Assets: ...

    @classmethod
    @abc.abstractmethod
    def from_assets(cls, assets: Assets) -> Self: ...


Item = TypeVar("Item")

_TEXTS_AT_ONCE = 4096
_INPUTS_PER_ADVANCE = 256


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group


def tokenised(featurizer: Featurizer, texts: Iterable[Text]) -> Iterator[Tokens]:
    """A group at a time, as they are asked for: a tokenizer takes far more room than its result."""
    for group in in_groups(texts, _TEXTS_AT_ONCE):
        yield from featurizer.tokenize(group)


def gathered(inputs: Iterable[Item], count: int) -> list[Item]:
    """All of `count` inputs that are tokenised as they are asked for. It shows the progress."""
    found: list[Item] = []
    with progress("Tokenising", count) as bar:
        for group in in_groups(inputs, _INPUTS_PER_ADVANCE):
            found += group
            bar.advance(len(group))
    return found


def room(featurizer: Featurizer, texts: Sequence[Tokens], max_length: int) -> int:
    """How many units of a text or pair fit in `max_length` positions, beside the markers."""
    markers = featurizer.pack(*(units[:0] for units in texts)).length
    if max_length < markers + len(texts):
        raise UserError(
            f"encoder.max_length={max_length} leaves no room for text. "
            f"Use at least {markers + len(texts)}."
        )
    return max_length - markers


def pack_truncated(
    featurizer: Featurizer, examples: Sequence[Sequence[Text]], max_length: int
) -> Iterator[tuple[Packed, bool]]:
    """Packs examples of one text or two, and tells of each whether it was cut.

    A pair loses units from the end of whichever text is longer, and of the second on a tie.
    """
    every = tokenised(featurizer, itertools.chain.from_iterable(examples))
    for example in examples:
        texts = [next(every) for _ in example]
        packed = featurizer.pack(*texts)
        if is_cut := packed.length > max_length:
            sizes = _shares([len(units) for units in texts], room(featurizer, texts, max_length))
            packed = featurizer.pack(*(u[:size] for u, size in zip(texts, sizes, strict=True)))
        yield packed, is_cut


def _shares(sizes: Sequence[int], total: int) -> tuple[int, ...]:
    if len(sizes) == 1:
        return (total,)
    second = min(sizes[1], max(total // 2, total - sizes[0]))
    return total - second, second


@dataclasses.dataclass(frozen=True)
class Window:
    """A stretch of a text. Both ranges count units from the start of the whole text."""

    packed: Packed
    seen: range
    owned: range  # the units that have more context here than in any other window
    before: int  # how many units of another text come first

    @property
    def offset(self) -> int:
        """What to add to a unit's index in the text, for its position in this window."""
        return self.packed.starts[-1] - self.seen.start


def windows(
    featurizer: Featurizer,
    text: Tokens,
    max_length: int,
    *,
    stride: int | None = None,
    after: Tokens | None = None,
) -> list[Window]:
    """Windows `stride` units apart, by default half a window. Exactly one owns each unit.

    Each is packed as a pair with `after`, such as a question, if that is given. It keeps at most
    half of the room when the two do not fit together.
    """
    before = [] if after is None else [after]
    size = room(featurizer, [*before, text], max_length)
    if after is not None:
        before = [after[: max(size // 2, size - len(text))]]
        size -= len(before[0])
    step = max(min(stride or size // 2, size), 1)
    starts = range(0, max(len(text) - size, 0) + step, step)
    seen = [range(start, min(start + size, len(text))) for start in starts]
    # Two windows share their overlap equally, so a unit goes where its nearer edge is furthest.
    borders = [0, *(start + (size - step) // 2 for start in starts[1:]), len(text)]
    packed = [featurizer.pack(*[*before, text[part.start : part.stop]]) for part in seen]
    owned = itertools.starmap(range, itertools.pairwise(borders))
    return [Window(*each, sum(map(len, before))) for each in zip(packed, seen, owned, strict=True)]


class WordWindow(NamedTuple):
    packed: Packed
    seen: slice  # of the text's words
    positions: np.ndarray  # of the state of each word seen
    owned: slice  # of the words seen


def word_windows(featurizer: Featurizer, text: Tokens, max_length: int) -> list[WordWindow]:
    """Windows in terms of words. Together they own every word once, in order."""
    units, found = featurizer.word_units(text), []
    for window in windows(featurizer, text, max_length):
        edges = window.seen.start, window.seen.stop, window.owned.start, window.owned.stop
        start, stop, first, last = np.searchsorted(units, edges).tolist()
        positions, owned = units[start:stop] + window.offset, slice(first - start, last - start)
        found.append(WordWindow(window.packed, slice(start, stop), positions, owned))
    return found


def pad(examples: Sequence[Packed], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """A batch of (rows, positions), with `length`. Spare rows are zeros, of length 0.

    An array may have more entries than there are positions, as n-grams do. Its axis then grows
    fourfold until they fit, so hosts agree on shapes only if each pads the whole global batch.
    """
    rows, positions = shape
    batch = {"length": np.zeros(rows, np.int32)}
    batch["length"][: len(examples)] = [example.length for example in examples]
    for name, first in examples[0].arrays.items():
        arrays = [example.arrays[name] for example in examples]
        size, longest = positions, max(map(len, arrays))
        while size < longest:
            size *= 4
        batch[name] = np.zeros((rows, size, *first.shape[1:]), first.dtype)
        for row, array in enumerate(arrays):
            batch[name][row, : len(array)] = array
    return batch


def batches(
    examples: Sequence[Packed], max_length: int, positions: int = 4096
) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
    """Examples of like length, in batches of about `positions`: their indices, and the batch."""
    for group, shape in by_length([example.length for example in examples], max_length, positions):
        yield group, pad([examples[index] for index in group], shape)


_POSITIONS_PER_CALL = 2048  # also the window of an encoder that has no limit of its own


@dataclasses.dataclass(frozen=True)
class LinearHead:
    """A task's output layer, in the form that other tools share: one matrix on the top layer."""

    task: str  # classify and multiple_choice read the pooled vector; tag and span, each position
    labels: tuple[str, ...]  # one per output; empty for regression, choices and spans
    kernel: np.ndarray  # (dim, outputs)
    bias: np.ndarray
    max_length: int | None = None  # the positions that it was trained with, if that is known


class Encoder(Model, abc.ABC):
    """A model that gives each word of a text a vector."""

    description = "an encoder"

    @abc.abstractmethod
    def featurizer(self) -> Featurizer: ...

    @abc.abstractmethod
    def encoder_weights(self) -> Mapping[str, Any]:
        """The weights of the featurizer's network, by name."""

    def linear_head(self) -> LinearHead | None:
        """The output layer of a fine-tuned model, if it has that form."""
        return None

    def embed(self, sentences: Sequence[Text]) -> list[np.ndarray]:
        """Per sentence, an array (layers, words, dim), with the top layer last.

        A sentence is a list of words, or a string that is split at white space. One that is too
        long for the model is read in overlapping windows.
        """
        run = self._forward
        split = split_words(sentences)
        packed, places = [], []
        for sentence, units in enumerate(run.featurizer.tokenize(split)):
            for window in word_windows(run.featurizer, units, run.max_length):
                packed.append(window.packed)
                places.append((sentence, window))
        layers, dim = run.featurizer.layer_count, run.featurizer.dim
        embedded = [np.empty((layers, len(words), dim), np.float32) for words in split]
        for index, states in run.layers(packed):
            sentence, (_, seen, positions, owned) = places[index]
            embedded[sentence][:, seen][:, owned] = states[:, positions[owned]]
        return embedded

    def pool(self, texts: Sequence[Text]) -> np.ndarray:
        """One vector per text, as an array (texts, size).

        A text that is too long for the model gets the mean of its parts, weighted by length.
        """
        run = self._forward
        parts = [
            (text, window.packed, len(window.seen) / len(units) if len(units) else 1)
            for text, units in enumerate(run.featurizer.tokenize(_checked(texts)))
            for window in windows(run.featurizer, units, run.max_length, stride=run.max_length)
        ]
        pooled = np.zeros((len(texts), run.pooled_size), np.float32)
        for index, vector in run.pooled([packed for _, packed, _ in parts]):
            text, _, share = parts[index]
            pooled[text] += share * vector
        return pooled

    @functools.cached_property
    def _forward(self) -> "_Forward":
        return _Forward(self.featurizer(), self.encoder_weights())


def split_words(sentences: Sequence[Text]) -> list[Sequence[str]]:
    """A caller's sentences as lists of words."""
    return [text.split() if isinstance(text, str) else text for text in _checked(sentences)]


def _checked(texts: Sequence[Text]) -> Sequence[Text]:
    if isinstance(texts, str):
        raise UserError("Give a list of texts, not one string.")
    for number, text in enumerate(texts):
        if not isinstance(text, Iterable) or not all(isinstance(word, str) for word in text):
            raise UserError(f"Text {number} is neither a string nor a list of strings.")
    return texts


class _Forward:
    """An encoder's network, compiled for full float32 and without dropout."""

    def __init__(self, featurizer: Featurizer, given: Mapping[str, Any]) -> None:
        self.featurizer = featurizer
        self.max_length = featurizer.max_positions or _POSITIONS_PER_CALL
        build = functools.partial(featurizer.build, precision="float32")
        abstract_model = AbstractModel(build)
        # Unlike `device_put`, this leaves alone an array that spans several hosts.
        self._weights = {n: jnp.asarray(given[n]) for n in abstract_model.names() if n in given}

        @functools.partial(jax.jit, static_argnames="field")
        @jax.default_matmul_precision("highest")
        def states(weights: Mapping[str, jax.Array], batch: Batch, field: str) -> jax.Array:
            # Weights that the encoder lacks start as in training; the compiler drops the others.
            lacking = len(weights) < len(abstract_model.names())
            first = weights_of(build(nnx.Rngs(0))) if lacking else {}
            network = abstract_model.merge({**first, **weights})
            return getattr(featurizer.apply(network, batch, None), field)

        self._states = states

    @functools.cached_property
    def pooled_size(self) -> int:
        empty = self.featurizer.pack(*self.featurizer.tokenize([""]))
        _, batch = next(batches([empty], self.max_length))
        return self._states.eval_shape(self._weights, batch, "pooled").shape[-1]

    def layers(self, examples: Sequence[Packed]) -> Iterator[tuple[int, np.ndarray]]:
        """Each example's index, and its (layers, positions, dim)."""
        for group, batch in batches(examples, self.max_length, _POSITIONS_PER_CALL):
            layers = to_host(self._states(self._weights, batch, "layers"))
            yield from zip(group, layers.swapaxes(0, 1), strict=False)

    def pooled(self, examples: Sequence[Packed]) -> Iterator[tuple[int, np.ndarray]]:
        for group, batch in batches(examples, self.max_length, _POSITIONS_PER_CALL):
            pooled = to_host(self._states(self._weights, batch, "pooled"))
            yield from zip(group, pooled, strict=False)
