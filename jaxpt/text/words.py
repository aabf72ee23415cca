"""Word-level text: case folding, the splitter and its phrases, vocabularies, and n-gram hashing.

A run stores its splitter, and applies it to downstream text too.

Phrases such as `new_york` follow Mikolov et al. (2013), "Distributed Representations of Words and
Phrases and their Compositionality". In each pass, two neighbours a and b become one word if

    (count(a b) - min_count) * words in the corpus / (count(a) * count(b)) > threshold.

The paper leaves out the factor that makes the score independent of the corpus's size; its code
has it. A word that has just been joined starts no other pair in the same pass.
"""

import dataclasses
import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxpt.utils.errors import require_choice
from jaxpt.utils.files import store_fields, stored_fields

Pairs = frozenset[tuple[str, str]]  # what one pass joins
Span = tuple[int, int]

RULES = ("split", "whitespace")
FOLDINGS = ("unicode", "turkic", "lower")
_SPLITTER_FORMAT = _VOCABULARY_FORMAT = 1

# Han and hiragana are written without spaces, so each character is a word.
_IDEOGRAPHS = (
    "\u3005-\u3007\u3041-\u309f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
_KATAKANA = "\u30a1-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"
# Soft hyphen, joiners, skin tones, tags and variation selectors: they behave as combining marks.
_JOINERS = "\u00ad\u200c\u200d\u2060\U0001f3fb-\U0001f3ff\U000e0020-\U000e01ef"
# Controls, zero-width spaces and direction marks: they behave as spaces.
_INVISIBLE = "\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff"

_LETTERS = re.compile(r"\w+")
_TURKIC_LETTER = re.compile("[ıİğĞ]")
_FINAL_SIGMA = re.compile(r"(?<=[^\W\d_])σ(?![^\W\d_])")
_TURKIC_SAMPLE = 1 << 20  # characters

# fastText's hash of an n-gram.
_FNV_START = 2166136261
_FNV_PRIME = np.uint32(16777619)
_END_OF_LINE = "</s>"  # fastText's own token, which has no n-grams
_WORDS_AT_ONCE = 1 << 15

# Where a long text may be cut into chunks.
_LONGEST_WORD = 1 << 20
_LAST_SPACE = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)
_NEXT_SPACE = re.compile(r"\S(?=[ \t\n])")
_LAST_PUNCTUATION = re.compile(r".*[^\W_](?=[,.!?;:，。、！？])", re.DOTALL)


def fold_case(text: str, turkic: bool = False) -> str:
    """One lower-case spelling for all texts that differ only in case or in how accents are encoded.

    This is Unicode's canonical caseless matching, in NFC, so `Straße` and `STRASSE` are `strasse`.
    A sigma keeps its final form, and `İ` is `i`. `I` is `ı` if the language is `turkic`, or if the
    word has a letter that shows it to be; `ı` and `i` stay different letters.
    """
    if text.isascii() and not turkic:
        return text.lower()

    def dotless(word: re.Match[str]) -> str:
        return word[0].replace("I", "ı") if turkic or _TURKIC_LETTER.search(word[0]) else word[0]

    if "I" in (text := unicodedata.normalize("NFC", text)):
        text = _LETTERS.sub(dotless, text)
    folded = unicodedata.normalize("NFD", text).casefold().replace("i\u0307", "i")
    return _FINAL_SIGMA.sub("ς", unicodedata.normalize("NFC", folded))


def is_turkic(texts: Iterable[str]) -> bool:
    """Whether some texts, or a vocabulary, have the two i's of Turkish and Azerbaijani.

    There, about a third of all i's are `ı` or `İ`. Elsewhere only a few names have them.
    """
    own = shared = characters = 0
    for text in texts:
        own += text.count("ı") + text.count("İ")
        shared += text.count("i") + text.count("I")
        if (characters := characters + len(text)) >= _TURKIC_SAMPLE:
            break
    return 4 * own > shared


