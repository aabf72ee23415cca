import random

import pytest

from jaxpt.evaluation.metrics import bleu, rouge


def sentences(draws, count):
    words = ["A", "b", "c,", "d's", "e", "7"]
    return [" ".join(draws.choices(words, k=draws.randint(1, 12))) for _ in range(count)]


def test_summary_level_rouge_takes_the_union_of_subsequences():
    scores = rouge(["w1 w2 w6 w7 w8", "w1 w3 w8 w9 w5"], ["w1 w2 w3 w4 w5"])  # Lin's example
    assert scores == pytest.approx({"rouge1": 8 / 15, "rouge2": 2 / 13, "rougeL": 8 / 15})
    assert set(rouge([], ["a"]).values()) == {0}


@pytest.mark.full
def test_rouge_is_rouge_scores():
    from rouge_score.rouge_scorer import RougeScorer

    draws, scorer = random.Random(0), RougeScorer(["rouge1", "rouge2", "rougeLsum"])
    for _ in range(200):
        ours, theirs = sentences(draws, draws.randint(0, 3)), sentences(draws, 3)
        expected = scorer.score("\n".join(theirs), "\n".join(ours))
        assert list(rouge(ours, theirs).values()) == pytest.approx(
            [score.fmeasure for score in expected.values()]
        )


def test_bleus_standard_error_is_that_of_sacrebleus_bootstrap():
    from sacrebleu.metrics import BLEU

    draws = random.Random(0)
    ours, theirs = sentences(draws, 100), sentences(draws, 100)
    expected = BLEU().corpus_score(ours, [theirs], n_bootstrap=1000)
    assert 1.96 * bleu(ours, theirs).standard_error == pytest.approx(expected._ci, rel=0.15)
