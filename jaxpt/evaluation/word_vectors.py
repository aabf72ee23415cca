"""Evaluates word embeddings on analogies and similarity, and finds a word's nearest uses.

An analogy asks: a is to b as c is to which word?

    3CosAdd: argmax over d of cos(d, b) - cos(d, a) + cos(d, c)
    3CosMul: argmax over d of s(d, b) s(d, c) / (s(d, a) + 1e-6), where s = (1 + cos) / 2

The answer is never a, b or c. Mikolov et al. (2013), "Efficient Estimation of Word
Representations in Vector Space"; Levy and Goldberg (2014), "Linguistic Regularities in Sparse
and Explicit Word Representations".
"""

import functools
import heapq
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxpt.data.catalogue import check_size, locate
from jaxpt.data.word_sets import read_analogies, read_rated_pairs
from jaxpt.models import Result, WordVectors, unit_length
from jaxpt.text.words import WordSplitter, fold_case, is_turkic
from jaxpt.utils.console import progress, warn
from jaxpt.utils.errors import UserError, require_choice
from jaxpt.utils.spool import in_groups

if TYPE_CHECKING:  # JAX is imported late, so that a mistyped option is reported at once
    import jax

    from jaxpt.encoder import Encoder

CASE_RULE = "ignored; the commonest variant gives the vector"

_SCORES_AT_ONCE = 1 << 23

_SPLITTER = WordSplitter("split", lowercase=False)
_CONTEXT_CHARACTERS, _SHOWN_CHARACTERS = 400, 60  # on each side of a use
_USES_PER_CALL = 256


def analogy(
    model: WordVectors,
    *,
    data: str = "google-analogies",
    limit: int | None = None,
    objective: str = "3cosadd",
    restrict_vocab: int = 30_000,
) -> Result:
    """Accuracy on the questions whose four words are among the commonest `restrict_vocab`.

    `overall_accuracy` counts the other questions as wrong, and so compares across vocabularies.
    A `restrict_vocab` of 0 searches every word. `objective` is 3cosadd or 3cosmul.
    """
    objective = objective.lower()
    require_choice("objective", objective, ("3cosadd", "3cosmul"))
    if restrict_vocab < 0:
        raise UserError(f"restrict_vocab cannot be {restrict_vocab}. Give 0 to search every word.")
    questions = read_analogies(locate(data))
    check_size(data, len(questions))
    questions = questions[:limit]
    searched = _by_frequency(model)[: restrict_vocab or None]
    words = [model.words[row] for row in searched]
    index = CaselessIndex(words, _is_turkic(model))
    rows = np.stack([index.rows(question.words) for question in questions])
    scored = rows.min(axis=1) >= 0
    correct = np.zeros(len(questions), bool)
    if scored.any():
        answers = _answer(model.vectors[searched], index.rows(words), rows[scored], objective)
        correct[scored] = answers == rows[scored, 3]
    else:
        warn(f"No question in {data} has all four words among the {len(words):,} searched.")

    def tally(chosen: np.ndarray) -> dict[str, Any]:
        asked, answered, right = (int(x[chosen].sum()) for x in (chosen, scored, correct))
        return {
            "accuracy": right / answered if answered else None,
            "coverage": answered / asked if asked else None,
            "examples": answered,
            "questions": asked,
        }

    sections = np.array([question.section for question in questions])
    syntactic = np.char.startswith(sections, "gram")
    totals = {"": np.ones_like(scored), "semantic_": ~syntactic, "syntactic_": syntactic}
    return {
        "task": "analogy",
        "protocol": {
            "data": str(data),
            "questions": len(questions),
            "objective": objective,
            "words_searched": len(words),
            "case": CASE_RULE,
            "unknown_words": "skipped",
            "known_words": _known_fraction([q.words for q in questions], rows >= 0),
            "known_questions": float(scored.mean()),
        },
        "examples": int(scored.sum()),
        "metrics": {
            **{
                prefix + name: tally(chosen)[name]
                for prefix, chosen in totals.items()
                for name in ("accuracy", "coverage")
            },
            "overall_accuracy": float(correct.mean()),
        },
        "sections": [
            {"section": name, **tally(sections == name)}
            for name in dict.fromkeys(sections.tolist())
        ],
    }


