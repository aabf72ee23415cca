import random

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from jaxpt.text import bpe, subwords
from jaxpt.text.batches import by_bytes
from jaxpt.text.bpe import ByteBpe, WordBpe
from jaxpt.text.wordpiece import train_wordpiece

RANDOM = random.Random(0)
WORDS = ["".join(RANDOM.choices("山水火木金土日月人大", k=RANDOM.randint(1, 3))) for _ in range(40)]
TEXTS = {
    "english": " ".join(RANDOM.choices(["the", "cat's", "sat,", "\n\n", " ", "42"], k=1500)),
    "chinese": "".join(RANDOM.choices([*WORDS, "，", "。"], k=3000)),
    "unpunctuated": "".join(RANDOM.choices(WORDS, k=3000)),
    "periodic": "x" + "山水火" * 2000,
}


def uncased_wordpiece(texts, size):
    return train_wordpiece(texts, size, lowercase=True)


@pytest.fixture(scope="module", params=[ByteBpe.train, WordBpe.train, uncased_wordpiece])
def tokenizer(request):
    return request.param([*WORDS, TEXTS["english"], "，。", "山水火" * 4, "=" * 32], 400)


@pytest.mark.parametrize("name", [*TEXTS, "one run", "one word"])
def test_a_long_text_goes_in_passages_and_gives_the_ids_of_the_whole(tokenizer, name, monkeypatch):
    monkeypatch.setattr(subwords, "_PASSAGE_CHARACTERS", 701)
    text = TEXTS.get(name) or ("a " + ("=" if name == "one run" else "t") * 3001 + " cat")
    whole = Tokenizer.from_buffer(tokenizer.to_bytes()).encode(text, add_special_tokens=False)
    assert tokenizer.encode_batch(["cat", text, ""])[1:] == [whole.ids, []]
    (rows,) = tokenizer.align([text])
    assert rows.tolist() == [
        [token, word, *span]
        for token, word, span in zip(whole.ids, whole.word_ids, whole.offsets, strict=True)
    ]
    if name in TEXTS:
        assert max(len(passage.text) for passage in tokenizer._passages(text)) < 1000


def test_a_huge_sentence_of_split_words_is_aligned_as_a_small_one(tokenizer, monkeypatch):
    sentences = [["the"], ["cat's", "", TEXTS["chinese"][:40], "sat"], []]
    expected = tokenizer.align_split(sentences)
    monkeypatch.setattr(subwords, "BATCH_BYTES", 20)
    for sentence, rows in zip(sentences, expected, strict=True):
        np.testing.assert_array_equal(tokenizer.align_split([sentence])[0], rows)


def test_batches_are_measured_in_bytes():
    for letter, sizes in (("a", [3, 3]), ("山", [1] * 6)):
        assert [len(batch) for batch in by_bytes([letter * 1000] * 6, limit=3000)] == sizes


def test_only_text_without_spaces_is_thinned_for_the_trainer(monkeypatch):
    monkeypatch.setattr(bpe, "_LONG_RUN_BYTES", 3000)
    english, chinese = (
        [TEXTS[name][at : at + 100] for at in range(0, 5000, 100)]
        for name in ("english", "chinese")
    )
    assert sorted(bpe._with_few_long_runs(english * 2)) == sorted(english * 2)
    assert len(bpe._with_few_long_runs(chinese)) == 11  # of 300 bytes each


@pytest.mark.parametrize("train", [WordBpe.train, uncased_wordpiece])
def test_case_is_folded_beyond_english(train):
    same = [("İyi", "iyi"), ("IŞIK", "ışık"), ("STRASSE", "Straße"), ("ΟΔΌΣ", "οδός")]
    different = [("कुल", "कल"), ("がく", "かく")]
    trained = train([" ".join(word for pair in same + different for word in pair)], 200)
    encode = type(trained).from_assets(trained.to_assets()).encode
    for first, second in same:
        assert encode(first) == encode(second)
        assert len(encode(first)) == 1
    for first, second in different:
        assert encode(first) != encode(second)


@pytest.mark.parametrize("train", [WordBpe.train, uncased_wordpiece])
def test_english_keeps_berts_normalizer(train):
    trained = train(["the café " * 9000, "Strauß"], 200)
    library = Tokenizer.from_buffer(trained.to_bytes())
    assert isinstance(library.normalizer, normalizers.BertNormalizer)
