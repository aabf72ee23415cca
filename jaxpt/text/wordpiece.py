"""BERT's WordPiece, on top of the `tokenizers` library.

Text is cleaned, lower-cased and stripped of accents if the vocabulary is uncased, and split at
white space, punctuation and CJK characters. Each word is then cut into the longest pieces that
match, from the left; all but the first begin with `##`. A word that cannot be cut is `[UNK]`.

Training (Schuster and Nakajima, 2012) starts from single characters, and repeatedly merges the
pair of neighbours with the highest

    count(ab) / (count(a) count(b))

That score alone prefers the rarest pairs, and would fill the vocabulary before it has made "the".
So a pair must also reach a minimum count, the floor, which falls whenever no such pair is left.
Encoding needs no history of merges, so the vocabulary is the pieces that are most used at the end.
"""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import (
    Encoding,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from jaxpt.text.subwords import SubwordTokenizer
from jaxpt.text.words import dummy_words
from jaxpt.utils.console import progress
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import PathLike, as_path, read_json

SPECIAL_TOKENS = PAD, UNKNOWN, START, SEPARATOR, MASK = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"
CONTINUATION = "##"
LONGEST_WORD = 100  # characters; a longer word is unknown

# The names in transformers' tokenizer_config.json of the normaliser's settings.
_CONFIG_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKENIZER_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")

SMALLEST_VOCABULARY = 64
_MAX_WORDS = 1 << 20  # distinct ones; past that, the rarest are forgotten
_CHARACTERS_AT_ONCE = 1 << 26
_FLOOR_STEP = 0.8

Pair = tuple[int, int]


class WordPiece(SubwordTokenizer):
    """Text to ids. No text gives a special token: a literal `[SEP]` is three ordinary pieces."""

    transformers_class = "BertTokenizer"

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (
            isinstance(tokenizer.model, models.WordPiece)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        ):
            raise ValueError("it is not BERT's kind of WordPiece")
        ids = tokenizer.get_vocab()
        if missing := [token for token in SPECIAL_TOKENS if token not in ids]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        self.special_ids: list[int] = [ids[token] for token in SPECIAL_TOKENS]
        self.pad, self.unknown, self.start, self.separator, self.mask = self.special_ids
        super().__init__(tokenizer)
        self.pieces = [UNKNOWN] * self.vocab_size  # a vocabulary with repeats leaves gaps
        for piece, index in ids.items():
            self.pieces[index] = piece

        tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
        tokenizer.encode_special_tokens = True  # which means: as plain text
        tokenizer.decoder = decoders.WordPiece()
        tokenizer.post_processor = processors.BertProcessing(  # for other readers of the file
            (SEPARATOR, self.separator), (START, self.start)
        )

    @classmethod
    def from_pieces(cls, pieces: Sequence[str], *, lowercase: bool) -> "WordPiece":
        return cls(_assemble(pieces, lowercase))

    @classmethod
    def from_folder(cls, path: PathLike) -> "WordPiece":
        """Reads tokenizer.json or vocab.txt, and tokenizer_config.json if there is one."""
        whole, vocab, config = (
            as_path(path) / name
            for name in ("tokenizer.json", "vocab.txt", "tokenizer_config.json")
        )
        if not (whole.exists() or vocab.exists()):
            raise UserError(
                f"{path} holds no WordPiece tokenizer. Give a folder with tokenizer.json or "
                "vocab.txt."
            )
        settings = read_json(config) if config.exists() else {}
        try:
            if whole.exists():
                tokenizer = Tokenizer.from_buffer(whole.read_bytes())
            else:
                tokenizer = _from_vocabulary_file(vocab.read_bytes(), settings)
            if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
                for key in _CONFIG_KEYS.keys() & settings.keys():
                    setattr(tokenizer.normalizer, _CONFIG_KEYS[key], settings[key])
            return cls(tokenizer)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"Cannot use the tokenizer in {path}: {error}. Give one of the BERT family."
            ) from None

    def settings(self) -> dict[str, Any]:
        """The normaliser's settings, under their names in tokenizer_config.json."""
        return {key: getattr(self._tokenizer.normalizer, own) for key, own in _CONFIG_KEYS.items()}

    @property
    def lowercase(self) -> bool:
        return self._tokenizer.normalizer.lowercase

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def align(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Per text, a row for each piece: its id, its word, and its start and end in the text."""
        return list(map(_alignment, self._call(self._tokenizer.encode_batch, list(texts))))

    def align_words(self, sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Like `align`, of words joined by spaces. A word with nothing visible is `[UNK]`."""
        encodings = self._call(
            self._tokenizer.encode_batch, list(map(list, sentences)), is_pretokenized=True
        )
        aligned = []
        for words, rows in zip(sentences, map(_alignment, encodings), strict=True):
            sizes = np.fromiter(map(len, words), np.int32, len(words))
            for word in np.flatnonzero(np.bincount(rows[:, 1], minlength=len(words)) == 0):
                place = np.searchsorted(rows[:, 1], word)
                rows = np.insert(rows, place, [self.unknown, int(word), 0, sizes[word]], axis=0)
            rows[:, 2:] += (np.cumsum(sizes + 1) - sizes - 1)[rows[:, 1], None]
            aligned.append(rows)
        return aligned


def dummy_wordpiece(size: int) -> WordPiece:
    """A made-up vocabulary of this size, for planning a run without its data."""
    return WordPiece.from_pieces(
        [*SPECIAL_TOKENS, *dummy_words(size - len(SPECIAL_TOKENS))], lowercase=True
    )


def _alignment(encoding: Encoding) -> np.ndarray:
    columns = np.array([encoding.ids, encoding.word_ids], np.int32).T
    return np.hstack([columns, np.array(encoding.offsets, np.int32).reshape(-1, 2)])


def _assemble(pieces: Sequence[str], lowercase: bool) -> Tokenizer:
    ids = {piece: index for index, piece in enumerate(pieces)}
    model = models.WordPiece(ids, unk_token=UNKNOWN, max_input_chars_per_word=LONGEST_WORD)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _from_vocabulary_file(content: bytes, settings: Mapping[str, Any]) -> Tokenizer:
    kind = settings.get("tokenizer_class") or _TOKENIZER_CLASSES[0]
    if kind.removesuffix("Fast") not in _TOKENIZER_CLASSES:
        raise ValueError(f"it is a {kind}")
    # Not `splitlines`, which also cuts at characters that some vocabularies hold.
    pieces = content.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    # The file does not say whether it is cased, but only a cased one has capitals.
    return _assemble(pieces, lowercase=not any(p.isascii() and p.istitle() for p in pieces))


def train_wordpiece(texts: Iterable[str], vocab_size: int, *, lowercase: bool) -> WordPiece:
    """Trains a vocabulary. It is smaller than asked if the texts run out of pairs to merge."""
    if vocab_size < SMALLEST_VOCABULARY:
        raise UserError(
            f"A WordPiece vocabulary needs at least {SMALLEST_VOCABULARY} entries, for its special "
            f"tokens and an alphabet, not {vocab_size}."
        )
    words = count_words(texts, lowercase)
    if not words:
        raise UserError("The text has no words to learn a vocabulary from. Give one that does.")
    room = vocab_size - len(SPECIAL_TOKENS)
    merger = Merger(words)
    # Rare characters may not crowd out every longer piece.
    alphabet = merger.commonest(range(len(merger.pieces)))[: room * 3 // 4]
    characters, room = len(merger.pieces), room - len(alphabet)

    # At this floor, whole words alone would take half of the room.
    counts = sorted(words.values(), reverse=True)
    floor = counts[room // 2] if room // 2 < len(counts) else 1
    with progress("Learning the vocabulary") as bar:
        while True:
            merger.set_floor(floor)
            while merger.merge_best():
                bar.advance(1, "merges")
            if floor == 1 or sum(n >= floor for n in merger.counts[characters:]) >= room:
                break
            floor = max(int(floor * _FLOOR_STEP), 1)
    merged = merger.commonest(range(characters, len(merger.pieces)))[:room]
    return WordPiece.from_pieces([*SPECIAL_TOKENS, *sorted(alphabet), *merged], lowercase=lowercase)


def count_words(texts: Iterable[str], lowercase: bool) -> Mapping[str, int]:
    """Counts the words that the tokenizer will see. Each distinct string is normalised once."""
    normalise = normalizers.BertNormalizer(lowercase=lowercase).normalize_str
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words: collections.Counter[str] = collections.Counter()
    remaining = iter(texts)
    with progress("Counting words") as bar:
        while runs := _count_runs(remaining):
            for run, count in runs.items():
                if run.isascii() and run.isalnum():
                    words[run.lower() if lowercase else run] += count
                else:
                    for word, _ in split(normalise(run)):
                        words[word] += count
            if len(words) > _MAX_WORDS:
                words = collections.Counter(dict(words.most_common(_MAX_WORDS)))
            bar.advance(runs.total())
    return {word: count for word, count in words.items() if len(word) <= LONGEST_WORD}


def _count_runs(texts: Iterable[str]) -> collections.Counter[str]:
    """Counts what lies between spaces, in the next stretch of the texts."""
    runs: collections.Counter[str] = collections.Counter()
    characters = 0
    for text in texts:
        runs.update(text.split())
        characters += len(text)
        if runs and characters > _CHARACTERS_AT_ONCE:
            break
    return runs


class Merger:
    """Words as lists of pieces, with counts that each merge updates only where it applies.

    A merge changes the score of every pair that shares a piece with it, which would swamp a heap.
    Instead the pairs above the floor are rows of a table, which NumPy scores afresh.
    """

    def __init__(self, words: Mapping[str, int]) -> None:
        spelt = [[word[0], *(CONTINUATION + c for c in word[1:])] for word in words]
        self.pieces = sorted(set(itertools.chain.from_iterable(spelt)))
        self._ids = {piece: index for index, piece in enumerate(self.pieces)}
        self._words = [[self._ids[piece] for piece in word] for word in spelt]
        self._frequencies = list(words.values())

        self._pair_counts: dict[Pair, int] = collections.defaultdict(int)
        self._users: dict[Pair, list[int]] = collections.defaultdict(list)  # some no longer are
        for index, (word, count) in enumerate(zip(self._words, self._frequencies, strict=True)):
            for pair in itertools.pairwise(word):
                self._pair_counts[pair] += count
                self._users[pair].append(index)
        ids = np.fromiter(itertools.chain.from_iterable(self._words), np.int64)
        uses = np.repeat(self._frequencies, list(map(len, self._words)))
        self._counts = np.bincount(ids, uses, len(self.pieces) + len(ids))  # room for any merges
        self.set_floor(1)

    @property
    def counts(self) -> np.ndarray:
        return self._counts[: len(self.pieces)]

    def commonest(self, ids: Iterable[int]) -> list[str]:
        """The pieces of these ids, most used first. Ties stay in the given order."""
        return [self.pieces[i] for i in sorted(ids, key=lambda i: -self._counts[i])]

    def set_floor(self, floor: int) -> None:
        self._floor = floor
        self._rows: dict[Pair, int] = {}
        self._table = np.zeros((3, 64), np.int64)  # left piece, right piece, count
        for pair in list(self._pair_counts):
            self._update_row(pair)

    def merge_best(self) -> str | None:
        """Merges the best pair that reaches the floor, if any, and returns the new piece.

        Ties go to the oldest pieces.
        """
        if not self._rows:
            return None
        left, right, together = self._table[:, : len(self._rows)]
        scores = together / (self._counts[left] * self._counts[right])
        tied = np.flatnonzero(scores == scores.max())
        best = tied[(left[tied] << 32 | right[tied]).argmin()]
        return self._merge(int(left[best]), int(right[best]))

    def _merge(self, first: int, second: int) -> str:
        piece = self.pieces[first] + self.pieces[second].removeprefix(CONTINUATION)
        made = self._ids.setdefault(piece, len(self.pieces))
        if made == len(self.pieces):
            self.pieces.append(piece)

        changes: dict[Pair, int] = collections.defaultdict(int)
        uses = 0
        for index in self._users.pop((first, second)):
            word, count, place = self._words[index], self._frequencies[index], 0
            while place < len(word) - 1:
                if word[place] == first and word[place + 1] == second:
                    word[place : place + 2] = [made]
                    uses += count
                    if place > 0:
                        changes[word[place - 1], first] -= count
                        changes[word[place - 1], made] += count
                        self._users[word[place - 1], made].append(index)
                    if place < len(word) - 1:
                        changes[second, word[place + 1]] -= count
                        changes[made, word[place + 1]] += count
                        self._users[made, word[place + 1]].append(index)
                place += 1
        changes[first, second] -= uses
        for changed, change in ((first, -uses), (second, -uses), (made, uses)):
            self._counts[changed] += change
        for pair, change in changes.items():
            self._pair_counts[pair] += change
            self._update_row(pair)
        return piece

    def _update_row(self, pair: Pair) -> None:
        count = self._pair_counts[pair]
        if count >= self._floor:
            row = self._rows.setdefault(pair, len(self._rows))
            if row == self._table.shape[1]:
                self._table = np.tile(self._table, 2)
            self._table[:, row] = *pair, count
        elif pair in self._rows:  # the last row takes its place
            row, last = self._rows.pop(pair), len(self._rows)
            if row < last:
                self._table[:, row] = self._table[:, last]
                self._rows[tuple(self._table[:2, row].tolist())] = row
        if not count:
            del self._pair_counts[pair]
            self._users.pop(pair, None)
