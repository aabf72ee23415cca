"""Encoders: how a method's network turns text into hidden states, for tasks and for `embed`.

On the host, a text becomes tokens, and one text or a pair is packed into arrays. A pure function of
the network then gives the states. Truncation and sliding windows work on tokens, between the two
host steps, so they are the same for every encoder.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt import registry
from jaxpt.config import plain
from jaxpt.layers.mix import mean_pooled
from jaxpt.layers.packing import Packing
from jaxpt.layers.pooling import SentencePooling
from jaxpt.method import Assets, BaseMethod, Batch, Method, Term, offers
from jaxpt.models import Model
from jaxpt.sharding import platform, to_host, weights_of
from jaxpt.text.batches import by_bytes
from jaxpt.text.words import WordSplitter
from jaxpt.utils.bin_packing import Packer, occupied, spread
from jaxpt.utils.console import notice
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.padding import by_length

Text = str | Sequence[str]  # running text, or words that are already split

DESCRIPTION_FILE, CODE_FILE = "encoder.json", "encoder.py"  # among the assets of a task's run
_FORMAT = 1
_POSITIONS_PER_CALL = 2048  # also the window of an encoder that has no limit of its own
_POSITIONS_PER_ACCELERATOR = 8192
_CASED = WordSplitter("split", lowercase=False)


@dataclasses.dataclass(frozen=True)
class Tokens:
    """One text, tokenised. Given words, each has at least one token, and spaces join them."""

    values: np.ndarray  # (tokens, ...): ids, or whatever `pack_tokens` reads
    spans: np.ndarray  # (tokens, 2): character offsets into the text
    words: np.ndarray  # (tokens,): the index of the word that each token is part of

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.values[part], self.spans[part], self.words[part])


@dataclasses.dataclass(frozen=True)
class Packed:
    """One example. Its states have a position for each token, special ones like `[SEP]` too."""

    arrays: Mapping[str, np.ndarray]  # a batch pads the first axis of each with zeros
    length: int  # positions
    starts: tuple[int, ...]  # per text, the position of its first token; the others follow it


class States(NamedTuple):
    """A batch's hidden states. The compiler drops the fields that a caller does not use."""

    top: jax.Array  # (batch, positions, dim)
    layers: jax.Array  # (layers, batch, positions, dim): the embeddings first, the top layer last
    pooled: jax.Array  # (batch, any size): the whole text or pair
    auxiliary: Mapping[str, Term] = {}  # losses that are trained along with a task's


