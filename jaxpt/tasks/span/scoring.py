"""Exact match and F1, as SQuAD 1.1 defines them (Rajpurkar et al., 2016)."""

import collections
import re
import string
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def _f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    shared = (collections.Counter(truth) & collections.Counter(predicted)).total()
    return shared and 2 * shared / (len(truth) + len(predicted))


def answer_scores(truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
    """Means over questions. A prediction is scored by whichever of its answers suits it best."""
    exact = f1 = 0.0
    for answers, prediction in zip(truth, predicted, strict=True):
        right, words = [_words(answer) for answer in answers], _words(prediction)
        exact += words in right
        f1 += max(_f1(answer, words) for answer in right)
    return {"exact_match": exact / len(truth), "f1": f1 / len(truth)}
