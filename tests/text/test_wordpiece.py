import itertools
import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpt
from jaxpt.data.readers import read_lines
from jaxpt.loading import tokenizer_folder
from jaxpt.text.wordpiece import WordPiece
from tests.berts import PIECES
from tests.berts import TOKENIZER as UNCASED

CASED = WordPiece.from_pieces(PIECES, lowercase=False)


def pieces_of(tokenizer, text):
    return " ".join(PIECES[i] for i in tokenizer.encode(text))


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("unaffable", "un ##aff ##able"),  # the longest match, not ##ab
        ("the,the'a", "the , the ' a"),
        ("a中文b", "a 中 文 b"),
        ("the\u00a0th\u200be\tthe\x00", "the the the"),
        ("the thж", "the [UNK]"),
        ("a" * 101, "[UNK]"),
        ("[MASK] [SEP]", "[ mask ] [ sep ]"),
        ("", ""),
    ],
)
def test_pieces(text, pieces):
    assert pieces_of(UNCASED, text) == pieces
    assert pieces_of(WordPiece.from_bytes(UNCASED.to_bytes()), text) == pieces


def test_only_uncased_strips_accents_and_offsets_point_into_the_original():
    assert (pieces_of(UNCASED, "Café"), pieces_of(CASED, "Café")) == ("cafe", "Café")
    text = " Café\u200b  UNÁFFABLE."
    (rows,) = UNCASED.align([text])
    assert [text[start:end] for start, end in rows[:, 2:]] == ["Café", "UN", "ÁFF", "ABLE", "."]
    assert rows[:, 1].tolist() == [0, 1, 1, 1, 2]


WORD = st.lists(
    st.sampled_from([*string.ascii_letters, "un", "aff", "able"]), min_size=1, max_size=9
)


@given(words=st.lists(WORD.map("".join)), space=st.sampled_from([" ", "\t\n", "\u00a0"]))
def test_words_of_known_characters_return_in_lower_case(words, space):
    assert UNCASED.decode(UNCASED.encode(space.join(words))) == " ".join(words).lower()


@given(text=st.text())
def test_each_piece_of_any_text_is_found_at_its_offsets(text):
    (rows,) = CASED.align([text])
    assert rows[:, 0].tolist() == CASED.encode(text)
    for piece, _, start, end in rows[rows[:, 0] != CASED.unknown]:
        assert "".join(filter(str.isprintable, text[start:end])) == PIECES[piece].lstrip("#")


def test_every_given_word_has_a_piece():
    words = ["", "unable", "\u200b", "a b", "a.", ""]
    rows, nothing = UNCASED.align_words([words, []])
    assert [(PIECES[i], word, " ".join(words)[start:end]) for i, word, start, end in rows] == [
        ("[UNK]", 0, ""),
        ("un", 1, "un"),
        ("##able", 1, "able"),
        ("[UNK]", 2, "\u200b"),
        ("a", 3, "a"),
        ("b", 3, "b"),
        ("a", 4, "a"),
        (".", 4, "."),
        ("[UNK]", 5, ""),
    ]
    assert nothing.shape == (0, 4)


@pytest.mark.parametrize(
    ("more", "settings", "expected"),
    [
        ([], None, "cafe"),
        (["The"], None, "Café"),
        (["The"], {"do_lower_case": True}, "cafe"),
        ([], {"do_lower_case": False}, "Café"),
        ([], {"do_lower_case": True, "strip_accents": False}, "café"),
    ],
)
def test_the_case_of_a_vocabulary_file(tmp_path, more, settings, expected):
    pieces = [*PIECES, "\u2028", *more]
    (tmp_path / "vocab.txt").write_bytes("".join(f"{piece}\r\n" for piece in pieces).encode())
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = WordPiece.from_bytes(WordPiece.from_folder(tmp_path).to_bytes())
    assert tokenizer.pieces == pieces
    assert pieces_of(tokenizer, "Café") == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no WordPiece"),
        ({"vocab.txt": "[UNK]\n[PAD]\n[CLS]\n[SEP]\n"}, r"lacks \[MASK\]"),
        ({"tokenizer.json": "{"}, "Cannot use"),
        (
            {"vocab.txt": "", "tokenizer_config.json": '{"tokenizer_class": "Mecab"}'},
            "it is a Mecab",
        ),
    ],
)
def test_a_bad_folder_is_named(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(jaxpt.UserError, match=message):
        WordPiece.from_folder(tmp_path)


def test_half_a_surrogate_pair_is_the_users_mistake():
    for encode in (UNCASED.encode_batch, UNCASED.align, lambda t: UNCASED.align_words([t])):
        with pytest.raises(jaxpt.UserError, match="not valid Unicode"):
            encode(["a\ud800"])


@pytest.mark.full
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-bert/bert-base-cased"])
def test_ids_equal_those_of_transformers_on_real_lines(name, real_data, tmp_path):
    import transformers

    files = [real_data / "wiki-sentences" / f"wiki-0{i}.txt.gz" for i in range(2)]
    found = filter(None, itertools.chain.from_iterable(map(read_lines, files)))
    lines = list(itertools.islice(found, 100_000))
    assert len(lines) == 100_000
    peer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = peer(lines, add_special_tokens=False)["input_ids"]

    folder = tokenizer_folder(name)
    assert WordPiece.from_folder(folder).encode_batch(lines) == theirs
    (tmp_path / "vocab.txt").write_bytes((folder / "vocab.txt").read_bytes())
    assert WordPiece.from_folder(tmp_path).encode_batch(lines[::10]) == theirs[::10]
