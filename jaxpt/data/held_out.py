"""Splits a run's text into what it trains on and what it is scored on, by content.

No line of the validation text, or of the data of `eval.tasks`, is trained on. Without `data.valid`,
the passages with the lowest keys are held out, whatever the seed and the tokenizer.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxpt.data import catalogue, tfds
from jaxpt.data.corpus import Corpus, Source, fingerprints, part_digests
from jaxpt.data.passages import Excerpt, Lines, keys_and_sizes
from jaxpt.data.seen import A_TRAINING_FILE, Seen, is_among
from jaxpt.utils.console import notice_once
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import files_with_prefix

_CHARACTERS_PER_EXAMPLE = 1024  # what `data.valid_limit` counts, so that no tokenizer changes it
_MAX_KEYS = 1 << 17
_SPARE = 4  # times the wanted text is looked at, as some of it cannot be held out
_COMMON = 4  # a line with this many times the usual number of copies is boilerplate

_NO_LINES = np.zeros(0, np.int64)


def held_out_source(source: Any) -> Any:
    """Where held-out data is asked for, a set's bare name means its validation split."""
    if isinstance(source, list | tuple):
        return [held_out_source(one) for one in source]
    if not isinstance(source, str):
        return source
    is_named = catalogue.is_named(source) and source in catalogue.CATALOGUE
    if is_named and files_with_prefix(source):
        return source  # the user's own parallel text
    if tfds.lacks_split(catalogue.expanded(source)):
        return f"{source}:validation"
    splits = [s.partition(".")[0] for s in catalogue.CATALOGUE[source].splits] if is_named else []
    if "train" not in splits or set(splits) == {"train"}:
        return source
    if "valid" not in splits:
        raise UserError(
            f"{source} has no validation split. Name one of its splits, as in {source}:"
            f"{splits[-1]}."
        )
    return f"{source}:valid"


def are_published_splits(train: Any, held_out: Any) -> bool:
    """Whether these are two splits of one named set, which stay as their authors made them."""
    if not (catalogue.is_named(train) and catalogue.is_named(held_out)):
        return tfds.are_whole_splits(str(train), str(held_out))
    if train.partition(":")[0] != held_out.partition(":")[0]:
        return False
    with contextlib.suppress(UserError):  # parallel text has a file for each language
        return fingerprints(train) != fingerprints(held_out)
    return (train.partition(":")[2] or "train") != (held_out.partition(":")[2] or "valid")


def evaluated_sources(config: Any) -> list[Any]:
    """The data that the entries of `eval.tasks` name."""
    entries = (entry for entry in config.eval.tasks if hasattr(entry, "get"))
    return [entry.get("data") for entry in entries if entry.get("data")]


def file_digests_of(sources: Iterable[Any]) -> dict[str, str]:
    """The digests of the files of some sources. One that only a task can open has none."""
    found: dict[str, str] = {}
    for source in sources:
        with contextlib.suppress(UserError):
            is_prefix = isinstance(source, str) and not os.path.exists(source)
            found |= fingerprints((is_prefix and files_with_prefix(source)) or source)
    return found


def all_in_training(valid: Any, train: Any) -> UserError:
    return UserError(
        f"data.valid ({valid}) holds all of data.train ({train}), so nothing is left to train "
        "on. Give other data for validation, or leave data.valid out."
    )


def seen_by_init(valid: Any) -> UserError:
    return UserError(
        f"init was trained on data.valid ({valid}), so it is not held out. Give other data for "
        "validation. To follow the score on this data, name it in eval.tasks."
    )


NOTHING_UNSEEN = (
    "init was trained on all of this data, so none of it can be held out. For a validation score, "
    "give data.valid=FILE."
)


