"""Word analogies: a is to b as c is to which word?

    3CosAdd: argmax over d of cos(d, b) - cos(d, a) + cos(d, c)
    3CosMul: argmax over d of s(d, b) s(d, c) / (s(d, a) + 1e-6), where s = (1 + cos) / 2

The answer is never a, b or c. Mikolov et al. (2013), "Efficient Estimation of Word
Representations in Vector Space"; Levy and Goldberg (2014), "Linguistic Regularities in Sparse
and Explicit Word Representations".
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.progress import progress, warn
from jaxpt.core.word_vectors import WordVectors, unit_length
from jaxpt.data.catalogue import check_size, locate
from jaxpt.evaluation.result import Result
from jaxpt.evaluation.word_sets import CASE_RULE, CaselessIndex, read_analogies

_SCORES_AT_ONCE = 1 << 23


def analogy(
    model: WordVectors,
    *,
    data: str = "google-analogies",
    limit: int | None = None,
    objective: str = "3cosadd",
    restrict_vocab: int = 30_000,
) -> Result:
    """Accuracy on the questions whose four words are among the commonest `restrict_vocab`.

    A `restrict_vocab` of 0 searches every word. `objective` is 3cosadd or 3cosmul.
    """
    objective = objective.lower()
    require_choice("objective", objective, ("3cosadd", "3cosmul"))
    if restrict_vocab < 0:
        raise UserError(f"restrict_vocab cannot be {restrict_vocab}. Give 0 to search every word.")
    questions = read_analogies(locate(data))
    check_size(data, len(questions))
    questions = questions[:limit]
    words = model.words[: restrict_vocab or None]
    index = CaselessIndex(words)
    rows = np.stack([index.rows(question.words) for question in questions])
    scored = rows.min(axis=1) >= 0
    correct = np.zeros(len(questions), bool)
    if scored.any():
        answers = _answer(model.vectors[: len(words)], index.rows(words), rows[scored], objective)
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
        },
        "examples": int(scored.sum()),
        "metrics": {
            prefix + name: tally(chosen)[name]
            for prefix, chosen in totals.items()
            for name in ("accuracy", "coverage")
        },
        "sections": [
            {"section": name, **tally(sections == name)}
            for name in dict.fromkeys(sections.tolist())
        ],
    }


def _answer(
    vectors: np.ndarray, commonest_variant: np.ndarray, questions: np.ndarray, objective: str
) -> np.ndarray:
    """Per question, the row of the best answer's commonest case variant."""
    table, variants = jax.device_put((unit_length(vectors), commonest_variant))
    size = int(np.clip(_SCORES_AT_ONCE // len(vectors), 64, 1024))
    padded = np.pad(questions[:, :3], ((0, -len(questions) % size), (0, 0)))
    answers = []
    with progress("Answering analogies", len(padded)) as bar:
        for batch in padded.reshape(-1, size, 3):
            answers.append(np.asarray(_best(table, variants, batch, objective)))
            bar.advance(size)
    return np.concatenate(answers)[: len(questions)]


@functools.partial(jax.jit, static_argnames="objective")
def _best(table: jax.Array, variants: jax.Array, questions: jax.Array, objective: str) -> jax.Array:
    def cosines(queries: jax.Array) -> jax.Array:
        return jnp.einsum("qd,vd->qv", queries, table, precision="highest")

    a, b, c = questions.T
    if objective == "3cosadd":
        scores = cosines(table[b] - table[a] + table[c])
    else:
        to_a, to_b, to_c = ((1 + cosines(table[word])) / 2 for word in (a, b, c))
        scores = to_b * to_c / (to_a + 1e-6)
    asked = (variants == a[:, None]) | (variants == b[:, None]) | (variants == c[:, None])
    return variants[jnp.where(asked, -jnp.inf, scores).argmax(axis=1)]
