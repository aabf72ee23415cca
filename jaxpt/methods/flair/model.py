"""Trained or imported character models: an `Encoder`, and if one reads forward, a `LanguageModel`.

Texts are read a stretch at a time with the state carried on, so any length takes the same programs.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.buckets import padded
from jaxpt.core.encoder import Encoder
from jaxpt.core.interfaces import LanguageModel, as_list, before_stop, stop_strings
from jaxpt.core.mesh import constrain
from jaxpt.core.progress import progress
from jaxpt.core.rolling import rolling_windows, window_and_stride
from jaxpt.decoding.beam import BeamSearch
from jaxpt.decoding.options import check_generation
from jaxpt.decoding.sampling import Sampler, make_sampler
from jaxpt.layers.basic import log_probabilities
from jaxpt.layers.lstm import LSTMState
from jaxpt.methods.flair.featurizer import FlairFeaturizer
from jaxpt.methods.flair.network import CharacterModel, FlairNetwork

_ROWS = 64
_STRETCH = 64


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

    place, chosen = jax.lax.scan(step, place, first + jnp.arange(_STRETCH))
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
        width = lengths.max() + -lengths.max() % _STRETCH
        ids, state = padded(texts, (rows, width + 1)), model.zero_state(rows)
        scores, greedy = np.zeros((rows, width), np.float32), np.zeros((rows, width), bool)
        for start in range(0, width, _STRETCH):
            part, stretch = slice(start, start + _STRETCH), ids[:, start : start + _STRETCH + 1]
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
            for done in range(0, max_new_tokens, max_new_tokens + 1 if beams > 1 else _STRETCH):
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
        if len(group) == _ROWS or (group and 2 * (lengths[index] + _STRETCH) < lengths[group[0]]):
            yield group
            group = []
        group.append(index)
    if group:
        yield group
