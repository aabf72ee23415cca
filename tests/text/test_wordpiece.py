import collections
import itertools
import json
import random
import string
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpt
from jaxpt.data.corpus import Corpus
from jaxpt.data.readers import read_lines
from jaxpt.loading import tokenizer_folder
from jaxpt.text.wordpiece import Merger, WordPiece, count_words, train_wordpiece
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
        ({}, "holds no tokenizer of the BERT"),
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


def plain_merges(words, floors):
    """The definition: everything is counted again for each merge."""
    spelt = {word: [word[0], *(f"##{c}" for c in word[1:])] for word in words}
    age = sorted({piece for pieces in spelt.values() for piece in pieces})
    for floor in floors:
        while True:
            single, pairs = collections.Counter(), collections.Counter()
            for word, pieces in spelt.items():
                single.update(pieces * words[word])
                pairs.update(list(itertools.pairwise(pieces)) * words[word])
            ranked = [
                (-Fraction(count, single[a] * single[b]), age.index(a), age.index(b), a, b)
                for (a, b), count in pairs.items()
                if count >= floor
            ]
            if not ranked:
                break
            a, b = min(ranked)[3:]
            age.append(a + b[2:])
            yield age[-1]
            for pieces in spelt.values():
                for place in range(len(pieces)):
                    if pieces[place : place + 2] == [a, b]:
                        pieces[place : place + 2] = [age[-1]]


def zipf_text(seed, distinct, length, letters):
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(distinct)]
    return words, " ".join(rng.choices(words, [1 / (r + 1) for r in range(distinct)], k=length))


def test_the_best_scoring_pair_wins_and_not_the_commonest():
    merger = Merger({"hug": 10, "pug": 5, "pun": 12, "bun": 4, "hugs": 5})
    assert merger.merge_best() == "##gs"  # 5 / (20 x 5), while ##u ##g has 20 / (36 x 20)


@pytest.mark.parametrize("letters", ["ab", "abcdefghijkl"])  # two give runs, such as aaaa
def test_incremental_counts_give_the_merges_of_the_definition(letters):
    words, _ = count_words([zipf_text(0, 80, 600, letters)[1]], lowercase=True)
    merger, merges = Merger(words), []
    for floor in (20, 5, 1):
        merger.set_floor(floor)
        merges += iter(merger.merge_best, None)
    assert len(merges) > 50
    assert merges == list(plain_merges(words, (20, 5, 1)))
    assert {p: n for p, n in zip(merger.pieces, merger.counts, strict=True) if n} == words


def test_common_words_are_whole_and_the_order_of_the_text_does_not_matter():
    words, text = zipf_text(1, 600, 8000, "abcdefghijkl")
    tokenizer = train_wordpiece([text], 200, lowercase=True)
    assert tokenizer.vocab_size == len(set(tokenizer.pieces)) == 200
    assert set(words[:40]) <= set(tokenizer.pieces)
    assert tokenizer.unknown not in tokenizer.encode(text)
    backwards = train_wordpiece(text.split()[::-1], 200, lowercase=True)
    assert backwards.to_bytes() == tokenizer.to_bytes()


def test_words_are_counted_as_they_will_be_encoded(monkeypatch):
    monkeypatch.setattr("jaxpt.text.wordpiece._BYTES_AT_ONCE", 1)
    texts = ["Café, CAFE 中文", "  ", "cafe ##a", "x" * 101]
    assert count_words(texts, True)[0] == {"cafe": 3, ",": 1, "中": 1, "文": 1, "#": 2, "a": 1}
    assert {"Café", "CAFE", "cafe"} < count_words(texts, False)[0].keys()


def test_a_large_alphabet_keeps_its_commonest_characters_and_leaves_room_for_words():
    characters = [chr(0x4E00 + i) for i in range(200)]
    tokenizer = train_wordpiece([*characters, characters[-1], "the " * 9], 64, lowercase=True)
    assert tokenizer.vocab_size <= 64
    assert {"the", characters[-1]} < set(tokenizer.pieces)


def test_what_cannot_give_a_vocabulary():
    with pytest.raises(jaxpt.UserError, match="at least 64"):
        train_wordpiece(["a"], 10, lowercase=True)
    with pytest.raises(jaxpt.UserError, match="no words"):
        train_wordpiece(["\u200b"], 100, lowercase=True)


@pytest.mark.full
def test_a_vocabulary_from_wikipedia_suits_other_articles(real_data):
    tokenizer = train_wordpiece(
        Corpus(real_data / "wiki-sentences").texts(), 30_000, lowercase=True
    )
    text = next(Corpus("wikitext-2-raw:valid").texts())
    assert tokenizer.vocab_size == 30_000
    assert len(tokenizer.encode(text)) / sum(count_words([text], True)[0].values()) < 1.1
