"""Flair: two independent LSTM language models over characters, one in each direction.

    loss = - mean over t of log P(character t | characters before t)
           - mean over t of log P(character t | characters after t)

Each row of a batch continues that of the last one, from the state that it left. Gradients stop
there. Akbik, Blythe and Vollgraf (2018), "Contextual String Embeddings for Sequence Labeling".
"""

import dataclasses
import functools
import pathlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from jaxpt.data.corpus import Chunk, Corpus, training_corpus
from jaxpt.data.store import StoreWriter, TokenStore, cached_store, tokenise
from jaxpt.encoder import Encoder, Featurizer, Packed, States, Text, Tokens, words_and_spans
from jaxpt.inference.decoding import BeamSearch, Sampler, check_generation, make_sampler
from jaxpt.layers.basic import Keys, Linear, dropout, fold, log_probabilities, normal_param
from jaxpt.layers.lstm import LSTM, LSTMState
from jaxpt.layers.mix import mean_pooled
from jaxpt.method import Assets, Batch, Context, Dataset, Method, Pretrained, Term
from jaxpt.models import (
    LanguageModel,
    Model,
    as_list,
    before_stop,
    rolling_windows,
    stop_strings,
    window_and_stride,
)
from jaxpt.sharding import Carry, constrain
from jaxpt.text.characters import Alphabet
from jaxpt.text.words import WordSplitter
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import store_fields, stored_fields
from jaxpt.utils.padding import padded

DIRECTIONS = ("forward", "backward")
FLAIR_DEVIATION = 0.1 / 3**0.5  # that of Flair's uniform draws from ±0.1


@dataclasses.dataclass(frozen=True)
class FlairSpec:
    """The keys under `model`."""

    dim: int
    layers: int
    embedding_dim: int
    output_dim: int | None  # Flair's `nout`
    dropout: float
    directions: Sequence[str]
    embedding_deviation: float = FLAIR_DEVIATION  # at the start of training

    def __post_init__(self) -> None:
        ordered = tuple(name for name in DIRECTIONS if name in self.directions)
        object.__setattr__(self, "directions", ordered)

    @property
    def state_dim(self) -> int:
        """Of one direction's output."""
        return self.output_dim or self.dim


class CharacterModel(nnx.Module):
    """One direction. The backward model differs only in the text that it is given."""

    def __init__(
        self, spec: FlairSpec, characters: int, dtype: str, rngs: nnx.Rngs, *, decoder: bool
    ) -> None:
        def linear(inputs: int, outputs: int, deviation: float) -> Linear:
            return Linear((inputs, outputs), ("embed", None), deviation, rngs)

        self.dropout, self.dtype = spec.dropout, dtype
        shape = characters, spec.embedding_dim
        self.embedding = normal_param(rngs, shape, spec.embedding_deviation, ())
        inputs = [spec.embedding_dim] + [spec.dim] * (spec.layers - 1)
        self.lstms = nnx.List([LSTM(dim, spec.dim, rngs) for dim in inputs])
        deviation = (spec.dim + spec.state_dim) ** -0.5
        self.output = linear(spec.dim, spec.output_dim, deviation) if spec.output_dim else None
        self.decoder = linear(spec.state_dim, characters, FLAIR_DEVIATION) if decoder else None

    def zero_state(self, batch: int) -> list[LSTMState]:
        return [lstm.zero_state(batch) for lstm in self.lstms]

    def __call__(
        self,
        ids: jax.Array,
        state: Sequence[LSTMState],
        keys: Keys = None,
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, list[LSTMState]]:
        """The output after each of (batch, time) characters, and each layer's last state."""
        x, last = self.embedding[...][ids].astype(self.dtype), []
        for index, lstm in enumerate(self.lstms):
            x, after = lstm(dropout(x, self.dropout, fold(keys, index)), lengths, state[index])
            last.append(after)
        if self.output is not None:
            x = self.output(x)
        return dropout(x, self.dropout, fold(keys, len(self.lstms))), last

    def logits(self, outputs: jax.Array) -> jax.Array:
        assert self.decoder is not None
        return self.decoder(outputs)


