"""Cuts text of any length into bounded chunks, at places where no tokenizer can tell.

A cut falls between a visible character and the white space after it. Words end there, GPT-2's
pre-tokenizer starts a new piece there, and a run of blank lines stays in one chunk.
"""

import re
from collections.abc import Iterable, Iterator

_LONGEST_WORD = 1 << 20
_LAST_SPACE = re.compile(r".*\S(?=[ \t\n])", re.DOTALL)
_NEXT_SPACE = re.compile(r"\S(?=[ \t\n])")
_LAST_PUNCTUATION = re.compile(r".*[^\W_](?=[,.!?;:，。、！？])", re.DOTALL)


def chunks(texts: Iterable[str], size: int) -> Iterator[str]:
    """The concatenation of the texts, in chunks of about `size` characters.

    After a million characters without a space, as in Chinese on one line, the cut falls before a
    punctuation mark instead, and failing that, anywhere.
    """
    rest = ""
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start > size and (stop := _cut(rest, start, size)):
            yield rest[start:stop]
            start = stop
        rest = rest[start:]
    if rest:
        yield rest


def _cut(text: str, start: int, size: int) -> int | None:
    """Where the chunk that begins at `start` ends, or None if that takes more text to say."""
    limit = start + max(size, _LONGEST_WORD)
    space = _LAST_SPACE.match(text, start, start + size) or _NEXT_SPACE.search(text, start, limit)
    if space:
        return space.end()
    if len(text) <= limit:
        return None
    punctuation = _LAST_PUNCTUATION.match(text, start, limit)
    return punctuation.end() if punctuation else limit