class Corpora:
    """A run's `train` and `valid` text. `valid` is None if there is none."""

    def __init__(self, config: Any, seen: Seen) -> None:
        """`seen` is what the run's `init` was trained on."""
        data = self._data = config.data
        self.train = whole = Corpus(data.train, data.text_field)
        self.valid = Corpus(data.valid, data.text_field) if data.valid else None
        self._lines: Lines | None = None
        self._spans: np.ndarray | None = None
        tests = _readable(evaluated_sources(config), data)
        fraction, limit = data.get("valid_share"), data.get("valid_limit")
        if data.get("hold_out") == "by_seed" or (fraction is None and not (self.valid or tests)):
            return
        self._limit = limit * _CHARACTERS_PER_EXAMPLE if limit else np.inf
        self._lines = lines = Lines(whole)
        self._barred, self._passages = np.zeros(0, np.uint64), _NO_LINES

        if self.valid:
            own = Lines(self.valid)
            if not (are_published_splits(data.train, data.valid) or self._bar(own, "data.valid")):
                raise all_in_training(self.valid.name, whole.name)
            self.valid = self._unseen(self.valid, own, seen)
        for test in tests:  # if it is all of the training text, its score says so
            self._bar(Lines(test), test.name)
        if fraction and not self.valid:
            self._hold_out(whole, min(fraction * lines.characters, self._limit), seen)
        if len(removed := self._copies(self._barred)):
            edges = np.r_[0, lines.spans(removed).ravel(), lines.characters].reshape(-1, 2)
            self._spans = edges[edges[:, 0] < edges[:, 1]]
            self.train = Excerpt(whole, self._spans, lines.part_starts)

    def mixed(self, sources: Iterable[Source]) -> list[Corpus]:
        """The training text of each entry of `data.train`."""
        corpora, first = [], 0
        for source in sources:
            corpus = Corpus(source, self._data.text_field)
            if self._lines and self._spans is not None:
                starts = self._lines.part_starts[first : first + len(corpus.parts) + 1]
                spans = np.clip(self._spans, starts[0], starts[-1])
                corpus = Excerpt(corpus, spans[spans[:, 0] < spans[:, 1]], starts)
            corpora.append(corpus)
            first += len(corpus.parts)
        return corpora

    def valid_bytes(self) -> int | None:
        """The size of the validation text, if all of it is scored."""
        if self.valid is None or self._lines is None:
            return None
        return sum(len(text.encode()) for text in self.valid.texts())

    def trained_on(self) -> Seen | None:
        if (lines := self._lines) is None:
            return None

        def keys() -> Iterable[np.ndarray]:
            held_out = np.sort(lines.passage_keys[self._passages])
            yield lines.passage_keys[~is_among(lines.passage_keys, held_out)]
            for block in lines.blocks():
                yield lines.keys[block][~is_among(lines.keys[block], self._barred)]

        return Seen.of(keys(), _MAX_KEYS)

    def _copies(self, keys: np.ndarray) -> np.ndarray:
        """The lines of `data.train` that have one of these sorted keys."""
        lines = self._lines
        assert lines
        found = (block[is_among(lines.keys[block], keys)] for block in lines.blocks())
        return np.concatenate([_NO_LINES, *found]) if len(keys) else _NO_LINES

    def _bar(self, other: Lines, name: str) -> bool:
        """Keeps another text's lines out of training, unless that would leave next to nothing."""
        lines = self._lines
        assert lines
        barred = np.union1d(self._barred, other.keys)
        copies = self._copies(barred)
        # Short lines may be left over where a copy of the same text is cut into other files.
        if lines.sizes(copies).sum() > 0.99 * lines.characters:
            return False
        if count := len(copies) - len(self._copies(self._barred)):
            notice_once(f"{count:,} line(s) of data.train are in {name}, and are not trained on.")
        self._barred = barred
        return True

    def _unseen(self, valid: Corpus, lines: Lines, seen: Seen) -> Corpus:
        """The start of `data.valid`, without the lines that `init` was trained on."""
        every = np.arange(len(lines.keys))
        is_mostly_seen = seen.fraction(lines.keys, lines.sizes(every)) > 0.5
        if is_mostly_seen or seen.unkeyed_files.intersection(part_digests(valid.parts)):
            raise seen_by_init(valid.name)
        kept = every[~seen.holds(lines.keys)]
        if left_out := len(every) - len(kept):
            notice_once(f"init was trained on {left_out:,} line(s) of data.valid: not scored.")
        kept = kept[lines.sizes(kept).cumsum() - lines.sizes(kept) < self._limit]
        is_whole = len(kept) == len(every)
        return valid if is_whole else Excerpt(valid, lines.spans(kept), lines.part_starts)

    def _hold_out(self, whole: Corpus, wanted: float, seen: Seen) -> None:
        """Takes the lowest passages, until they and their copies have `wanted` characters."""
        lines = self._lines
        assert lines
        stops = lines.passage_stops()
        sizes = np.diff(stops, prepend=0)
        is_unfit = seen.suspects(lines.passage_keys)
        if seen.unkeyed_files:
            is_file_seen = np.isin(part_digests(whole.parts), list(seen.unkeyed_files))
            in_file = is_file_seen[np.searchsorted(lines.part_starts[1:], stops)]
            is_unfit |= np.isin(lines.passage_keys, lines.passage_keys[in_file])
        _, passages = np.unique(lines.passage_keys, return_index=True)
        passages = passages[~is_unfit[passages]]
        passages = passages[sizes[passages].cumsum() - sizes[passages] < _SPARE * wanted]

        chosen = lines.lines_of(passages)
        keys = lines.keys[chosen]
        chosen = chosen[~(seen.holds(keys) | is_among(keys, self._barred))]
        if not len(chosen):
            if seen.files:
                notice_once(NOTHING_UNSEEN)
            return
        keys, firsts, kinds = np.unique(lines.keys[chosen], return_index=True, return_inverse=True)
        copies = self._copies(keys)
        groups = np.searchsorted(keys, lines.keys[copies])
        counts, costs = np.bincount(groups), np.bincount(groups, lines.sizes(copies))
        is_rare = (counts <= _COMMON * np.median(counts))[kinds]
        is_first = is_rare & (firsts[kinds] == np.arange(len(chosen)))
        cost = np.where(is_first, costs[kinds], 0)
        is_taken = is_rare & (cost.cumsum() - cost < wanted)
        barred = np.union1d(self._barred, lines.keys[chosen[is_taken]])
        if len(self._copies(barred)) == len(lines.keys):
            return  # the text is one line
        chosen = np.sort(chosen[is_taken])
        owners = np.searchsorted(lines.passage_ends, chosen, "right")
        breaks = lines.ends[chosen[:-1][np.diff(owners) > 0]].tolist()
        self._barred, self._passages = barred, np.unique(owners)
        self.valid = Excerpt(whole, lines.spans(chosen), lines.part_starts, breaks)


def _readable(sources: Iterable[Any], data: Any) -> list[Corpus]:
    corpora = []
    for source in sources:
        with contextlib.suppress(UserError):  # a task's own kind of file is no corpus
            if not are_published_splits(data.train, source):
                corpora.append(Corpus(source, data.text_field))
    return corpora


def text_overlap(
    history: Mapping[str, Seen], corpus: Corpus, documents: Iterable[str] | None = None
) -> str | None:
    """For a protocol: how much of a corpus, or of some of it, a model was trained on."""
    if (seen := history.get("text")) is None:
        return None
    if seen.unkeyed_files.intersection(part_digests(corpus.parts)):
        return A_TRAINING_FILE
    fraction = seen.fraction(*keys_and_sizes(documents or corpus.documents()))
    return f"{fraction:.1%} of the text" if fraction >= 0.001 else None