def _by_frequency(model: WordVectors) -> np.ndarray:
    """The rows, commonest word first. After `init`, new words follow the old however common."""
    counts = getattr(model, "counts", None)
    return np.arange(len(model)) if counts is None else np.argsort(-counts, kind="stable")


def _answer(
    vectors: np.ndarray, commonest_variant: np.ndarray, questions: np.ndarray, objective: str
) -> np.ndarray:
    """Per question, the row of the best answer's commonest case variant."""
    import jax

    best = jax.jit(_best_answers, static_argnames="objective")
    table, variants = jax.device_put((unit_length(vectors), commonest_variant))
    size = int(np.clip(_SCORES_AT_ONCE // len(vectors), 64, 1024))
    padded = np.pad(questions[:, :3], ((0, -len(questions) % size), (0, 0)))
    answers = []
    with progress("Answering analogies", len(padded)) as bar:
        for batch in padded.reshape(-1, size, 3):
            answers.append(np.asarray(best(table, variants, batch, objective)))
            bar.advance(size)
    return np.concatenate(answers)[: len(questions)]


def _best_answers(
    table: "jax.Array", variants: "jax.Array", questions: "jax.Array", objective: str
) -> "jax.Array":
    """Shapes: table (vocab, dim), variants (vocab,), questions (batch, 3), result (batch,)."""
    import jax.numpy as jnp

    def cosines(queries: "jax.Array") -> "jax.Array":
        return jnp.einsum("qd,vd->qv", queries, table, precision="highest")

    a, b, c = questions.T
    if objective == "3cosadd":
        scores = cosines(table[b] - table[a] + table[c])
    else:
        to_a, to_b, to_c = ((1 + cosines(table[word])) / 2 for word in (a, b, c))
        scores = to_b * to_c / (to_a + 1e-6)
    asked = (variants == a[:, None]) | (variants == b[:, None]) | (variants == c[:, None])
    return variants[jnp.where(asked, -jnp.inf, scores).argmax(axis=1)]


def similarity(
    model: WordVectors,
    *,
    data: str = "wordsim353",
    limit: int | None = None,
    compose_unknown: bool = False,
) -> Result:
    """Rank correlation on the pairs whose words are both in the vocabulary.

    With `compose_unknown`, a model with n-grams also scores the pairs that have unseen words.
    """
    from scipy.stats import spearmanr

    pairs = read_rated_pairs(locate(data))
    check_size(data, len(pairs))
    pairs = pairs[:limit]
    index = CaselessIndex(model.words, _is_turkic(model))

    def vector(word: str) -> np.ndarray | None:
        (row,) = index.rows([word])
        if row >= 0:
            return model.vectors[row]
        composed = model.get(word) if compose_unknown else None
        return composed if composed is not None and composed.any() else None

    cosines, ratings = [], []
    for pair in pairs:
        first, second = vector(pair.first), vector(pair.second)
        if first is not None and second is not None:
            cosines.append(float(unit_length(first) @ unit_length(second)))
            ratings.append(pair.rating)

    known = np.stack([index.rows(pair[:2]) for pair in pairs]) >= 0
    rankable = len(set(cosines)) > 1 and len(set(ratings)) > 1
    if not rankable:
        warn(
            f"The model knows {len(ratings):,} of the {len(pairs):,} pairs in {data}. "
            "A correlation needs at least two, with different ratings and cosines."
        )
    return {
        "task": "similarity",
        "protocol": {
            "data": str(data),
            "pairs": len(pairs),
            "case": CASE_RULE,
            "unknown_words": "composed where possible" if compose_unknown else "skipped",
            "known_words": _known_fraction([pair[:2] for pair in pairs], known),
            "known_pairs": float(known.all(axis=1).mean()),
        },
        "examples": len(ratings),
        "metrics": {
            "spearman": float(spearmanr(ratings, cosines).statistic) if rankable else None,
            "coverage": len(ratings) / len(pairs),
        },
    }


def _known_fraction(items: Sequence[Sequence[str]], is_known: np.ndarray) -> float:
    """Of the distinct words in the items. `is_known` has the items' shape."""
    words = map(fold_case, itertools.chain.from_iterable(items))
    return statistics.fmean(dict(zip(words, is_known.ravel().tolist(), strict=True)).values())


class CaselessIndex:
    """Finds the row of a word's commonest case variant."""

    def __init__(self, words: Sequence[str], turkic: bool = False) -> None:
        self._fold = functools.partial(fold_case, turkic=turkic)
        self._rows = {self._fold(words[row]): row for row in reversed(range(len(words)))}

    def rows(self, words: Iterable[str]) -> np.ndarray:
        """The row of each word, or -1."""
        return np.array([self._rows.get(self._fold(word), -1) for word in words], np.int32)


def _is_turkic(model: WordVectors) -> bool:
    """Whether `I` is the capital of `ı`. A run decided that from its corpus."""
    folding = getattr(getattr(model, "splitter", None), "folding", "lower")
    return is_turkic(model.words) if folding == "lower" else folding == "turkic"


# The uses of a word in context, for contextual encoders.


class Use(NamedTuple):
    """One occurrence of a word, with the text around it."""

    line: int  # from 1
    before: str
    word: str
    after: str

    def excerpt(self) -> str:
        before = (
            "..." + self.before[-_SHOWN_CHARACTERS:]
            if len(self.before) > _SHOWN_CHARACTERS
            else self.before
        )
        after = (
            self.after[:_SHOWN_CHARACTERS] + "..."
            if len(self.after) > _SHOWN_CHARACTERS
            else self.after
        )
        return " ".join(f"{before}[{self.word}]{after}".split())


def nearest_uses(
    model: "Encoder", word: str, context: str, lines: Iterable[str], topn: int, layer: int = -1
) -> list[tuple[float, Use]]:
    """The uses in the lines that are nearest to the first in the context, with their cosines."""
    if isinstance(model, WordVectors):
        raise UserError(
            "Word vectors are the same in every context. Use a contextual encoder, such as ELMo."
        )
    count = model.as_encoder()[0].layer_count
    if not -count <= layer < count:
        raise UserError(f"The model has layers 0 to {count - 1}, and no layer {layer}.")
    asked = next(uses_of(word, [context]), None) if _SPLITTER.split(word) else None
    if asked is None:
        raise UserError(f"{word!r} is not a word of the context. Give a sentence that holds it.")
    (query,) = _unit_vectors(model, [asked], layer)

    uses = uses_of(word, lines)
    nearest: list[tuple[float, Use]] = []
    with progress("Comparing uses") as bar:
        for group in in_groups(uses, _USES_PER_CALL):
            found = zip((_unit_vectors(model, group, layer) @ query).tolist(), group, strict=True)
            nearest = heapq.nlargest(topn, [*nearest, *found], key=lambda pair: pair[0])
            bar.advance(len(group))
    return nearest


def uses_of(word: str, lines: Iterable[str]) -> Iterator[Use]:
    """Each place where the word or phrase occurs whole, in any case."""
    splitter = WordSplitter().for_language_of([word])
    wanted = splitter.split(word)
    for number, line in enumerate(lines, 1):
        if wanted[0].casefold() not in splitter.fold(line).casefold():
            continue  # most lines need no splitting
        words, spans = splitter.split(line), splitter.spans(line)
        for first, found in enumerate(words):
            if found == wanted[0] and words[first : first + len(wanted)] == wanted:
                start, stop = spans[first][0], spans[first + len(wanted) - 1][1]
                before = line[max(start - _CONTEXT_CHARACTERS, 0) : start]
                yield Use(number, before, line[start:stop], line[stop : stop + _CONTEXT_CHARACTERS])


def _unit_vectors(model: "Encoder", uses: Sequence[Use], layer: int) -> np.ndarray:
    """The unit vector of each use. That of a phrase comes from the mean of its words."""
    split = [[_SPLITTER.split(part) for part in (u.before, u.word, u.after)] for u in uses]
    embedded = model.embed([[*before, *word, *after] for before, word, after in split])
    vectors = [
        states[layer, len(before) : len(before) + len(word)].mean(0)
        for states, (before, word, _) in zip(embedded, split, strict=True)
    ]
    return unit_length(np.stack(vectors))
