"""A corpus as word ids, and the counting of word pairs for phrases and co-occurrences.

The ids cover all of the corpus's distinct words, so one store serves any vocabulary.
"""

import array
import collections
import dataclasses
import functools
import itertools
import json
import pathlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxpt.data.cache import digest_of
from jaxpt.data.corpus import Chunk, Corpus
from jaxpt.data.derived import Folder, derived_folder, derived_value, whole_array
from jaxpt.data.paged_store import PagedStore
from jaxpt.data.store import (
    FORMAT,
    Encoded,
    Encoding,
    StoreWriter,
    TokenStore,
    expand,
    line_and_document_ends,
    map_in_threads,
    open_store,
    split_lines,
    stored_tokens,
)
from jaxpt.text.words import Pairs, Vocabulary, WordSplitter, can_join, joined
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import write_json

WORDS = "words.txt"
COUNTS = "counts.int64"

_BLOCK_TOKENS = 1 << 21

_RUNS_PER_MERGE = 32
_ENTRIES_PER_READ = 1 << 14  # from each run, so a merge holds about half a million
_ENTRY = np.dtype([("key", np.int64), ("sum", np.float64)])


class WordStore(TokenStore):
    """A store of word ids. A line is a sentence. A blank line, record or file ends a document."""

    @functools.cached_property
    def words(self) -> list[str]:
        """The word of each store id."""
        return _read_words(self.folder)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return whole_array(self.folder / COUNTS)

    def vocabulary(self, min_count: int, max_words: int | None = None) -> Vocabulary:
        counts = self.counts
        kept = np.flatnonzero(counts >= max(min_count, 1))
        if not len(kept):
            raise UserError(
                f"The vocabulary is empty: no word occurs {min_count:,} times. The corpus has "
                f"{len(self):,} words, and the commonest occurs {counts.max():,} time(s). "
                "Give more text, or lower data.min_count."
            )
        return Vocabulary.by_count([self.words[i] for i in kept], counts[kept], max_words)

    def ids_in(self, vocabulary: Vocabulary) -> np.ndarray:
        """Each store id's id in the vocabulary, or -1."""
        if vocabulary not in self._ids:
            ids = map(vocabulary.index.get, self.words, itertools.repeat(-1))
            self._ids[vocabulary] = np.fromiter(ids, np.int32, len(self.words))
        return self._ids[vocabulary].copy()

    @functools.cached_property
    def _ids(self) -> weakref.WeakKeyDictionary[Vocabulary, np.ndarray]:
        return weakref.WeakKeyDictionary()


class PagedWordStore(WordStore, PagedStore):
    pass


def _opened(folder: Folder) -> WordStore:
    return open_store(folder, WordStore, PagedWordStore)


def splitter_for(corpus: Corpus, splitter: WordSplitter) -> WordSplitter:
    """With the case folding that suits the corpus's language."""
    folding = derived_value(
        "folding", corpus, lambda: splitter.for_language_of(corpus.texts()).folding
    )
    return dataclasses.replace(splitter, folding=folding)


def word_store(corpus: Corpus, splitter: WordSplitter) -> WordStore:
    """The cached store of the words that `splitter.split` gives for the corpus."""
    if splitter.phrases:
        earlier = dataclasses.replace(splitter, phrases=splitter.phrases[:-1])
        return join_pairs(word_store(corpus, earlier), splitter.phrases[-1])
    encoding = Encoding("words", splitter.to_bytes(), "int32", functools.partial(_split, splitter))
    return _opened(stored_tokens(corpus, encoding, WordWriter))


class Numbering:
    """Numbers words in the order in which it meets them."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self._ids: dict[str, int] = collections.defaultdict(itertools.count(len(known)).__next__)
        self._ids.update(zip(known, itertools.count()))

    def __len__(self) -> int:
        return len(self._ids)

    def ids_of(self, words: list[str]) -> np.ndarray:
        return np.fromiter(map(self._ids.__getitem__, words), np.int32, len(words))

    def words(self) -> list[str]:
        return list(self._ids)

    def stored(self) -> bytes:
        return _stored(self._ids)


class WordWriter(StoreWriter):
    """A store's writer that also numbers the words."""

    def __init__(self, folder: pathlib.Path) -> None:
        super().__init__(folder, "int32", [WORDS])
        self._numbering = Numbering(_read_words(folder))

    def ids_of(self, words: list[str]) -> np.ndarray:
        known = len(self._numbering)
        ids = self._numbering.ids_of(words)
        new = dict.fromkeys(words[i] for i in np.flatnonzero(ids >= known).tolist())
        self.write(WORDS, _stored(new))
        return ids

    def add(self, encoded: Encoded) -> None:
        super().add(encoded._replace(tokens=self.ids_of(encoded.words or [])[encoded.tokens]))

    def finish(self) -> None:
        counts = np.zeros(len(self._numbering), np.int64)
        for block in TokenStore(self.folder).blocks():
            counts += np.bincount(block, minlength=len(counts))
        (self.folder / COUNTS).write_bytes(counts.data)  # `tofile` may overlook a full disk