@dataclasses.dataclass(frozen=True)
class WordSplitter:
    """Cuts text into words. No word holds ASCII white space, under either rule.

    `split`: a word is a run of letters, digits and underscores, with their combining marks. Every
    punctuation mark, symbol and ideograph stands alone.
    `whitespace`: a word is whatever lies between ASCII spaces, as in word2vec, GloVe and fastText.
    `phrases` then joins pairs of words, pass by pass.

    `folding` is how case is ignored: always with `lowercase`, and otherwise only by a task that
    misses a word. `unicode` and `turkic` are `fold_case`, and `lower` is `str.lower`.
    """

    rule: str = "split"
    lowercase: bool = True
    phrases: tuple[Pairs, ...] = dataclasses.field(default=(), repr=False)
    folding: str = "unicode"

    def __post_init__(self) -> None:
        require_choice("data.words", self.rule, RULES)
        require_choice("The case folding", self.folding, FOLDINGS)

    def for_language_of(self, texts: Iterable[str]) -> "WordSplitter":
        """The splitter with the case folding that suits some texts, or a vocabulary."""
        return dataclasses.replace(self, folding="turkic" if is_turkic(texts) else "unicode")

    def fold(self, word: str) -> str:
        if self.folding == "lower":
            return word.lower()
        return fold_case(word, self.folding == "turkic")

    def cased(self, word: str) -> str:
        """A word as `split` would spell it."""
        return self.fold(word) if self.lowercase else word

    def index(self, words: Sequence[str]) -> dict[str, int]:
        """Each word's place. Other tools lower-case without folding: `strasse` finds `straße`."""
        index = {word: i for i, word in enumerate(words)}
        for i, word in enumerate(words):
            if not word.isascii() and word == word.lower():
                index.setdefault(self.fold(word), i)
        return index

    def cut(self, text: str) -> Iterator[str]:
        """The words as they are written, one at a time: before case folding and phrases."""
        return map(re.Match.group, _pattern(self.rule).finditer(text))

    def split(self, text: str) -> list[str]:
        if self.phrases:
            return [word for word, _ in self._with_phrases(text)]
        return self._words(text)

    def spans(self, text: str) -> list[Span]:
        """Where each word of `split` starts and stops in the text."""
        if self.phrases:
            return [span for _, span in self._with_phrases(text)]
        return self._spans(text)

    def _words(self, text: str) -> list[str]:
        words = _pattern(self.rule).findall(text)
        return list(map(self.fold, words)) if self.lowercase else words

    def _spans(self, text: str) -> list[Span]:
        return [match.span() for match in _pattern(self.rule).finditer(text)]

    def _with_phrases(self, text: str) -> list[tuple[str, Span]]:
        words = zip(self._words(text), self._spans(text), strict=True)
        return join_phrases(text, words, self.phrases)

    def to_bytes(self) -> bytes:
        phrases = [sorted(pairs) for pairs in self.phrases]
        return store_fields(_SPLITTER_FORMAT, **vars(self) | {"phrases": phrases})

    @classmethod
    def from_bytes(cls, content: bytes) -> "WordSplitter":
        with stored_fields(content, "word splitter", _SPLITTER_FORMAT) as fields:
            phrases = tuple(frozenset((a, b) for a, b in pairs) for pairs in fields["phrases"])
            return cls(fields["rule"], fields["lowercase"], phrases, fields.get("folding", "lower"))


@functools.cache
def _pattern(rule: str) -> re.Pattern[str]:
    if rule == "whitespace":
        return re.compile(r"\S+", re.ASCII)
    # `\w` leaves out combining marks, and so would cut Hindi or Thai at every vowel.
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    # The look-ahead, for ASCII and Han, only saves time.
    mark = rf"(?:(?![\x00-\x7f\u3400-\u9fff])[{marks}{_JOINERS}])"
    letter = rf"[^\W{_IDEOGRAPHS}{_KATAKANA}]"
    return re.compile(
        rf"{letter}+(?:{mark}+{letter}*)*"
        rf"|[{_KATAKANA}]+(?:{mark}+[{_KATAKANA}]*)*"
        rf"|[^\s{_INVISIBLE}]{mark}*(?:(?<=\u200d)[^\w\s{_INVISIBLE}]{mark}*)*"  # joined emoji too
    )


def can_join(word: str) -> bool:
    """Whether a word may be part of a phrase. Punctuation may not."""
    return any(map(str.isalnum, word))


def joined(first: str, second: str) -> str:
    return f"{first}_{second}"


def join_phrases(
    text: str, words: Iterable[tuple[str, Span]], passes: Sequence[Pairs]
) -> list[tuple[str, Span]]:
    """A text's words and their spans after the passes. No phrase crosses the end of a line."""
    result = list(words)
    for pairs in passes:
        before, result, is_free = result, [], False
        for word, (start, stop) in before:
            if is_free and (result[-1][0], word) in pairs:
                last, (last_start, last_stop) = result[-1]
                if not {"\n", "\r"}.intersection(text[last_stop:start]):
                    result[-1], is_free = (joined(last, word), (last_start, stop)), False
                    continue
            result.append((word, (start, stop)))
            is_free = True
    return result


