"""Corpus BLEU as sacreBLEU computes it (Post, 2018), on untokenised text, from 0 to 100."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpt.evaluation.standard_errors import bootstrap_error


class Bleu(NamedTuple):
    score: float
    standard_error: float | None
    signature: str  # sacreBLEU's own record of its settings, for a result's protocol


def bleu(translations: Sequence[str], references: Sequence[str]) -> Bleu:
    from sacrebleu.metrics import BLEU

    # Without `force`, sacreBLEU warns of tokenised output in words that name its own flags.
    corpus, sentence = BLEU(force=True), BLEU(effective_order=True)
    score = corpus.corpus_score(list(translations), [list(references)]).score
    pairs = zip(translations, references, strict=True)
    scores = [sentence.sentence_score(ours, [theirs]) for ours, theirs in pairs]
    counts = np.array([[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in scores])

    def resampled(rows: np.ndarray) -> float:
        sums = rows.sum(0).tolist()
        return BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score

    return Bleu(score, bootstrap_error(counts, resampled), str(corpus.get_signature()))