def _stored(words: Iterable[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def _read_words(folder: Folder) -> list[str]:
    return (folder / WORDS).read_bytes().decode().split("\n")[:-1]


def _split(splitter: WordSplitter, chunks: list[Chunk]) -> Encoded:
    """Arrow cuts the text at ASCII spaces, and the splitter sees each distinct piece once."""
    lines = pc.ascii_split_whitespace(split_lines(chunks))
    pieces = lines.values.dictionary_encode()
    words, indices, lengths = _words_of(splitter, pieces.dictionary)
    tokens, offsets = expand(pieces.indices.to_numpy(), indices, lengths)
    return Encoded(tokens, *line_and_document_ends(lines, offsets), words)


def _words_of(splitter: WordSplitter, pieces: pa.Array) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Words, the pieces' words end to end as indices into them, and how many each piece has."""
    is_plain = pc.ascii_is_alnum(pieces)  # one word under any rule, and most pieces are so
    plain = pieces.filter(is_plain).to_numpy(zero_copy_only=False).tolist()  # `to_pylist` is slower
    # A piece of Chinese may have millions of words, so only the distinct ones are kept as strings.
    others: dict[str, int] = collections.defaultdict(itertools.count(len(plain)).__next__)
    found, ends = array.array("i"), [0]
    for piece in pieces.filter(pc.invert(is_plain)).to_pylist():
        found.extend(map(others.__getitem__, splitter.cut(piece)))
        ends.append(len(found))

    is_other = ~is_plain.to_numpy(zero_copy_only=False)
    lengths = np.ones(len(pieces), np.int32)
    lengths[is_other] = np.diff(ends)
    in_other = np.repeat(is_other, lengths)
    indices = np.empty(len(in_other), np.int32)
    indices[in_other], indices[~in_other] = found, np.arange(len(plain))
    words = [*plain, *others]
    return list(map(splitter.fold, words)) if splitter.lowercase else words, indices, lengths


# Phrases, such as new_york. text/words.py gives the score.


class Phrase(NamedTuple):
    first: str
    second: str
    together: int
    score: float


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
    recipe = {"format": FORMAT, "words": store.fingerprint, **settings}
    file = derived_folder("phrases", recipe, build, store.folder) / "phrases.json"
    return [Phrase(*fields) for fields in json.loads(file.read_bytes())["phrases"]]


def _neighbours(store: WordStore, start: int) -> tuple[np.ndarray, np.ndarray]:
    """A block and the token after it; and a key for each two neighbours, -1 across a line's end."""
    stop = start + _BLOCK_TOKENS + 1
    tokens, lines = store.read(start, stop), store.lines_in(start, stop)
    keys = tokens[:-1].astype(np.int64) * len(store.words) + tokens[1:]
    return tokens, np.where(lines[:-1] == lines[1:], keys, -1)


def join_pairs(store: WordStore, pairs: Pairs) -> WordStore:
    """The store after one pass of `text.words.join_phrases`."""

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
                firsts = _non_overlapping(np.flatnonzero(keys[places] == neighbours))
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
    return _opened(derived_folder("words", recipe, build, store.folder))


def _non_overlapping(starts: np.ndarray) -> np.ndarray:
    """Of each chain of overlapping pairs, the first, the third and so on."""
    chain_starts = np.maximum.accumulate(np.where(np.diff(starts, prepend=-2) > 1, starts, 0))
    return starts[(starts - chain_starts) % 2 == 0]


# Sums by key, over more keys than memory holds: sorted runs on disk, merged a block at a time.


class Tally(NamedTuple):
    """A sum for each key."""

    keys: np.ndarray  # int64, strictly rising
    sums: np.ndarray  # float64


def sum_sorted(keys: np.ndarray, weights: np.ndarray) -> Tally:
    """Adds up the weights of equal keys, which must be sorted."""
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    return Tally(keys[starts], np.add.reduceat(weights, starts, dtype=np.float64))


def total(tallies: Iterable[Tally], scratch: pathlib.Path) -> Iterator[Tally]:
    """The sum of the tallies, in blocks of rising keys. Spills to nameless files in `scratch`."""
    levels: list[list[IO[bytes]]] = [[]]
    try:
        for tally in tallies:
            levels[0].append(_write_run([tally], scratch))
            for level, runs in enumerate(levels):
                if len(runs) == _RUNS_PER_MERGE:
                    if runs is levels[-1]:
                        levels.append([])
                    levels[level + 1].append(_write_run(_merge(runs), scratch))
                    while runs:
                        runs.pop().close()
        yield from _merge([run for runs in levels for run in runs])
    finally:
        for runs in levels:
            for run in runs:
                run.close()


def _write_run(tallies: Iterable[Tally], scratch: pathlib.Path) -> IO[bytes]:
    run = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
    for tally in tallies:
        run.write(np.rec.fromarrays(tally, _ENTRY).data)
    run.seek(0)
    return run


def _merge(runs: list[IO[bytes]]) -> Iterator[Tally]:
    def add_up(heads: list[np.ndarray]) -> Tally:
        keys, sums = (np.concatenate([head[field] for head in heads]) for field in ("key", "sum"))
        order = np.argsort(keys, kind="stable")  # a merge sort, which finds the runs
        return sum_sorted(keys[order], sums[order])

    return map_in_threads(add_up, _heads(runs))


def _heads(runs: list[IO[bytes]]) -> Iterator[list[np.ndarray]]:
    """Each run's next entries, up to a key that all unfinished runs have been read past."""
    while True:
        blocks = [
            np.frombuffer(run.read(_ENTRIES_PER_READ * _ENTRY.itemsize), _ENTRY) for run in runs
        ]
        if not any(map(len, blocks)):
            return
        limit = min(
            (block["key"][-1] for block in blocks if len(block) == _ENTRIES_PER_READ),
            default=np.iinfo(np.int64).max,
        )
        heads = [block[: np.searchsorted(block["key"], limit, "right")] for block in blocks]
        for run, block, head in zip(runs, blocks, heads, strict=True):
            run.seek(head.nbytes - block.nbytes, 1)
        yield heads
