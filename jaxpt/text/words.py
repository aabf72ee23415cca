"""Text to words, by a rule that a run stores and applies to downstream text too."""

import dataclasses
import functools
import re
import unicodedata

from jaxpt.core.errors import require_choice
from jaxpt.text.phrases import Pairs, Span, join_phrases
from jaxpt.text.stored import store_fields, stored_fields

RULES = ("split", "whitespace")
_FORMAT = 1

# Han and hiragana are written without spaces, so each character is a word.
_IDEOGRAPHS = (
    "\u3005-\u3007\u3041-\u309f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
_KATAKANA = "\u30a1-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"
# Soft hyphen, joiners, skin tones, tags and variation selectors: they behave as combining marks.
_JOINERS = "\u00ad\u200c\u200d\u2060\U0001f3fb-\U0001f3ff\U000e0020-\U000e01ef"
# Controls, zero-width spaces and direction marks: they behave as spaces.
_INVISIBLE = "\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff"


@functools.cache
def _pattern(rule: str) -> re.Pattern[str]:
    if rule == "whitespace":
        return re.compile(r"\S+", re.ASCII)
    # `\w` leaves out combining marks, and so would cut Hindi or Thai at every vowel.
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    mark = rf"(?:(?![\x00-\x7f])[{marks}{_JOINERS}])"  # the look-ahead only saves time
    letter = rf"[^\W{_IDEOGRAPHS}{_KATAKANA}]"
    return re.compile(
        rf"{letter}+(?:{mark}+{letter}*)*"
        rf"|[{_KATAKANA}]+(?:{mark}+[{_KATAKANA}]*)*"
        rf"|[^\s{_INVISIBLE}]{mark}*(?:(?<=\u200d)[^\w\s{_INVISIBLE}]{mark}*)*"  # joined emoji too
    )


@dataclasses.dataclass(frozen=True)
class WordSplitter:
    """Cuts text into words. No word holds ASCII white space, under either rule.

    `split`: a word is a run of letters, digits and underscores, with their combining marks. Every
    punctuation mark, symbol and ideograph stands alone.
    `whitespace`: a word is whatever lies between ASCII spaces, as in word2vec, GloVe and fastText.
    `phrases` then joins pairs of words, pass by pass.
    """

    rule: str = "split"
    lowercase: bool = True
    phrases: tuple[Pairs, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        require_choice("data.words", self.rule, RULES)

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
        return [word.lower() for word in words] if self.lowercase else words

    def _spans(self, text: str) -> list[Span]:
        return [match.span() for match in _pattern(self.rule).finditer(text)]

    def _with_phrases(self, text: str) -> list[tuple[str, Span]]:
        words = zip(self._words(text), self._spans(text), strict=True)
        return join_phrases(text, words, self.phrases)

    def to_bytes(self) -> bytes:
        phrases = [sorted(pairs) for pairs in self.phrases]
        return store_fields(_FORMAT, rule=self.rule, lowercase=self.lowercase, phrases=phrases)

    @classmethod
    def from_bytes(cls, content: bytes) -> "WordSplitter":
        with stored_fields(content, "word splitter", _FORMAT) as fields:
            phrases = tuple(frozenset((a, b) for a, b in pairs) for pairs in fields["phrases"])
            return cls(fields["rule"], fields["lowercase"], phrases)
