"""Words and sentences for metrics and taggers, also in scripts that put no spaces between words.

There each character, with its combining marks, counts as a word. That needs no dictionary, so a
score is the same on every machine.
"""

from collections.abc import Iterable, Sequence

import regex

WORD_RULE = "between white space; in Chinese, Japanese, Thai and the like, each character"

# Line_Break=SA is Thai, Lao, Khmer, Myanmar and the Tai scripts.
_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ーｰ\p{Line_Break=SA}\p{Tibetan}\p{Yi}"
# Korean has spaces, but particles join the word before them. KorQuAD too compares characters.
_BY_CHARACTER = regex.compile(rf"(?=[{_SCRIPTS}\p{{Hangul}}])\X")
_UNSPACED = regex.compile(rf"(?=[{_SCRIPTS}])\X")
_HAN = regex.compile(r"\p{Han}")
_OTHER_LETTER = regex.compile(r"[^\P{L}A-Za-z]")
_THE = regex.compile(r"\b[Tt]he\b")
_AFTER_A_SENTENCE = regex.compile(
    r"""(?<=[.!?]["”»]?)\s+(?=["“«¿¡]?[\p{Lu}\p{Lo}])"""
    r"|(?<=[。！？।॥؟۔።။។][”」』]?)(?![”」』！？])|\n"
)
_GAP = regex.compile(rf"(?<=[{_SCRIPTS}]\p{{M}}*)\s+(?=[{_SCRIPTS}])")
_MAX_WORD_LENGTH = 4  # characters, on average, in an unspaced script
_WIDE_PUNCTUATION = regex.compile(r"[，。、；：！？（）《》〈〉「」『』【】]")
# Punctuation leaves the edges of a word. Only a line's last full stop does: others may abbreviate.
_CLOSING = r""")"”»\]"""
_PLAIN_WORD = regex.compile(
    rf"""[("“„«¿¡\[](?=\S*\w)|\S+?(?=[{_CLOSING},;:!?،؛؟।]*(?:\s|$|\.[{_CLOSING}]*$))"""
)
# Fewer words than this in another script are names and quotations, which change no rule.
_MIN_FRACTION = 0.2


def metric_words(text: str) -> list[str]:
    """What lies between white space, with each character of an unspaced script or Korean apart."""
    return _BY_CHARACTER.sub(r" \g<0> ", text).split()


def count_words(text: str) -> int:
    """The words between white space or, in a text of an unspaced script, its characters."""
    if not text.isascii():
        spaced, characters = _UNSPACED.subn(r" \g<0> ", text)
        if characters and characters >= _MIN_FRACTION * (count := len(spaced.split())):
            return count
    return len(text.split())


def join_words(words: Sequence[str]) -> str:
    """The words with spaces between them, except beside a character of an unspaced script."""
    return regex.sub(rf"(?<=[{_SCRIPTS}]) | (?=[{_SCRIPTS}])", "", " ".join(words))


def split_sentences(text: str) -> list[str]:
    return [one for one in _AFTER_A_SENTENCE.split(text) if regex.search(r"\w", one)]


def bleu_tokenizer(references: Iterable[str]) -> str:
    """The name of sacreBLEU's tokenizer for the references' script."""
    text = " ".join(references)
    enough, han = _MIN_FRACTION * len(metric_words(text)), len(_HAN.findall(text))
    if len(_BY_CHARACTER.findall(text)) - han > enough:
        return "char"
    return "zh" if han > enough else "13a"


def is_english(texts: Iterable[str]) -> bool:
    """Whether scripts that were written for English suit the texts.

    They do unless other letters than its 26 are over 2% of the text, and commoner than "the".
    """
    text = " ".join(texts)
    return len(_OTHER_LETTER.findall(text)) <= max(0.02 * len(text), len(_THE.findall(text)))


def plain_words(sentence: str) -> list[str]:
    """A sentence's words as tagging corpora cut them, with punctuation apart. None is lost.

    An unspaced script is cut into characters, unless the writer has put spaces between its words.
    """
    gaps = len(_GAP.findall(sentence))
    if not gaps or len(_UNSPACED.findall(sentence)) > _MAX_WORD_LENGTH * (gaps + 1):
        sentence = _UNSPACED.sub(r" \g<0> ", sentence)
    return _PLAIN_WORD.findall(_WIDE_PUNCTUATION.sub(r" \g<0> ", sentence).strip())
