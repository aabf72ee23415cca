"""Exact match and F1 of short answers, as SQuAD scores them (Rajpurkar et al., 2016 and 2018)."""

import collections
import dataclasses
import re
import string
from collections.abc import Sequence

import numpy as np
import regex

from jaxpt.text.scripts import WORD_RULE, is_english, metric_words
from jaxpt.text.words import fold_case, is_turkic

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION = regex.compile(r"\p{P}")
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


@dataclasses.dataclass(frozen=True)
class AnswerScorer:
    """English is normalised exactly as the official scripts do it.

    Those leave `。` and `«` in a word, take a Chinese sentence for one word, and drop the "A" of
    "维生素A". So other languages lose all punctuation but no articles, and are cut
    by `metric_words`.
    """

    english: bool = True
    turkic: bool = False

    @classmethod
    def of(cls, texts: Sequence[str]) -> "AnswerScorer":
        """The scorer for the language of some passages or right answers."""
        return cls(is_english(texts), is_turkic(texts))

    @property
    def description(self) -> str:
        if self.english:
            return "SQuAD's: between white space, without case, ASCII punctuation or articles"
        return f"{WORD_RULE}; without case or punctuation"

    def words(self, answer: str) -> list[str]:
        if self.english:
            return _ARTICLES.sub(" ", answer.lower().translate(_ASCII_PUNCTUATION)).split()
        folded = fold_case(answer, self.turkic).translate(_ASCII_PUNCTUATION)
        return metric_words(_PUNCTUATION.sub("", folded))

    def compare(self, prediction: str, answers: Sequence[str]) -> tuple[float, float]:
        """Exact match and F1, each with the answer that suits the prediction best."""
        right, words = [self.words(answer) for answer in answers], self.words(prediction)
        return float(words in right), max(_f1(answer, words) for answer in right)

    def squad(self, truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
        """SQuAD 1.1's scores."""
        pairs = zip(predicted, truth, strict=True)
        exact, f1 = np.mean([self.compare(*pair) for pair in pairs], axis=0).tolist()
        return {"exact_match": exact, "f1": f1}

    def squad2(self, truth: Sequence[Sequence[str]], predicted: Sequence[str]) -> dict[str, float]:
        """SQuAD 2.0's scores. A question without answers is answered rightly by an empty text."""
        rows = []
        for prediction, answers in zip(predicted, truth, strict=True):
            exact, f1 = self.compare(prediction, [a for a in answers if self.words(a)] or [""])
            rows.append((exact, max(exact, f1)))  # two empty answers have an F1 of 1
        scores, has_answer = np.array(rows), np.array([len(answers) > 0 for answers in truth])
        means = {"exact_match": scores[:, 0].mean(), "f1": scores[:, 1].mean()}
        if has_answer.any():
            means["has_answer_exact_match"], means["has_answer_f1"] = scores[has_answer].mean(0)
        if not has_answer.all():
            means["no_answer_accuracy"] = scores[~has_answer, 0].mean()
        return {name: float(value) for name, value in means.items()}


def _f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    shared = (collections.Counter(truth) & collections.Counter(predicted)).total()
    return shared and 2 * shared / (len(truth) + len(predicted))
