"""Whole prompts: a description, demonstrations drawn by seed and the query, within the context."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.interfaces import LanguageModel
from jaxpt.evaluation.prompted.examples import Example
from jaxpt.evaluation.prompted.task import PromptTask


class Query(NamedTuple):
    example: Example
    prompt: str
    shots: int  # the demonstrations that fitted
    truncated: bool  # whether it was too long even with none


def draw(query: Example, pool: Sequence[Example], shots: int, seed: int) -> list[Example]:
    """The query's demonstrations. Those for fewer shots are the first of those for more."""
    if not shots:
        return []
    order = np.random.default_rng([seed % 2**32, 1, query.number]).permutation(len(pool))
    allowed = (pool[at] for at in order if pool[at].identity.isdisjoint(query.identity))
    drawn = list(itertools.islice(allowed, shots))
    if len(drawn) < shots:
        raise UserError(
            f"{shots:,} shots are more than the {len(drawn):,} example(s) of {pool[0].source} that "
            f"can go before {query.place}. Ask for fewer, or give --demonstrations FILE."
        )
    return drawn


def fitted(
    model: LanguageModel, task: PromptTask, example: Example, solved: Sequence[str], room: int
) -> Query:
    """The query after as many `solved` examples as leave `room` tokens for its answer."""
    opening = f"{task.description}\n\n" if task.describe and task.description else ""

    def prompt(shots: int) -> str:
        return opening + task.separator.join([*reversed(solved[:shots]), example.prompt])

    def fits(text: str) -> bool:
        return model.count_tokens([text])[0] <= max(model.context_length - room, 1)

    shots = _most(len(solved), lambda count: fits(prompt(count)))
    if shots >= 0:
        return Query(example, prompt(shots), shots, truncated=False)
    text = prompt(0)
    start, newline, last_line = text.rpartition("\n")
    if task.keep_start and fits(newline + last_line):
        kept = _most(len(start), lambda size: fits(start[:size] + newline + last_line))
        return Query(example, start[:kept] + newline + last_line, 0, truncated=True)
    kept = _most(len(text), lambda size: fits(text[len(text) - size :]))
    return Query(example, text[len(text) - kept :], 0, truncated=True)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to the limit that fits, or -1 if not even 0 does."""
    if fits(limit):
        return limit
    return bisect.bisect(range(limit), False, key=lambda number: not fits(number)) - 1