class BaseEncoderMethod(BaseMethod):
    """A method whose network is an encoder. A task stores its config and assets, and builds it."""

    max_positions: int | None = None
    """The most tokens in a row. Longer texts are cut, or read in windows."""
    truncates_left: bool = False  # a text that is too long loses its start, and not its end
    contextual: bool = True  # false for a look-up, whose states are not worth caching
    fine_tuning_keys: ClassVar[Mapping[str, Any]] = {}  # config keys that differ under a task
    has_pooled_bias: bool = True  # false keeps the bias of a linear head on the pooled vector at 0

    @classmethod
    def keys_under_task(cls, assets: Assets) -> Mapping[str, Any]:
        """`fine_tuning_keys`, for a method in which they depend on the model."""
        return cls.fine_tuning_keys

    @abc.abstractmethod
    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        """Each text's tokens, with their character offsets and the words that they belong to."""

    @abc.abstractmethod
    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        """One text or a pair as arrays. It adds a fixed number of special tokens, and cuts none."""

    @abc.abstractmethod
    def encoder_states(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        """The states of padded `Packed.arrays`, with each example's positions under `length`.

        Padding changes no real position's state, and a row of zeros gives finite states. Without
        keys there is no dropout.
        """

    def can_pack(self, network: Any) -> bool:
        """Whether examples may share rows: `packed_states` gives this network's usual states.

        BERT and the GPTs say so only of their own networks, unchanged: any other may mix positions
        outside attention.
        """
        return False

    def packed_states(
        self, network: Any, batch: Batch, packing: Packing, keys: jax.Array | None
    ) -> States:
        """The states of rows that hold several examples. `pooled` is (rows, slots, any size).

        The batch is (rows, slots, ...), and `packing.pack` lays an array's examples end to end.
        Attention must keep to `packing.segments`, and count `packing.positions`.
        """
        raise UserError(f"{type(self).__name__} says that it can pack, and lacks packed_states.")

    def encoder_network(self, model: Any) -> nnx.Module:
        """The part of the built network that tasks keep, and that `encoder_states` is given."""
        return model

    def word_tokens(self, text: Tokens) -> np.ndarray:
        """Per word, the index of the token whose state stands for it: the first, as in BERT."""
        return np.flatnonzero(np.diff(text.words, prepend=-1))

    def known_words(self, texts: Sequence[Text]) -> np.ndarray | None:
        """Whether each word of the texts has a vector, if the encoder looks words up."""
        return None

    def task_recipe(self, task: str) -> Mapping[str, Any]:
        """Values for the config keys that a task's user left unset, such as `encoder.frozen`."""
        return {"encoder.frozen": True}

    def fixed_states(self, network: Any, batch: Batch, depth: int) -> dict[str, jax.Array]:
        """What a task caches of the top `depth` layers when frozen, as (batch, positions, ...).

        A network with weights that are `always_trained` stops short of them here, and applies
        them in `layers_from`.
        """
        layers = self.encoder_states(network, batch, None).layers
        return {"layers": jnp.moveaxis(layers[-depth:], 0, 2)}

    def layers_from(self, network: Any, fixed: Batch) -> jax.Array:
        """Those layers of `States.layers`. Each position is computed from its own arrays alone."""
        return jnp.moveaxis(fixed["layers"], 2, 0)

    def publish(self, model: Any) -> Model:
        return Encoder(model, self)

    def build_encoder(self, rngs: nnx.Rngs) -> nnx.Module:
        return self.encoder_network(self.build(rngs))

    @property
    def state_dim(self) -> int:
        return self._layers_shape()[-1]

    @property
    def layer_count(self) -> int:
        return self._layers_shape()[0]

    def pooled_dim(self, texts: int = 1) -> int:
        return self.state_shapes(texts).pooled.shape[-1]

    def _layers_shape(self) -> tuple[int, ...]:
        return self.state_shapes(min(self._state_shapes, default=1)).layers.shape

    @functools.cached_property
    def _state_shapes(self) -> dict[int, States]:
        return {}

    def share_shapes(self, other: Self) -> None:
        """Spares a second trace of a method that differs from `other` only in its precision."""
        self._state_shapes = other._state_shapes

    def state_shapes(self, texts: int = 1) -> States:
        """The shapes of the states of one text or a pair. The network is traced once for each."""
        known = self._state_shapes
        if texts not in known:
            packed = self.pack_tokens(*self.tokenize_texts([""] * texts))
            known[texts] = jax.eval_shape(
                lambda batch: self.encoder_states(self.build_encoder(nnx.Rngs(0)), batch, None),
                pad([packed], (1, min(packed.length + 2, self.max_positions or 2**31))),
            )
        return known[texts]

    def to_assets(self) -> Assets:
        """The method as files: its assets, its config, and a custom one's code."""
        kind = type(self)
        config = self.config_class.of(self.config).replace({"method": registry.method_name(kind)})
        code = {CODE_FILE: source} if (source := registry.source_of(kind)) else {}
        return {**self.assets, DESCRIPTION_FILE: store_fields(_FORMAT, **plain(config)), **code}


def stored_encoder(assets: Assets, precision: str) -> BaseEncoderMethod:
    """The method that `to_assets` stored, as a task uses it. It runs any code among the assets."""
    with stored_fields(assets.get(DESCRIPTION_FILE, b""), "encoder", _FORMAT) as fields:
        name = fields["method"]
    kind = registry.method_class(
        name, (assets[CODE_FILE], CODE_FILE) if CODE_FILE in assets else None
    )
    keys = {"precision": precision, **kind.keys_under_task(assets)}
    config = kind.config_class.of(fields).replace(keys)
    return kind(config, {n: a for n, a in assets.items() if n not in (DESCRIPTION_FILE, CODE_FILE)})


class EncoderMethod(BaseEncoderMethod, Method):
    """A `Method` whose runs can be any task's `init`. Define `word_ids` and `states`.

    A pair is then one row, with no special token between its texts, and the pooled vector is the
    top layer's mean. For anything else, override the hooks that are written in terms of those two.
    """

    def word_ids(self, word: str) -> Sequence[int]:
        """One id or more. The state at the last of them stands for the word."""
        raise UserError(f"To be an encoder, {type(self).__name__} must define word_ids.")

    def states(
        self, model: Any, ids: jax.Array, lengths: jax.Array, keys: jax.Array | None
    ) -> Sequence[jax.Array]:
        """Each layer's (batch, positions, dim), the top one last, for ids padded on the right.

        Padding must not change a real position's state. Without keys there is no dropout.
        """
        raise UserError(f"To be an encoder, {type(self).__name__} must define states.")

    def check_network(self, model: Any) -> None:
        if registry.is_custom(registry.method_name(type(self))):
            self.tokenize_texts(["a"])
            self.state_shapes()

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        ids_of, tokenized = functools.cache(self._checked_ids), []
        for words, spans in map(words_and_spans, texts):
            ids = [ids_of(word) for word in words]
            owners = np.repeat(np.arange(len(words), dtype=np.int32), [len(own) for own in ids])
            values = np.fromiter(itertools.chain.from_iterable(ids), np.int32)
            tokenized.append(Tokens(values, spans[owners], owners))
        return tokenized

    def _checked_ids(self, word: str) -> Sequence[int]:
        if len(ids := self.word_ids(word)) == 0:
            raise UserError(
                f"{type(self).__name__}.word_ids gave no id for {word!r}. Give every word one or "
                "more."
            )
        return ids

    def word_tokens(self, text: Tokens) -> np.ndarray:
        """Per word, the index of its last token, which has read all of it in a causal network."""
        return np.flatnonzero(np.diff(text.words, append=-1))

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        if second is None:
            return Packed({"ids": first.values}, len(first), (0,))
        ids = np.concatenate([first.values, second.values])
        return Packed({"ids": ids}, len(ids), (0, len(first)))

    def encoder_states(self, network: Any, batch: Batch, keys: jax.Array | None) -> States:
        ids, lengths = batch["ids"], jnp.maximum(batch["length"], 1)  # a spare row has none
        found = self.states(network, ids, lengths, keys)
        shapes = {x.shape for x in found} if isinstance(found, list | tuple) else set()
        if len(shapes) != 1 or shapes.pop()[:-1] != ids.shape:
            raise UserError(
                f"{type(self).__name__}.states must return a list of arrays, each of one shape "
                f"(batch, positions, dim). For ids of shape {ids.shape} it gave "
                f"{jax.tree.map(jnp.shape, found)}."
            )
        layers = jnp.stack(found)
        return States(layers[-1], layers, mean_pooled(layers[-1], batch["length"], None))


@dataclasses.dataclass(frozen=True)
class LinearHead:
    """A task's output layer, in the form that other tools share: one matrix on the top layer."""

    task: str  # classify and multiple_choice read the pooled vector; tag and span, each position
    labels: tuple[str, ...]  # one per output; empty for regression, choices and spans
    kernel: np.ndarray  # (dim, outputs)
    bias: np.ndarray
    max_length: int | None = None  # the positions that it was trained with, if that is known
    multi_label: bool = False  # a sigmoid on each output, and not a softmax over them
    no_answer_threshold: float | None = None  # of a span head that may give no answer
    document_context: bool = False  # of a tagger whose rows are filled from one document


class Encoder(Model):
    """A model that gives each word of a text a vector."""

    description = "an encoder"

    def as_encoder(self) -> tuple[BaseEncoderMethod, nnx.Module]:
        """The encoder's method, and the network that its `encoder_states` reads."""
        return self.method, self.method.encoder_network(self.module)

    def encoder_weights(self) -> Mapping[str, Any]:
        return weights_of(self.as_encoder()[1])

    def linear_head(self) -> LinearHead | None:
        """The output layer of a fine-tuned model, if it has that form."""
        return None

    def embed(self, sentences: Sequence[Text]) -> list[np.ndarray]:
        """Per sentence, the hidden states as an array (layers, words, dim), the top layer last.

        A sentence is a list of words, or a string that is split at white space. One that is too
        long for the model is read in overlapping windows.
        """
        (method, network), split = self.as_encoder(), split_words(sentences)
        packed, places = [], []
        for sentence, tokens in enumerate(tokenised(method, split)):
            for window in word_windows(method, tokens, method.max_positions or _POSITIONS_PER_CALL):
                packed.append(window.packed)
                places.append((sentence, window))
        layers, dim = method.layer_count, method.state_dim
        embedded = [np.empty((layers, len(words), dim), np.float32) for words in split]
        for index, states in self._run(method, network, packed, "layers"):
            sentence, (_, seen, positions, owned) = places[index]
            embedded[sentence][:, seen][:, owned] = states[:, positions[owned]]
        return embedded

    def pool(self, texts: Sequence[Text]) -> np.ndarray:
        """One vector per text, as an array (texts, size).

        A text that is too long for the model gets the mean of its parts, weighted by length. A
        sentence-transformers model gives the embedding that it declares, and truncates instead.
        """
        method, network = self.as_encoder()
        if (declared := SentencePooling.from_assets(method.assets)) is not None:
            return self._pool_as_declared(declared, _checked(texts))
        longest = method.max_positions or _POSITIONS_PER_CALL
        parts = [
            (text, window.packed, len(window.seen) / len(tokens) if len(tokens) else 1)
            for text, tokens in enumerate(tokenised(method, _checked(texts)))
            for window in windows(method, tokens, longest, stride=longest)
        ]
        pooled = np.zeros((len(texts), method.pooled_dim()), np.float32)
        for index, vector in self._run(method, network, [one for _, one, _ in parts], "pooled"):
            text, _, fraction = parts[index]
            pooled[text] += fraction * vector
        return pooled

    def _pool_as_declared(self, pooling: SentencePooling, texts: Sequence[Text]) -> np.ndarray:
        pooling.require_supported()
        (method, network), prompt_length = self.as_encoder(), 0
        if prompt := pooling.prompt:
            texts = [prompt + (text if isinstance(text, str) else " ".join(text)) for text in texts]
            prompt_length = method.pack_tokens(*method.tokenize_texts([prompt])).length - 1
        found = list(pack_truncated(method, [[text] for text in texts], pooling.max_length))
        if cut := sum(is_cut for _, is_cut in found):
            notice(
                f"Truncated {cut:,} of {len(texts):,} texts to {pooling.max_length} tokens, the "
                "model's max_seq_length."
            )
        packed = [one for one, _ in found]
        pooled = np.zeros((len(texts), len(pooling.modes) * method.state_dim), np.float32)
        for index, states in self._run(method, network, packed, "top"):
            pooled[index] = pooling.pool(states[: packed[index].length], prompt_length)
        return pooling.project(pooled)

    def _run(
        self, method: BaseEncoderMethod, network: nnx.Module, examples: Sequence[Packed], field: str
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each example's index and that field of its `States`, in float32 and without dropout."""
        if "_compiled" not in vars(self):

            @functools.partial(jax.jit, static_argnames=("field", "width"))
            @jax.default_matmul_precision("highest")
            def states(network: nnx.Module, batch: Batch, field: str, width: int | None) -> Any:
                if width is None:
                    return getattr(method.encoder_states(network, batch, None), field)
                packing = Packing.of(batch["length"], width)
                return getattr(method.packed_states(network, batch, packing, None), field)

            self._compiled, self._packer = states, Packer()

        def by_row(batch: Batch, width: int | None) -> np.ndarray:
            found = to_host(self._compiled(network, batch, field, width))
            return found.swapaxes(0, 1) if field == "layers" else found

        longest = method.max_positions or _POSITIONS_PER_CALL
        if not method.can_pack(network):
            for group, batch in batches(examples, longest, _POSITIONS_PER_CALL):
                yield from zip(group, by_row(batch, None), strict=False)
            return
        lengths = [example.length for example in examples]
        for rows, shape in self._packer.batches(lengths, longest, positions_per_device()):
            members = [examples[index] for row in rows for index in row]
            slotted = functools.partial(spread, where=occupied(rows, shape))
            batch = jax.tree.map(slotted, pad(members, (len(members), shape.width)))
            for row, found in zip(rows, by_row(batch, shape.width), strict=False):
                if field != "pooled":
                    found = np.split(found, np.cumsum([lengths[index] for index in row]), axis=-2)
                yield from zip(row, found, strict=False)


def token_states(
    model: Encoder, examples: Sequence[Packed], layer: int = -1
) -> Iterator[tuple[int, np.ndarray]]:
    """Each example's index, and one layer's (positions, dim) states without padding."""
    for index, states in model._run(*model.as_encoder(), examples, "layers"):
        yield index, states[layer, : examples[index].length]


def refuse_bypass(owner: object, packed: str, *plain: str) -> None:
    """`can_pack` may vouch for a changed block, but packing calls `packed` in place of `plain`."""
    for name in plain:
        if not offers(owner, packed, over=name):
            raise UserError(
                f"can_pack is true, but packing would bypass {type(owner).__name__}.{name}. "
                f"Define {packed} beside it, or leave can_pack as it was."
            )


def positions_per_device() -> int:
    """The size of a packed batch in inference."""
    return _POSITIONS_PER_CALL if platform() == "cpu" else _POSITIONS_PER_ACCELERATOR


def joined_spans(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where each word starts and stops, once spaces join them."""
    stops = itertools.accumulate(len(word) + 1 for word in words)
    return [(stop - 1 - len(word), stop - 1) for word, stop in zip(words, stops, strict=True)]


def words_and_spans(
    text: Text, splitter: WordSplitter = _CASED
) -> tuple[Sequence[str], np.ndarray]:
    """A text's words, and their (words, 2) offsets. Words that are already split stay so."""
    if isinstance(text, str):
        words, spans = splitter.split(text), splitter.spans(text)
    else:
        words, spans = list(text), joined_spans(text)
    return words, np.array(spans, np.int32).reshape(-1, 2)


def tokenised(method: BaseEncoderMethod, texts: Iterable[Text]) -> Iterator[Tokens]:
    """A group at a time, as they are asked for: a tokenizer takes far more room than its result."""
    for group in by_bytes(texts):
        yield from method.tokenize_texts(group)


def room(method: BaseEncoderMethod, texts: Sequence[Tokens], max_length: int) -> int:
    """How many tokens of a text or pair fit in `max_length`, beside the special tokens."""
    special = method.pack_tokens(*(tokens[:0] for tokens in texts)).length
    if max_length < special + len(texts):
        raise UserError(
            f"encoder.max_length={max_length} leaves no room for text. "
            f"Use at least {special + len(texts)}."
        )
    return max_length - special


def pack_truncated(
    method: BaseEncoderMethod, examples: Sequence[Sequence[Text]], max_length: int
) -> Iterator[tuple[Packed, bool]]:
    """Packs examples of one text or two, and tells of each whether it was cut.

    A pair loses tokens from whichever text is longer, and of the second on a tie.
    """
    every = tokenised(method, itertools.chain.from_iterable(examples))
    for example in examples:
        texts = [next(every) for _ in example]
        packed = method.pack_tokens(*texts)
        if is_cut := packed.length > max_length:
            sizes = _truncated_sizes(
                [len(tokens) for tokens in texts], room(method, texts, max_length)
            )
            kept = (
                tokens[len(tokens) - size :] if method.truncates_left else tokens[:size]
                for tokens, size in zip(texts, sizes, strict=True)
            )
            packed = method.pack_tokens(*kept)
        yield packed, is_cut


def _truncated_sizes(sizes: Sequence[int], total: int) -> tuple[int, ...]:
    if len(sizes) == 1:
        return (total,)
    second = min(sizes[1], max(total // 2, total - sizes[0]))
    return total - second, second


@dataclasses.dataclass(frozen=True)
class Window:
    """A stretch of a text. Both ranges count tokens from the start of the whole text."""

    packed: Packed
    seen: range
    owned: range  # the tokens that have more context here than in any other window
    before: int  # how many tokens of another text come first

    @property
    def offset(self) -> int:
        """What to add to a token's index in the text, for its position in this window."""
        return self.packed.starts[-1] - self.seen.start


def windows(
    method: BaseEncoderMethod,
    text: Tokens,
    max_length: int,
    *,
    stride: int | None = None,
    after: Tokens | None = None,
) -> list[Window]:
    """Windows `stride` tokens apart, by default half a window. Exactly one owns each token.

    Each is packed as a pair with `after`, such as a question, if that is given. It keeps at most
    half of the room when the two do not fit together.
    """
    before = [] if after is None else [after]
    size = room(method, [*before, text], max_length)
    if after is not None:
        before = [after[: max(size // 2, size - len(text))]]
        size -= len(before[0])
    step = max(min(stride or size // 2, size), 1)
    starts = range(0, max(len(text) - size, 0) + step, step)
    seen = [range(start, min(start + size, len(text))) for start in starts]
    # Two windows share their overlap equally, so a token goes where its nearer edge is furthest.
    borders = [0, *(start + (size - step) // 2 for start in starts[1:]), len(text)]
    packed = [method.pack_tokens(*[*before, text[part.start : part.stop]]) for part in seen]
    owned = itertools.starmap(range, itertools.pairwise(borders))
    return [Window(*each, sum(map(len, before))) for each in zip(packed, seen, owned, strict=True)]


class WordWindow(NamedTuple):
    packed: Packed
    seen: slice  # of the text's words
    positions: np.ndarray  # of the state of each word seen
    owned: slice  # of the words seen


def word_windows(method: BaseEncoderMethod, text: Tokens, max_length: int) -> list[WordWindow]:
    """Windows in terms of words. Together they own every word once, in order."""
    tokens, found = method.word_tokens(text), []
    for window in windows(method, text, max_length):
        edges = window.seen.start, window.seen.stop, window.owned.start, window.owned.stop
        start, stop, first, last = np.searchsorted(tokens, edges).tolist()
        positions, owned = tokens[start:stop] + window.offset, slice(first - start, last - start)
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
