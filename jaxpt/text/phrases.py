"""Phrases such as `new_york` (Mikolov et al., 2013, "Distributed Representations of Words and
Phrases and their Compositionality"). In each pass, two neighbours a and b become one word if

    (count(a b) - min_count) * words in the corpus / (count(a) * count(b)) > threshold.

The paper leaves out the factor that makes the score independent of the corpus's size; its code
has it. A word that has just been joined starts no other pair in the same pass.
"""

from collections.abc import Iterable, Sequence

Pairs = frozenset[tuple[str, str]]  # what one pass joins
Span = tuple[int, int]


def can_join(word: str) -> bool:
    """Punctuation is never part of a phrase."""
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
