"""ROUGE F1 (Lin, 2004), over lower-cased words and without stemming."""

import collections
import re
from collections.abc import Sequence

Words = Sequence[str]


def rouge(summary: Sequence[str], reference: Sequence[str]) -> dict[str, float]:
    """Both are lists of sentences. `rougeL` is the summary-level one, also called ROUGE-Lsum."""
    ours, theirs = (
        [re.findall(r"[^\W_]+", s.lower()) for s in text] for text in (summary, reference)
    )
    our_words, their_words = ([w for sentence in text for w in sentence] for text in (ours, theirs))
    scores = {}
    for n in (1, 2):
        a, b = _ngrams(our_words, n), _ngrams(their_words, n)
        scores[f"rouge{n}"] = _f1((a & b).total(), a.total() + b.total())
    matched = collections.Counter(
        sentence[at]
        for sentence in theirs
        for at in {at for other in ours for at in _common_subsequence(sentence, other)}
    )
    hits = (matched & collections.Counter(our_words)).total()
    scores["rougeL"] = _f1(hits, len(our_words) + len(their_words))
    return scores


def _f1(hits: int, both_sizes: int) -> float:
    return 2 * hits / max(both_sizes, 1)


def _ngrams(words: Words, n: int) -> collections.Counter[tuple[str, ...]]:
    return collections.Counter(tuple(words[at : at + n]) for at in range(len(words) - n + 1))


def _common_subsequence(a: Words, b: Words) -> list[int]:
    """The positions in `a` of a longest one."""
    longest = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i, x in enumerate(a, 1):
        above, row = longest[i - 1], longest[i]
        for j, y in enumerate(b, 1):
            row[j] = above[j - 1] + 1 if x == y else max(above[j], row[j - 1])
    positions, i, j = [], len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            positions.append(i)
        elif longest[i][j - 1] > longest[i - 1][j]:
            j -= 1
        else:
            i -= 1
    return positions
