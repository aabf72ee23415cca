"""A translator's vocabulary, of subwords or of words. Both give plain text back."""

import abc
import collections
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpt.encoder import Text, Tokens, joined_spans
from jaxpt.method import Assets
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.words import Vocabulary, WordSplitter
from jaxpt.utils.files import store_fields, stored_fields

_FORMAT = 1
_BPE_FILE, _WORDS_FILE = "tokenizer.json", "pieces.json"
_END, _UNKNOWN = "</s>", "⁇"
_JOINER = "\b"  # no word has a control character


class Pieces(abc.ABC):
    """Sentences to ids and back. Any run of white space counts as one space."""

    kind: str
    vocab_size: int
    end: int  # closes every sentence, and also opens the decoder's input

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Each sentence's ids, with the end."""
        return [[*ids, self.end] for ids in self._encode([line.split() for line in sentences])]

    def decode(self, ids: Iterable[int]) -> str:
        """One line of text."""
        return " ".join(self._decode(ids).split())

    def label(self, token: int) -> str:
        return _END if token == self.end else self.decode([token])

    def units(self, text: Text) -> Tokens:
        if isinstance(text, str):
            found = list(re.finditer(r"\S+", text))
            words, places = [match[0] for match in found], [match.span() for match in found]
        else:
            words, places = list(text), joined_spans(text)
        rows = np.array(self._align(words), np.int32).reshape(-1, 4)
        starts = np.array(places, np.int32).reshape(-1, 2)[rows[:, 1], :1]
        return Tokens(rows[:, 0], starts + rows[:, 2:], rows[:, 1])

    @abc.abstractmethod
    def _encode(self, sentences: list[list[str]]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def _align(self, words: list[str]) -> list[tuple[int, int, int, int]]:
        """Per piece: its id, its word, and where in the word it starts and stops."""

    @abc.abstractmethod
    def to_assets(self) -> Assets: ...

    @staticmethod
    def from_assets(assets: Assets) -> "Pieces":
        if _WORDS_FILE not in assets:
            return Subwords(ByteBpe.from_bytes(assets.get(_BPE_FILE, b"")))
        with stored_fields(assets[_WORDS_FILE], "vocabulary", _FORMAT) as fields:
            return Words(fields["words"])


class Subwords(Pieces):
    """Byte-level BPE. A space goes before every word, so that the first is spelt like the rest."""

    kind = "bpe"

    def __init__(self, bpe: ByteBpe) -> None:
        self._bpe = bpe
        self.vocab_size, self.end = bpe.vocab_size, bpe.end_of_text

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "Subwords":
        return cls(ByteBpe.train((_spaced(line.split()) for line in sentences), vocab_size))

    def _encode(self, sentences: list[list[str]]) -> list[list[int]]:
        return self._bpe.encode_batch([_spaced(words) for words in sentences])

    def _decode(self, ids: Iterable[int]) -> str:
        return self._bpe.decode(ids)

    def _align(self, words: list[str]) -> list[tuple[int, int, int, int]]:
        encoding = self._bpe.aligned([f" {word}" for word in words])
        pieces = zip(encoding.ids, encoding.word_ids, encoding.offsets, strict=True)
        return [(i, word or 0, max(start - 1, 0), stop - 1) for i, word, (start, stop) in pieces]

    def to_assets(self) -> Assets:
        return {_BPE_FILE: self._bpe.to_bytes()}


def _spaced(words: list[str]) -> str:
    return " ".join(["", *words])


class Words(Pieces):
    """Words and punctuation, with their case. Punctuation remembers which neighbours it touches."""

    kind = "words"

    def __init__(self, words: Sequence[str]) -> None:
        self._words, self._ids = list(words), {word: i for i, word in enumerate(words)}
        self.vocab_size, self.end, self._unknown = len(words), self._ids[_END], self._ids[_UNKNOWN]

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "Words":
        """The commonest words. Those seen once are left out, so that the unknown word is learnt."""
        counts = collections.Counter[str]()
        for word, count in collections.Counter(w for s in sentences for w in s.split()).items():
            for piece, _, _ in _cut(word):
                counts[piece] += count
        kept = {word: count for word, count in counts.items() if count > 1 and word != _UNKNOWN}
        common = Vocabulary.by_count(list(kept), np.array(list(kept.values())), vocab_size - 2)
        return cls([_END, _UNKNOWN, *common.words])

    def _encode(self, sentences: list[list[str]]) -> list[list[int]]:
        return [[piece[0] for piece in self._align(words)] for words in sentences]

    def _decode(self, ids: Iterable[int]) -> str:
        return re.sub(f" ?{_JOINER} ?", "", " ".join(self._words[i] for i in ids))

    def _align(self, words: list[str]) -> list[tuple[int, int, int, int]]:
        return [
            (self._ids.get(piece, self._unknown), index, start, stop)
            for index, word in enumerate(words)
            for piece, start, stop in _cut(word) or [(_UNKNOWN, 0, len(word))]
        ]

    def to_assets(self) -> Assets:
        return {_WORDS_FILE: store_fields(_FORMAT, words=self._words)}


def _cut(word: str) -> list[tuple[str, int, int]]:
    """What lies between two spaces, as pieces with their spans. Joiners go on the punctuation."""
    spans = WordSplitter().spans(word)
    pieces = [word[start:stop] for start, stop in spans]
    is_word = [piece[0].isalnum() for piece in pieces]
    for left, right in itertools.pairwise(range(len(pieces))):
        if is_word[right] and not is_word[left]:
            pieces[left] += _JOINER
        else:
            pieces[right] = _JOINER + pieces[right]
    return [(piece, *span) for piece, span in zip(pieces, spans, strict=True)]
