"""A translator's tokenizers, of subwords or of words. Both decode back to plain text."""

import abc
import collections
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxpt.text import hf_settings
from jaxpt.text.bpe import ByteBpe
from jaxpt.text.words import Vocabulary, WordSplitter
from jaxpt.utils.files import store_fields, stored_fields

_FORMAT = 1
_WORDS_FILE = "pieces.json"
FILES = (*hf_settings.FILES, _WORDS_FILE)
_END, _UNKNOWN = "</s>", "⁇"
_JOINER = "\b"  # no word has a control character


class ReversibleTokenizer(abc.ABC):
    """Sentences to ids and back. Any run of white space counts as one space."""

    kind: str
    vocab_size: int
    end: int  # closes every sentence, and also opens the decoder's input

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Each sentence's ids, with the end-of-sentence token."""
        return [[*ids, self.end] for ids in self._encode([line.split() for line in sentences])]

    def decode(self, ids: Iterable[int]) -> str:
        """One line of text."""
        return " ".join(self._decode(ids).split())

    def label(self, token: int) -> str:
        """How a token is shown, as in a plot of attention."""
        return _END if token == self.end else self.decode([token])

    @abc.abstractmethod
    def align(self, words: Sequence[str]) -> list[tuple[int, int, int, int]]:
        """Per token: its id, its word's index, and where in the word it starts and stops."""

    @abc.abstractmethod
    def _encode(self, sentences: list[list[str]]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _decode(self, ids: Iterable[int]) -> str: ...

    @abc.abstractmethod
    def to_assets(self) -> dict[str, bytes]: ...

    @staticmethod
    def from_assets(assets: Mapping[str, bytes]) -> "ReversibleTokenizer":
        if _WORDS_FILE not in assets:
            return BpeTokenizer(ByteBpe.from_assets(assets))
        with stored_fields(assets[_WORDS_FILE], "vocabulary", _FORMAT) as fields:
            return WordTokenizer(fields["words"])


class BpeTokenizer(ReversibleTokenizer):
    """Byte-level BPE. A space goes before every word, so that the first is spelt like the rest."""

    kind = "bpe"

    def __init__(self, bpe: ByteBpe) -> None:
        self._bpe = bpe
        self.vocab_size, self.end = bpe.vocab_size, bpe.end_of_text

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "BpeTokenizer":
        return cls(ByteBpe.train((_spaced(line.split()) for line in sentences), vocab_size))

    def _encode(self, sentences: list[list[str]]) -> list[list[int]]:
        return self._bpe.encode_batch([_spaced(words) for words in sentences])

    def _decode(self, ids: Iterable[int]) -> str:
        return self._bpe.decode(ids)

    def align(self, words: Sequence[str]) -> list[tuple[int, int, int, int]]:
        (rows,) = self._bpe.align_split([[f" {word}" for word in words]])
        return [(i, word, max(start - 1, 0), stop - 1) for i, word, start, stop in rows.tolist()]

    def to_assets(self) -> dict[str, bytes]:
        return self._bpe.to_assets()


def _spaced(words: list[str]) -> str:
    return " ".join(["", *words])


class WordTokenizer(ReversibleTokenizer):
    """Words and punctuation, with their case. Punctuation remembers which neighbours it touches."""

    kind = "words"

    def __init__(self, words: Sequence[str]) -> None:
        self._words, self._ids = list(words), {word: i for i, word in enumerate(words)}
        self.vocab_size, self.end, self._unknown = len(words), self._ids[_END], self._ids[_UNKNOWN]

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "WordTokenizer":
        """The commonest words. Those seen once are left out, so the unknown token is trained."""
        counts = collections.Counter[str]()
        for word, count in collections.Counter(w for s in sentences for w in s.split()).items():
            for token, _, _ in _split_punctuation(word):
                counts[token] += count
        kept = {word: count for word, count in counts.items() if count > 1 and word != _UNKNOWN}
        common = Vocabulary.by_count(list(kept), np.array(list(kept.values())), vocab_size - 2)
        return cls([_END, _UNKNOWN, *common.words])

    def _encode(self, sentences: list[list[str]]) -> list[list[int]]:
        return [[token[0] for token in self.align(words)] for words in sentences]

    def _decode(self, ids: Iterable[int]) -> str:
        return re.sub(f" ?{_JOINER} ?", "", " ".join(self._words[i] for i in ids))

    def align(self, words: Sequence[str]) -> list[tuple[int, int, int, int]]:
        return [
            (self._ids.get(token, self._unknown), index, start, stop)
            for index, word in enumerate(words)
            for token, start, stop in _split_punctuation(word) or [(_UNKNOWN, 0, len(word))]
        ]

    def to_assets(self) -> dict[str, bytes]:
        return {_WORDS_FILE: store_fields(_FORMAT, words=self._words)}


def _split_punctuation(word: str) -> list[tuple[str, int, int]]:
    """The tokens of the text between two spaces, with their spans. Punctuation gets the joiners."""
    spans = WordSplitter().spans(word)
    tokens = [word[start:stop] for start, stop in spans]
    is_word = [token[0].isalnum() for token in tokens]
    for left, right in itertools.pairwise(range(len(tokens))):
        if is_word[right] and not is_word[left]:
            tokens[left] += _JOINER
        else:
            tokens[right] = _JOINER + tokens[right]
    return [(token, *span) for token, span in zip(tokens, spans, strict=True)]
