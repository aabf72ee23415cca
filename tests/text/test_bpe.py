import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from jaxpt.text import bpe
from jaxpt.text.bpe import END_OF_TEXT, ByteBpe, WordBpe
from jaxpt.text.subwords import tokenizer_files
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import write_folder

TEXT = "the cat sat on the mat, so what ?\n\nthe other cat's hat\n" * 20


@pytest.fixture(scope="module")
def tokenizer():
    return ByteBpe.train([TEXT], 270)


def test_merges_follow_frequency():
    tokenizer = ByteBpe.train(["ab ab ab cd"], 258)
    assert [tokenizer.decode([i]) for i in tokenizer.encode("abcd")] == ["ab", "c", "d"]
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (258, 257)


@given(text=st.text())
@example(text="so what ?")
def test_any_text_returns_exactly(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.fixture(scope="module")
def word_tokenizer():
    return WordBpe.train([TEXT], 100)


@given(words=st.lists(st.text("thecasom", min_size=1) | st.sampled_from(",?'")))
def test_words_of_known_characters_return_in_lower_case(word_tokenizer, words):
    ids = word_tokenizer.encode("\n ".join(words).upper())
    assert word_tokenizer.decode(ids) == " ".join(words)


def test_a_long_text_encodes_as_the_library_does_in_one_piece(tokenizer):
    library = Tokenizer.from_buffer(tokenizer.to_bytes())
    assert tokenizer.encode(TEXT * 20) == library.encode(TEXT * 20).ids


def test_every_stored_form_keeps_the_end_of_text_plain(tokenizer, tmp_path):
    text = f"the cat{END_OF_TEXT} sat"
    write_folder(tmp_path / "pieces", tokenizer_files(tokenizer))
    write_folder(tmp_path / "run" / "tokenizer", tokenizer.to_assets())
    (tmp_path / "run" / "run.json").touch()
    for other in (
        ByteBpe.from_folder(tmp_path / "pieces"),
        ByteBpe.from_folder(tmp_path / "run" / "tokenizer"),
        ByteBpe.from_bytes(tokenizer.to_bytes()),
    ):
        assert other.encode(text) == tokenizer.encode(text)
        assert other.end_of_text == 269
        assert 269 not in other.encode(text)


def test_a_published_vocabulary_finds_the_end_of_text(tokenizer, tmp_path):
    model = json.loads(tokenizer.to_bytes())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    merges = ["#version: 0.2", *map(" ".join, model["merges"])]
    (tmp_path / "merges.txt").write_text("\n".join(merges) + "\n", "utf-8")
    expected = [*tokenizer.encode("the cat"), 269, *tokenizer.encode(" sat")]
    assert ByteBpe.from_folder(tmp_path).encode(f"the cat{END_OF_TEXT} sat") == expected


def test_training_keeps_a_bounded_sample_from_all_over(monkeypatch):
    monkeypatch.setattr(bpe, "_TRAINING_BYTES", 5000)
    sample = [int(text) for text in bpe._sample(map(str, range(10_000)))]
    assert len(sample) < 100
    assert {number // 2500 for number in sample} == {0, 1, 2, 3}


def test_bad_input_is_refused(tokenizer, tmp_path):
    with pytest.raises(UserError, match="at least 257"):
        ByteBpe.train([TEXT], 256)
    with pytest.raises(UserError, match="holds no tokenizer"):
        ByteBpe.from_folder(tmp_path)
    Tokenizer(models.WordPiece({"a": 0})).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match="not GPT-2's kind"):
        ByteBpe.from_folder(tmp_path)
    with pytest.raises(UserError, match="damaged"):
        ByteBpe.from_bytes(tokenizer.to_bytes()[:-9])
    with pytest.raises(UserError, match="not valid Unicode"):
        tokenizer.encode("half \ud83d")
