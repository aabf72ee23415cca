"""What a masked language model says of single tokens: filling masks, and pseudo-log-likelihood.

    PLL(text) = Σ over t of log P(token t | all the other tokens)

Salazar, Liang, Nguyen and Kirchhoff (2020), "Masked Language Model Scoring".
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.data.labelled import read_texts
from jaxpt.models import MaskedModel, Predictor, as_list
from jaxpt.sharding import constrain
from jaxpt.text.bpe import Bpe
from jaxpt.utils.console import progress
from jaxpt.utils.padding import by_length, padded
from jaxpt.utils.spool import in_groups

MASK_TEXT = "[MASK]"
_CANDIDATES, _LINES_PER_GROUP, _TOKENS_PER_CALL = 5, 256, 4096

Candidates = list[tuple[str, float]]
Found = TypeVar("Found")


class _Guess(NamedTuple):
    """About one hidden token."""

    log_probability: float  # of the token that was there
    best: list[tuple[int, float]]  # ids and probabilities


class MaskedLanguageModel(MaskedModel, Predictor):
    """For a module with `__call__(ids, keys, causal=, lengths=)` and `logits(states)`."""

    tokenizer: Bpe
    context_length: int
    mask_id: int
    shift: int  # a token is predicted from the state so many places before it

    def pseudo_loglikelihood(self, texts: Sequence[str]) -> list[tuple[float, int]]:
        rows = [np.array(self.tokenizer.encode(text), np.int32) for text in as_list(texts)]
        guesses = self._guess(rows, [range(len(row)) for row in rows])
        return [(float(sum(one.log_probability for one in own)), len(own)) for own in guesses]

    def fill_masks(self, texts: Sequence[str]) -> list[list[Candidates]]:
        """Per text and `[MASK]` in it, the five most probable tokens with their probabilities.

        A token takes the place of the space before its mask too, and so may begin with one.
        """
        return [self._spelt(guesses) for guesses in self._at_masks(as_list(texts))]

    def predict_file(self, path: str) -> Iterator[dict[str, Any]]:
        """Fills in each line of a text file, or row of a table. One without `[MASK]` is scored."""
        for texts in in_groups(read_texts(path), _LINES_PER_GROUP):
            scores = iter(self.pseudo_loglikelihood([t for t in texts if MASK_TEXT not in t]))
            for text, guesses in zip(texts, self._at_masks(texts), strict=True):
                filled, *rest = _around_masks(text)
                for guess, following in zip(guesses, rest, strict=True):
                    filled += self.tokenizer.decode_after(filled, [guess.best[0][0]]) + following
                yield {
                    "text": text,
                    "prediction": filled,
                    # Bytes that are only a part of a character all read the same.
                    "candidates": [dict(first_of_each(one)) for one in self._spelt(guesses)],
                    "pseudo_loglikelihood": None if guesses else next(scores)[0],
                }

    def _spelt(self, guesses: Sequence[_Guess]) -> list[Candidates]:
        return [[(self.tokenizer.decode([i]), p) for i, p in guess.best] for guess in guesses]

    def _at_masks(self, texts: Sequence[str]) -> list[list[_Guess]]:
        rows = []
        for first, *rest in map(_around_masks, texts):
            later = ([self.mask_id, *self.tokenizer.encode_after(part)] for part in rest)
            rows.append(
                np.array([*self.tokenizer.encode(first), *itertools.chain(*later)], np.int32)
            )
        return self._guess(rows, [np.flatnonzero(row == self.mask_id) for row in rows])

    def _guess(self, rows: Sequence[np.ndarray], places: Sequence[Any]) -> list[list[_Guess]]:
        """Hides each of a row's places in turn."""
        end = self.tokenizer.end_of_text
        settings = self.mask_id, self.shift, self.tokenizer.vocab_size, end
        rows = [np.append(np.full(self.shift, end, np.int32), row) for row in rows]

        def guess(ids: np.ndarray, sizes: np.ndarray) -> list[_Guess]:
            outputs = _hide_and_predict(self.module, ids, sizes, *settings)
            found = zip(*(np.asarray(array).tolist() for array in outputs), strict=True)
            return [_Guess(s, list(zip(best, chances, strict=True))) for s, chances, best in found]

        shifted = [[at + self.shift for at in own] for own in places]
        return at_each_place(guess, rows, shifted, self.context_length)


def at_each_place(
    predict: Callable[[np.ndarray, np.ndarray], Sequence[Found]],
    rows: Sequence[Any],
    places: Sequence[Sequence[int]],
    context: int,
    around: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> list[list[Found]]:
    """Per row of ids and place in it, what `predict` says of the window around that place.

    `predict` takes padded windows, and their places and lengths as (2, windows). `around` has the
    special tokens that open and close every window.
    """
    (opening, closing), found = around, dict[int, Found]()
    room = context - len(opening) - len(closing)
    asked = [(row, at) for row, own in zip(rows, places, strict=True) for at in own]
    lengths = [min(len(row), room) + context - room for row, _ in asked]
    with progress("Scoring", len(asked)) as bar:
        for group, shape in by_length(lengths, context, _TOKENS_PER_CALL):
            parts, hidden = zip(*(_window(*asked[index], room) for index in group), strict=True)
            windows = padded([[*opening, *part, *closing] for part in parts], shape)
            sizes = [[len(opening) + at for at in hidden], [lengths[index] for index in group]]
            found |= zip(group, predict(windows, padded(sizes, (2, shape[0]))), strict=False)
            bar.advance(len(group))
    in_order = (found[index] for index in range(len(asked)))
    return [list(itertools.islice(in_order, len(own))) for own in places]


def _around_masks(text: str) -> list[str]:
    *before, last = text.split(MASK_TEXT)
    return [*(part.removesuffix(" ") for part in before), last]


def first_of_each(candidates: Candidates) -> Iterator[tuple[str, float]]:
    names = [name for name, _ in candidates]
    return (one for index, one in enumerate(candidates) if names.index(one[0]) == index)


def _window(row: np.ndarray, place: int, size: int) -> tuple[np.ndarray, int]:
    start = max(min(place - size // 2, len(row) - size), 0)
    return row[start : start + size], place - start


@functools.partial(jax.jit, static_argnames=("mask_id", "shift", "vocab_size", "end_of_text"))
@jax.default_matmul_precision("highest")
def _hide_and_predict(
    module: Any, ids: Any, sizes: Any, mask_id: int, shift: int, vocab_size: int, end_of_text: int
) -> tuple[jax.Array, ...]:
    """Per row, the hidden token's log-probability, and the best tokens' probabilities and ids."""
    (places, lengths), rows = sizes, jnp.arange(len(ids))
    hidden = ids.at[rows, places].set(mask_id)
    states = module(hidden, None, causal=False, lengths=jnp.maximum(lengths, 1))
    logits = module.logits(states[rows, places - shift][:, None])[:, 0, :vocab_size]
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    best = jax.lax.top_k(jnp.exp(logs).at[:, end_of_text].set(-1), _CANDIDATES)
    return tuple(map(constrain, (logs[rows, ids[rows, places]], *best)))
