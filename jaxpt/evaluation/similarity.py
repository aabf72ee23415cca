"""Word similarity: Spearman's correlation between cosines and people's ratings of word pairs."""

import numpy as np

from jaxpt.core.progress import warn
from jaxpt.core.word_vectors import WordVectors, unit_length
from jaxpt.data.catalogue import check_size, locate
from jaxpt.evaluation.result import Result
from jaxpt.evaluation.word_sets import CASE_RULE, CaselessIndex, read_rated_pairs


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
    index = CaselessIndex(model.words)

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
        },
        "examples": len(ratings),
        "metrics": {
            "spearman": float(spearmanr(ratings, cosines).statistic) if rankable else None,
            "coverage": len(ratings) / len(pairs),
        },
    }