class FlairNetwork(nnx.Module):
    """The models of the spec's directions, which share nothing."""

    def __init__(
        self, spec: FlairSpec, characters: int, dtype: str, rngs: nnx.Rngs, *, decoder: bool
    ) -> None:
        self.forward, self.backward = (
            CharacterModel(spec, characters, dtype, rngs, decoder=decoder)
            if name in spec.directions
            else None
            for name in DIRECTIONS
        )

    def models(self) -> dict[str, CharacterModel]:
        both = zip(DIRECTIONS, (self.forward, self.backward), strict=True)
        return {name: model for name, model in both if model is not None}


# Contextual string embeddings: the character models' states at the boundaries of words.
#
# The forward model reads a newline, then each word and a space. The backward model reads a newline,
# then each word from the last, spelt backwards, and a space. A word's state joins their outputs at
# the spaces that follow it. So `Stop!`, as two words, is read as `Stop ! `. A pair takes two
# passes.


_FORMAT = 1
_LONGEST_WORD = 256  # a longer one loses its middle, or its whole batch would be padded to it
_ROW = 8  # characters; most texts then have fewer rows than words, and need no shape of their own
_STRETCH = 32  # characters that are read at a time


@dataclasses.dataclass(eq=False)
class FlairFeaturizer(Featurizer):
    name = "flair"
    layer_count = 1
    max_positions = None

    spec: FlairSpec
    alphabet: Alphabet
    start: str = "\n"  # Flair's `document_delimiter`

    def __post_init__(self) -> None:
        self.dim = self.spec.state_dim * len(self.spec.directions)

    def tokenize_texts(self, texts: Sequence[Text]) -> list[Tokens]:
        tokenised = []
        for words, spans in map(words_and_spans, texts):
            values = np.array([_shortened(word) for word in words], object)
            tokenised.append(Tokens(values, spans, np.arange(len(words))))
        return tokenised

    def pack_tokens(self, first: Tokens, second: Tokens | None = None) -> Packed:
        length = len(first) + (0 if second is None else len(second))
        in_second = np.arange(length) >= len(first)
        arrays = {"first": self._readings(first.values, 0), "in_second": in_second}
        if second is None:
            return Packed(arrays, length, (0,))
        arrays["second"] = self._readings(second.values, len(first))
        return Packed(arrays, length, (0, len(first)))

    def _readings(self, words: np.ndarray, offset: int) -> np.ndarray:
        """(rows, `_ROW`, directions, 2): each character's id, and 1 + the position that it ends."""
        sizes = np.array([len(word) + 1 for word in words], np.int32)
        length = len(self.start) + sizes.sum()
        readings = np.zeros((length + -length % _ROW, len(self.spec.directions), 2), np.int32)
        positions = offset + np.arange(len(words))
        for index, direction in enumerate(self.spec.directions):
            order = slice(None, None, 1 if direction == "forward" else -1)
            text = self.start + "".join(f"{word[order]} " for word in words[order])
            readings[:length, index, 0] = self.alphabet.encode(text)
            spaces = len(self.start) + sizes[order].cumsum() - 1
            readings[spaces, index, 1] = positions[order] + 1
        return readings.reshape(-1, _ROW, *readings.shape[1:])

    def build_network(self, rngs: nnx.Rngs, precision: str) -> FlairNetwork:
        return FlairNetwork(self.spec, len(self.alphabet), precision, rngs, decoder=False)

    def encoder_states(self, network: FlairNetwork, batch: Batch, keys: Keys) -> States:
        halves = []
        for index, model in enumerate(network.models().values()):
            states = jnp.zeros((*batch["in_second"].shape, self.spec.state_dim), model.dtype)
            for number, text in enumerate(name for name in ("first", "second") if name in batch):
                own_keys = fold(keys, 2 * index + number)
                states = _read(model, batch[text][..., index, :], states, own_keys)
            halves.append(states)
        top = jnp.concatenate(halves, -1)
        in_second = batch["in_second"] if "second" in batch else None
        return States(top, top[None], mean_pooled(top, batch["length"], in_second))

    def spec_assets(self) -> Assets:
        fields = store_fields(_FORMAT, spec=dataclasses.asdict(self.spec), start=self.start)
        return {"flair.json": fields, "alphabet.json": self.alphabet.to_bytes()}

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("flair.json", b""), "Flair description", _FORMAT) as fields:
            alphabet = Alphabet.from_bytes(assets["alphabet.json"])
            return cls(FlairSpec(**fields["spec"]), alphabet, fields["start"])


