"""From texts to batches, for any featurizer: truncation, sliding windows and padding."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxpt.core.buckets import by_length
from jaxpt.core.errors import UserError
from jaxpt.core.featurizer import Featurizer, Packed, Text, Units
from jaxpt.core.progress import progress

Item = TypeVar("Item")

_TEXTS_AT_ONCE = 4096
_INPUTS_PER_ADVANCE = 256


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(itertools.islice(rest, size)):
        yield group


def tokenised(featurizer: Featurizer, texts: Iterable[Text]) -> Iterator[Units]:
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


def room(featurizer: Featurizer, texts: Sequence[Units], max_length: int) -> int:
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
    text: Units,
    max_length: int,
    *,
    stride: int | None = None,
    after: Units | None = None,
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


def word_windows(featurizer: Featurizer, text: Units, max_length: int) -> list[WordWindow]:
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
