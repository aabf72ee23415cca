"""Finds the phrases of a word store, and writes the store again with each as one word."""

import dataclasses
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxpt.core.errors import UserError
from jaxpt.core.files import read_json, write_json
from jaxpt.core.progress import progress, warn
from jaxpt.data.cache import cached_folder, digest_of
from jaxpt.data.corpus import Corpus
from jaxpt.data.store import FORMAT
from jaxpt.data.tally import Tally, sum_sorted, total
from jaxpt.data.threads import map_in_threads
from jaxpt.data.word_store import WordStore, WordWriter, word_store
from jaxpt.text.phrases import Pairs, can_join, joined
from jaxpt.text.words import WordSplitter

_BLOCK_TOKENS = 1 << 21


class Phrase(NamedTuple):
    first: str
    second: str
    together: int
    score: float


def check_thresholds(thresholds: Any) -> None:
    if not isinstance(thresholds, list | tuple) or not all(
        type(value) in (int, float) and 0 <= value < math.inf for value in thresholds
    ):
        raise UserError(
            "data.phrases takes one threshold of at least 0 for each pass, such as [200,100], "
            f"not {thresholds!r}."
        )


def learn_phrases(
    corpus: Corpus, splitter: WordSplitter, thresholds: Sequence[float], min_count: int
) -> WordSplitter:
    """The splitter with one more pass for each threshold."""
    passes = list(phrase_passes(corpus, splitter, thresholds, min_count))
    return passes[-1][1] if passes else splitter


def phrase_passes(
    corpus: Corpus, splitter: WordSplitter, thresholds: Sequence[float], min_count: int
) -> Iterator[tuple[list[Phrase], WordSplitter]]:
    """What each pass finds, and the splitter that joins all that has been found so far."""
    for threshold in thresholds:
        found = find_phrases(word_store(corpus, splitter), threshold, min_count)
        if pairs := frozenset((phrase.first, phrase.second) for phrase in found):
            splitter = dataclasses.replace(splitter, phrases=(*splitter.phrases, pairs))
        else:
            warn(f"No pair of words scores over {threshold:g} as a phrase. Try a lower threshold.")
        yield found, splitter


def find_phrases(store: WordStore, threshold: float, min_count: int) -> list[Phrase]:
    """The pairs that one pass joins, commonest first."""

    def build(folder: pathlib.Path) -> None:
        counts, words = store.counts, store.words
        is_candidate = (counts > min_count) & np.fromiter(map(can_join, words), bool, len(words))

        def count(start: int) -> Tally:
            tokens, keys = _neighbours(store, start)
            keys = np.sort(keys[(keys >= 0) & is_candidate[tokens[:-1]] & is_candidate[tokens[1:]]])
            bar.advance()
            return sum_sorted(keys, np.ones(len(keys)))

        found = []
        starts = range(0, len(store), _BLOCK_TOKENS)
        with progress("Finding phrases", len(starts)) as bar:
            for keys, together in total(map_in_threads(count, starts), folder):
                a, b = np.divmod(keys, len(words))
                scores = (together - min_count) / counts[a] / counts[b] * len(store)
                for i in np.flatnonzero(scores > threshold):
                    found.append(Phrase(words[a[i]], words[b[i]], int(together[i]), scores[i]))
        found.sort(key=lambda phrase: (-phrase.together, phrase))
        write_json(folder / "phrases.json", {"phrases": found})

    settings = {"threshold": float(threshold), "min_count": min_count}
    folder = cached_folder(
        "phrases", {"format": FORMAT, "words": store.fingerprint, **settings}, build
    )
    return [Phrase(*fields) for fields in read_json(folder / "phrases.json")["phrases"]]


def _neighbours(store: WordStore, start: int) -> tuple[np.ndarray, np.ndarray]:
    """A block and the token after it; and a key for each two neighbours, -1 across a line's end."""
    stop = start + _BLOCK_TOKENS + 1
    tokens, lines = store.read(start, stop), store.lines_in(start, stop)
    keys = tokens[:-1].astype(np.int64) * len(store.words) + tokens[1:]
    return tokens, np.where(lines[:-1] == lines[1:], keys, -1)


def join_pairs(store: WordStore, pairs: Pairs) -> WordStore:
    """The store after one pass of `text.phrases.join_phrases`."""

    def build(folder: pathlib.Path) -> None:
        ids = {word: i for i, word in enumerate(store.words)}
        keyed = {
            ids[a] * len(ids) + ids[b]: joined(a, b) for a, b in pairs if a in ids and b in ids
        }
        keys = np.array([*sorted(keyed), np.iinfo(np.int64).max])  # the last ends every search
        writer = WordWriter(folder)
        writer.ids_of(store.words)
        phrase_ids = writer.ids_of([keyed[key] for key in keys[:-1]])

        start = 0
        with progress("Joining phrases", len(store)) as bar:
            while start < len(store):
                tokens, neighbours = _neighbours(store, start)
                places = np.searchsorted(keys, neighbours)
                firsts = _from_the_left(np.flatnonzero(keys[places] == neighbours))
                tokens[firsts] = phrase_ids[places[firsts]]
                # The token after the block belongs to it only as the second word of a phrase.
                length = max(min(len(tokens), _BLOCK_TOKENS), firsts.max(initial=-1) + 2)
                lines, documents = (
                    ends - np.searchsorted(firsts, ends)
                    for ends in store.ends_in(start, start + length)
                )
                writer.append(np.delete(tokens[:length], firsts + 1), lines, documents)
                start += length
                bar.advance(length)
        writer.finish()

    recipe = {"format": FORMAT, "words": store.fingerprint, "pairs": digest_of(sorted(pairs))}
    return WordStore(cached_folder("words", recipe, build))


def _from_the_left(starts: np.ndarray) -> np.ndarray:
    """Of each chain of overlapping pairs, the first, the third and so on."""
    chain_starts = np.maximum.accumulate(np.where(np.diff(starts, prepend=-2) > 1, starts, 0))
    return starts[(starts - chain_starts) % 2 == 0]