def _shortened(word: str) -> str:
    half = _LONGEST_WORD // 2
    return word if len(word) <= _LONGEST_WORD else word[:half] + word[-half:]


def _read(model: CharacterModel, reading: jax.Array, words: jax.Array, keys: Keys) -> jax.Array:
    """Adds the outputs at the words' ends to `words`, (batch, positions, dim).

    Going a stretch at a time keeps no output per character, and skips what is only padding.
    """
    batch = len(reading)
    flat = reading.reshape(batch, -1, 2)
    flat = jnp.pad(flat, [(0, 0), (0, -flat.shape[1] % _STRETCH), (0, 0)])
    stretches = flat.reshape(batch, -1, _STRETCH, 2).swapaxes(0, 1)
    ids, owners = stretches[..., 0], stretches[..., 1]
    is_needed = jax.lax.cummax(owners.max((1, 2)), reverse=True) > 0
    nothing = jnp.zeros((batch, _STRETCH, words.shape[-1]), words.dtype)

    @jax.checkpoint  # or fine-tuning would keep a copy of the weights for each stretch
    def advance(carried: Any, stretch: Any) -> Any:
        (state, words), (number, ids, owners, is_needed) = carried, stretch
        outputs, state = jax.lax.cond(
            is_needed, lambda: model(ids, state, fold(keys, number)), lambda: (nothing, state)
        )
        places = jnp.where(owners > 0, owners - 1, words.shape[1])
        add = jax.vmap(lambda row, at, new: row.at[at].add(new, mode="drop"))
        return (state, add(words, places, outputs)), None

    inputs = jnp.arange(len(ids)), ids, owners, is_needed
    return jax.lax.scan(advance, (model.zero_state(batch), words), inputs)[0][1]


_SPLITTER = WordSplitter("split", lowercase=False)