class Vocabulary:
    """Words and their counts. A word's id is its index in `words`."""

    def __init__(self, words: Sequence[str], counts: np.ndarray) -> None:
        self.words = list(words)
        self.counts = np.asarray(counts, np.int64)
        if self.counts.shape != (len(self.words),):
            raise ValueError(f"{len(self.words)} words have {self.counts.size} counts")

    @classmethod
    def by_count(
        cls, words: Sequence[str], counts: np.ndarray, max_words: int | None = None
    ) -> "Vocabulary":
        """Sorts by falling count, then by code point, so that the text's order does not matter."""
        order = np.array(sorted(range(len(words)), key=words.__getitem__), np.int64)
        order = order[np.argsort(-counts[order], kind="stable")][:max_words]
        return cls([words[i] for i in order], counts[order])

    def for_splitter(self, splitter: WordSplitter) -> "Vocabulary":
        """The same words, whose `index` also finds them as the splitter spells them."""
        vocabulary = Vocabulary(self.words, self.counts)
        if splitter.lowercase:
            vocabulary.index = splitter.index(self.words)
        return vocabulary

    def __len__(self) -> int:
        return len(self.words)

    @functools.cached_property
    def index(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words)}

    def to_bytes(self) -> bytes:
        return store_fields(_VOCABULARY_FORMAT, words=self.words, counts=self.counts.tolist())

    @classmethod
    def from_bytes(cls, content: bytes) -> "Vocabulary":
        with stored_fields(content, "vocabulary", _VOCABULARY_FORMAT) as fields:
            return cls(**fields)


def dummy_words(count: int) -> list[str]:
    """A made-up vocabulary, for planning a run without its data: a, b, ..., z, aa, ab, ..."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
    return list(map("".join, itertools.islice(itertools.chain.from_iterable(spellings), count)))


@dataclasses.dataclass(frozen=True)
class NgramHasher:
    """Hashes the runs of `min_length` to `max_length` characters in `<word>`."""

    min_length: int
    max_length: int
    buckets: int

    def buckets_of(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """(ids, offsets): the buckets of word i are `ids[offsets[i] : offsets[i + 1]]`.

        They come by start and then by length, and a bucket that is hit twice is listed twice.
        """
        ids = [np.zeros(0, np.int32)]
        counts = np.zeros(len(words) + 1, np.int64)
        if self.buckets and max(self.min_length, 1) <= self.max_length:
            for start in range(0, len(words), _WORDS_AT_ONCE):
                stop = start + _WORDS_AT_ONCE
                hashes, counts[start + 1 : stop + 1] = self._hashes(words[start:stop])
                ids.append((hashes % np.uint32(self.buckets)).astype(np.int32))
        return np.concatenate(ids), np.cumsum(counts)

    def _hashes(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """All the n-grams' 32-bit FNV-1a hashes, and how many each word has."""
        marked = [f"<{word}>".encode(errors="surrogateescape") for word in words]
        text = np.frombuffer(b"".join(marked), np.int8)
        signed = text.astype(np.uint32)  # the original extends each byte's sign
        first_bytes = np.flatnonzero(text.view(np.uint8) & 0xC0 != 0x80)
        widths = np.diff(first_bytes, append=len(text))

        word_ends = np.searchsorted(first_bytes, np.cumsum([len(word) for word in marked]))
        word_lengths = np.diff(word_ends, prepend=0)
        word_starts = word_ends - word_lengths
        room = np.repeat(word_ends, word_lengths) - np.arange(len(first_bytes))

        # Every character starts an n-gram, and all of them grow by one character at a time.
        lengths = np.arange(1, min(self.max_length, word_lengths.max()) + 1)
        hashes = np.empty((len(first_bytes), len(lengths)), np.uint32)
        running = np.full(len(first_bytes), _FNV_START, np.uint32)
        for length in lengths:
            growing, byte = np.flatnonzero(room >= length), 0
            while len(growing):
                added = growing + length - 1
                running[growing] = (
                    running[growing] ^ signed[first_bytes[added] + byte]
                ) * _FNV_PRIME
                byte += 1
                growing = growing[widths[added] > byte]
            hashes[:, length - 1] = running

        kept = (lengths >= self.min_length) & (lengths <= room[:, None])
        kept[word_starts, 0] = kept[word_ends - 1, 0] = False  # a lone < or >
        kept[np.repeat([word == _END_OF_LINE for word in words], word_lengths)] = False
        return hashes[kept], np.add.reduceat(kept.sum(axis=1), word_starts)


def chunks(texts: Iterable[str], size: int) -> Iterator[str]:
    """The concatenation of the texts, in chunks of about `size` characters.

    A cut falls between a visible character and the white space after it, so it changes no
    tokenizer's output: words end there, and GPT-2's pre-tokenizer starts a new piece there. A run
    of blank lines stays in one chunk.

    After a million characters without a space, as in Chinese on one line, the cut falls before a
    punctuation mark instead, and failing that, anywhere.
    """
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > size and (stop := _chunk_end(rest, start, size)):
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if rest:
        yield rest


def _chunk_end(text: str, start: int, size: int) -> int | None:
    """Where the chunk that begins at `start` ends, or None if more text is needed to tell."""
    limit = start + max(size, _LONGEST_WORD)
    space = _LAST_SPACE.match(text, start, start + size) or _NEXT_SPACE.search(text, start, limit)
    if space:
        return space.end()
    if len(text) <= limit:
        return None
    punctuation = _LAST_PUNCTUATION.match(text, start, limit)
    return punctuation.end() if punctuation else limit
