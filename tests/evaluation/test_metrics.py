import random
from types import MappingProxyType

import pytest

from jaxpt import Translator, evaluate
from jaxpt.data.seen import Seen, example_keys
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


@pytest.mark.parametrize(
    ("reference", "output", "tokenizer"),
    [
        ("我们明天坐火车去上海。", "我们今天坐火车去上海。", "zh"),
        ("他买了 iPhone 15 和耳机。", "他买了 iPhone 15 和电脑。", "zh"),
        ("明日は電車で京都へ行きます。", "今日は電車で京都へ行きます。", "char"),
        ("내일 기차로 갑니다.", "오늘 기차로 갑니다.", "char"),
        ("พรุ่งนี้เราจะไปตลาด", "วันนี้เราจะไปตลาด", "char"),
        ("Завтра мы едем в город.", "Сегодня мы едем в город.", "13a"),
        ("The sign 山 means a hill, she said.", "The sign 山 means a hill, he said.", "13a"),
    ],
)
def test_bleu_takes_the_tokenizer_of_the_references_script(reference, output, tokenizer):
    from sacrebleu.metrics import BLEU

    assert bleu([reference], [reference]).score == pytest.approx(100)
    found, theirs = bleu([output], [reference]), BLEU(tokenize=tokenizer)
    assert 0 < found.score == theirs.corpus_score([output], [[reference]]).score < 100
    assert found.signature == str(theirs.get_signature())
    assert f"tok:{tokenizer}" in bleu(["no"], [reference]).signature


def test_a_glossary_has_a_bleu():
    found = bleu(["red wine", "bread"], ["red wine", "bread"])
    assert (found.score, "eff:yes" in found.signature) == (pytest.approx(100), True)
    assert bleu(["red wine", "bread"], ["red wine", "bread and some salt"]).score == 0


@pytest.mark.parametrize(
    ("summary", "reference", "rouge1"),
    [
        ("明天下雨。", "今天下雨了。", 2 * 3 / 9),
        ("किताब", "कुतुब", 0),  # the same consonants
        ("ILIK bir İLKBAHAR", "ılık bir ilkbahar", 1),
        ("STRASSE", "Straße", 1),
    ],
)
def test_rouge_cuts_and_folds_words_in_any_script(summary, reference, rouge1):
    assert rouge([summary], [reference])["rouge1"] == pytest.approx(rouge1)


class Phrasebook(Translator):
    languages = ("en", "zh")
    data_history = MappingProxyType({"pairs": Seen.of([example_keys([["It rains."]])])})

    def translate(self, texts, **options):
        return [{"it rains.": "外面在下雨。", "we eat.": "我们吃饭。"}[text] for text in texts]


def test_a_translators_result_names_the_tokenizer_and_the_pairs_trained_on(tmp_path):
    (tmp_path / "a.tsv").write_text("it rains.\t外面在下雨。\nwe eat.\t我们吃饭。\n")
    result = evaluate(Phrasebook(), "translate", data=str(tmp_path / "a.tsv"))
    assert result["metrics"]["bleu"] == pytest.approx(100)
    assert "tok:zh" in result["protocol"]["signature"]
    assert result["protocol"]["trained_on"] == "1 of 2 examples"