def character_store(
    corpus: Corpus, alphabet: Alphabet, *, spaced_share: float = 0.0, recased_share: float = 0.0
) -> TokenStore:
    """Some lines may be varied, chosen by a hash of their text.

    In `spaced_share` of them, spaces set punctuation apart. Of `recased_share`, half are put in
    lower case and half in upper case.
    """

    def vary(line: str) -> str:
        spacing, casing = (part / 2**16 for part in divmod(zlib.crc32(line.encode()), 2**16))
        if spacing < spaced_share:
            # A chunk that opens within a line opens with a space.
            line = " " * line[:1].isspace() + " ".join(_SPLITTER.split(line))
        if casing < recased_share:
            return line.lower() if casing < recased_share / 2 else line.upper()
        return line

    def encode(chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        encoded = []
        for text, ends_document, _ in chunks:
            text += "\n" * (ends_document and not text.endswith("\n"))
            encoded.append(alphabet.encode("\n".join(map(vary, text.split("\n")))))
        ends = np.cumsum([len(ids) for ids in encoded])
        return np.concatenate(encoded), ends[[chunk.ends_document for chunk in chunks]]

    def build(folder: pathlib.Path) -> None:
        writer = StoreWriter(folder, np.min_scalar_type(len(alphabet) - 1).name)
        (newline,) = alphabet.encode("\n")

        def save(shard: tuple[np.ndarray, np.ndarray]) -> None:
            ids, document_ends = shard
            writer.append(ids, np.flatnonzero(ids == newline) + 1, document_ends)

        tokenise(corpus, writer, encode, save)

    recipe = alphabet.to_bytes() + f"{float(spaced_share)} {float(recased_share)}".encode()
    return TokenStore(cached_store("characters", corpus, recipe, build))


class Streams(Dataset):
    """Batches of `forward` and `backward`, (rows, `data.length` + 1), and their targets' `mask`.

    The text is a ring. The rows start evenly spaced on it, at a seeded turn, and read it in both
    directions. Without a validation store, the last `data.valid_share` of the text is held out.
    """

    def __init__(self, config: ConfigDict, train: TokenStore, valid: TokenStore | None) -> None:
        super().__init__(config)
        self._length = config.data.length
        most = config.data.valid_limit * self._length + 1
        self._text = train.tokens
        if valid is None:
            kept = len(train) - min(int(config.data.valid_share * len(train)), most)
            self._text, self._held_out = train.tokens[:kept], train.tokens[kept:]
        else:
            self._held_out = valid.tokens[:most]
        if len(self._text) < 2:
            raise UserError("The text has fewer than two tokens. Give a longer one.")
        self._turn = int(np.random.default_rng(config.seed).integers(len(self._text)))
        self.examples = -(-len(self._text) // self._length)

    def batch(self, step: int, rows: range) -> Batch:
        size = len(self._text)
        starts = self._turn + np.asarray(rows)[:, None] * size // self.batch_size(step)
        read = step * self._length + np.arange(self._length + 1)
        return {
            "forward": np.asarray(self._text[(starts + read) % size], np.int32),
            "backward": np.asarray(self._text[(starts - read) % size], np.int32),
            "mask": np.ones((len(rows), self._length), bool),
        }

    def tokens(self, batch: Batch) -> int:
        return int(batch["mask"].sum())

    def validation(self) -> Iterator[Batch]:
        """Every held-out token but the first is a target once, in each direction."""
        text, rows = np.asarray(self._held_out, np.int32), self.config.train.batch_size
        steps = -(-(len(text) - 1) // (rows * self._length))
        for step in range(steps):
            starts = (np.arange(rows)[:, None] * steps + step) * self._length
            read = starts + np.arange(self._length + 1)
            yield {
                "forward": text.take(read, mode="clip"),
                "backward": text[::-1].take(read, mode="clip"),
                "mask": read[:, 1:] < len(text),
            }


# Trained or imported character models: an `Encoder`, and if one reads forward, a `LanguageModel`.
#
# Texts are read in chunks with the state carried on, so any length takes the same programs.


_ROWS = 64
_SCORING_STRETCH = 64


class _Place(NamedTuple):
    """Where generation stands: each row's last character, and the state before it."""

    last: Any
    state: list[LSTMState]


def _whole(tree: Any) -> Any:
    return jax.tree.map(constrain, tree)


def _choices(logits: jax.Array, is_character: jax.Array) -> jax.Array:
    return jnp.where(is_character, logits, -jnp.inf)


@jax.jit
@jax.default_matmul_precision("highest")
def _score(
    model: CharacterModel, is_character: jax.Array, state: Any, ids: jax.Array, lengths: jax.Array
) -> Any:
    outputs, state = model(ids[:, :-1], state, lengths=lengths)
    logits, targets = model.logits(outputs), ids[:, 1:]
    is_greedy = _choices(logits, is_character).argmax(-1) == targets
    return _whole((log_probabilities(logits, targets), is_greedy, state))


def _step(model: CharacterModel, is_character: jax.Array, place: _Place) -> tuple[jax.Array, Any]:
    outputs, state = model(place.last[:, None], place.state)
    return _choices(model.logits(outputs[:, 0]), is_character), state


@functools.partial(jax.jit, static_argnames="sampler")
@jax.default_matmul_precision("highest")
def _sample(
    model: CharacterModel, is_character: jax.Array, place: _Place, draws: Any, sampler: Sampler
) -> tuple[_Place, jax.Array]:
    """A stretch of new characters. `draws` holds the seed, the rows' numbers and the first step."""
    seed, numbers, first = draws
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)

    def step(place: _Place, position: jax.Array) -> tuple[_Place, jax.Array]:
        logits, state = _step(model, is_character, place)
        chosen = sampler(logits, jax.vmap(jax.random.fold_in, (0, None))(keys, position))
        return _Place(chosen, state), chosen

    place, chosen = jax.lax.scan(step, place, first + jnp.arange(_SCORING_STRETCH))
    return _whole((place, chosen.T))


@functools.partial(jax.jit, static_argnames=("search", "steps"))
@jax.default_matmul_precision("highest")
def _search(
    model: CharacterModel, is_character: jax.Array, place: _Place, search: BeamSearch, steps: int
) -> jax.Array:
    def step(state: Any, last: jax.Array, _: jax.Array) -> tuple[jax.Array, Any]:
        return _step(model, is_character, _Place(last, state))

    return _whole(search(step, place.state, place.last, end=-1, steps=steps).tokens[:, :steps])


class FlairEncoder(Encoder):
    description = "a Flair model that reads only backward, or was saved without its decoder"

    def __init__(self, network: FlairNetwork, featurizer: FlairFeaturizer) -> None:
        super().__init__(network)
        self._featurizer, self.alphabet = featurizer, featurizer.alphabet

    def featurizer(self) -> FlairFeaturizer:
        return self._featurizer

    def encoder_weights(self) -> Mapping[str, Any]:
        return {name: value for name, value in self.weights().items() if ".decoder." not in name}


class FlairLanguageModel(LanguageModel, FlairEncoder):
    """The forward model, whose tokens are characters. An unknown one is scored as `<unk>`."""

    description = "a Flair character model"
    # An LSTM has no limit. Texts are scored in windows of this size only to be read side by side.
    context_length = 4096

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(text) for text in texts]

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        return [(float(scores.sum()), bool(greedy.all())) for scores, greedy in self._pairs(pairs)]

    def token_loglikelihoods(
        self, pairs: Sequence[tuple[str, str]]
    ) -> list[list[tuple[float, bool]]]:
        return [list(zip(s.tolist(), g.tolist(), strict=True)) for s, g in self._pairs(pairs)]

    def rolling_loglikelihood(
        self, texts: Sequence[str], *, window: int | None = None, stride: int | None = None
    ) -> list[tuple[float, int]]:
        sizes = window_and_stride(window, stride, max(window or 0, self.context_length))
        encoded = [self.alphabet.encode(text) for text in as_list(texts)]
        windows = [
            (owner, ids[part], scored)
            for owner, ids in enumerate(encoded)
            for part, scored in rolling_windows(len(ids), *sizes)
        ]
        results = self._score_ends([(ids, scored) for _, ids, scored in windows])
        totals = [(0.0, 0)] * len(encoded)
        for (owner, _, scored), (scores, _) in zip(windows, results, strict=True):
            totals[owner] = totals[owner][0] + float(scores.sum()), totals[owner][1] + scored
        return totals

    def _opened(self, context: str) -> str:
        return context or self._featurizer.start or "\n"

    def _pairs(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[np.ndarray, np.ndarray]]:
        return self._score_ends(
            [(self.alphabet.encode(self._opened(a) + b), len(b)) for a, b in pairs]
        )

    def _score_ends(
        self, requests: Sequence[tuple[np.ndarray, int]]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Per (ids, n): the log-probabilities of the last n, and whether each is the greedy one."""
        results = {}
        with progress("Scoring", len(requests)) as bar:
            for group in _groups([len(ids) for ids, _ in requests]):
                scores, greedy, _ = self._read([requests[index][0] for index in group])
                for row, index in enumerate(group):
                    ids, scored = requests[index]
                    end = row, slice(len(ids) - 1 - scored, len(ids) - 1)
                    results[index] = scores[end].astype(np.float64), greedy[end].copy()
                bar.advance(len(group))
        return [results[index] for index in range(len(requests))]

    def _read(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, _Place]:
        """Per row, the score of each character after the first, and the place at the end."""
        model, rows = self.module.forward, 1 << (len(texts) - 1).bit_length()
        lengths = np.zeros(rows, np.int32)
        lengths[: len(texts)] = [len(text) - 1 for text in texts]
        width = lengths.max() + -lengths.max() % _SCORING_STRETCH
        ids, state = padded(texts, (rows, width + 1)), model.zero_state(rows)
        scores, greedy = np.zeros((rows, width), np.float32), np.zeros((rows, width), bool)
        for start in range(0, width, _SCORING_STRETCH):
            part, stretch = (
                slice(start, start + _SCORING_STRETCH),
                ids[:, start : start + _SCORING_STRETCH + 1],
            )
            scores[:, part], greedy[:, part], state = _score(
                model, self.alphabet.is_character, state, stretch, lengths - start
            )
        return scores, greedy, _Place(ids[np.arange(rows), lengths], state)

    def generate(
        self,
        prompts: Sequence[str],
        max_new_tokens: int = 20,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: Sequence[str] = (),
        beams: int = 1,
        length_penalty: float = 0.6,
    ) -> list[str]:
        """There is no end of text, so only `stop` ends a continuation early."""
        sampler, search = make_sampler(temperature, top_k, top_p), BeamSearch(beams, length_penalty)
        check_generation(max_new_tokens, sampler, search)
        stop = stop_strings(stop)
        contexts = [self.alphabet.encode(self._opened(prompt)) for prompt in as_list(prompts)]
        texts = [""] * len(contexts)
        for group in _groups([len(context) for context in contexts]):
            *_, place = self._read([contexts[index] for index in group])
            arguments = self.module.forward, self.alphabet.is_character
            numbers = np.resize(np.array(group, np.int32), len(place.last))
            for done in range(
                0, max_new_tokens, max_new_tokens + 1 if beams > 1 else _SCORING_STRETCH
            ):
                if beams > 1:
                    ids = _search(*arguments, place, search, max_new_tokens)
                else:
                    draws = np.uint32(seed % 2**32), numbers, done
                    place, ids = _sample(*arguments, place, draws, sampler)
                for index, row in zip(group, np.asarray(ids), strict=False):
                    texts[index] += self.alphabet.decode(row[: max_new_tokens - done])
                if all(any(end in texts[index] for end in stop) for index in group):
                    break
        return [before_stop(text, stop) for text in texts]


def flair_model(network: FlairNetwork, featurizer: FlairFeaturizer) -> FlairEncoder:
    predicts = network.forward is not None and network.forward.decoder is not None
    return (FlairLanguageModel if predicts else FlairEncoder)(network, featurizer)


def _groups(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indices of texts to read together, none less than half as long as the first."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if len(group) == _ROWS or (
            group and 2 * (lengths[index] + _SCORING_STRETCH) < lengths[group[0]]
        ):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


_ALPHABET = "alphabet.json"
_SIZES = ("dim", "layers", "embedding_dim", "output_dim")


class CarriedNetwork(nnx.Module):
    """The network, and the state in which each row of the last batch left it."""

    def __init__(self, network: FlairNetwork, spec: FlairSpec, rows: int) -> None:
        self.network = network
        shape = rows, len(spec.directions), spec.layers, len(LSTMState._fields), spec.dim
        self.carry = Carry(jnp.zeros(shape))


class Flair(Method):
    def __init__(self, config: ConfigDict, assets: Assets) -> None:
        super().__init__(config, assets)
        self.alphabet = Alphabet.from_bytes(assets[_ALPHABET])
        self.spec = FlairSpec(**config.model.to_dict())

    @classmethod
    def prepare(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        corpus = training_corpus(config.data)
        if pretrained.inits:
            alphabet = _adopt(config, pretrained)
        else:
            alphabet = Alphabet.count(corpus.texts(), config.tokenizer.vocab_size)
        return {_ALPHABET: alphabet.to_bytes()}

    @classmethod
    def stand_in_assets(cls, config: ConfigDict, pretrained: Pretrained) -> Assets:
        if pretrained.inits:
            return cls.prepare(config, pretrained)
        characters = [chr(code) for code in range(config.tokenizer.vocab_size)]
        return {_ALPHABET: Alphabet(characters).to_bytes()}

    def first_weights(self, pretrained: Pretrained) -> Mapping[str, Any]:
        weights = (init.weights() for init in pretrained.inits)
        return {f"network.{name}": value for each in weights for name, value in each.items()}

    def dataset(self) -> Dataset:
        data = self.config.data
        train = character_store(
            Corpus(data.train, data.text_field),
            self.alphabet,
            spaced_share=data.spaced_share,
            recased_share=data.recased_share,
        )
        if not data.valid:
            return Streams(self.config, train, None)
        valid = character_store(Corpus(data.valid, data.text_field), self.alphabet)
        return Streams(self.config, train, valid)

    def build(self, rngs: nnx.Rngs) -> CarriedNetwork:
        precision = self.config.precision
        network = FlairNetwork(self.spec, len(self.alphabet), precision, rngs, decoder=True)
        return CarriedNetwork(network, self.spec, self.config.train.batch_size)

    def loss(self, model: CarriedNetwork, batch: Batch, context: Context) -> dict[str, Term]:
        terms, last_states = {}, []
        carried = jnp.moveaxis(model.carry[...], 0, -2)
        if (reset_keys := fold(context.keys, len(DIRECTIONS))) is not None:
            # Encoding starts from zeros. A model that never does may come to need a warm state.
            draws = jax.vmap(jax.random.uniform)(reset_keys)
            carried = jnp.where(draws[:, None] < context.scalars["reset_share"], 0, carried)
        for index, (direction, reader) in enumerate(model.network.models().items()):
            ids, state = batch[direction], [LSTMState(*layer) for layer in carried[index]]
            outputs, state = reader(ids[:, :-1], state, fold(context.keys, index))
            losses = -log_probabilities(reader.logits(outputs), ids[:, 1:])
            terms[direction] = Term(losses.sum(where=batch["mask"]), batch["mask"].sum())
            last_states.append(jax.lax.stop_gradient(state))
        model.carry[...] = jnp.moveaxis(jnp.array(last_states), -2, 0)
        return terms

    def scalars(self) -> dict[str, float]:
        return {"reset_share": self.config.train.reset_share}

    def publish(self, model: CarriedNetwork) -> Model:
        return flair_model(model.network, FlairFeaturizer(self.spec, self.alphabet))


def _adopt(config: ConfigDict, pretrained: Pretrained) -> Alphabet:
    """Takes the sizes and directions of `init`, which may be one model for each direction."""
    found = [init.featurizer() for init in pretrained.inits if isinstance(init, FlairEncoder)]
    directions = [direction for each in found for direction in each.spec.directions]
    if len(found) < len(pretrained.inits) or len(set(directions)) < len(directions):
        raise UserError("init must be one Flair model, or a forward and a backward one.")
    sizes = [{key: getattr(each.spec, key) for key in _SIZES} for each in found]
    if sizes[0] != sizes[-1] or found[0].alphabet.items != found[-1].alphabet.items:
        raise UserError("The two models of init differ in sizes or characters. Train each alone.")
    config.model.update(sizes[0], directions=tuple(sorted(directions, key=DIRECTIONS.index)))
    config.tokenizer.vocab_size = len(found[0].alphabet)
    return found[0].alphabet
