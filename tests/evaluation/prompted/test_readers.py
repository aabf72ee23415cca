import pytest

from jaxpt.evaluation.prompted.readers import (
    questions_from_books,
    read_cbt,
    read_dprd,
    read_winograd,
)
from jaxpt.utils.errors import UserError


def test_the_childrens_book_tests_official_format(tmp_path):
    context = "".join(f"{number} It was n't day {number} .\n" for number in range(1, 21))
    question = f"{context}21 `` The XXXXX 's here , '' he said .\tfox\t\thare|fox|owl\n\n"
    (path := tmp_path / "cbt.txt").write_text(question * 2)
    first, second = read_cbt(path)
    assert second.place.endswith("line 43")
    assert first.values["before"].endswith("It wasn't day 20. \"The")
    assert first.values["after"] == "'s here,\" he said."
    assert first.values["candidates"][first.values["label"]] == "fox"
    for damaged, message in [
        (question.replace("|fox", ""), "line 21 needs"),
        (context, "ends within"),
    ]:
        path.write_text(damaged)
        with pytest.raises(UserError, match=message):
            list(read_cbt(path))


def test_questions_from_books_take_their_candidates_from_the_passage(tmp_path):
    nouns = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "owl", "pig"]
    lines = ["_BOOK_TITLE_ : A", *(f"Then Ada saw the {noun} ." for noun in nouns * 2)]
    (path := tmp_path / "books.txt").write_text(
        "\n".join([*lines, "So Ada fed the fox .", "End ."])
    )
    noun, name = (row.values for row in questions_from_books(path))
    assert (noun["candidates"], noun["label"], noun["after"]) == (nouns, 5, ".")
    assert (name["candidates"][name["label"]], name["after"]) == ("Ada", " fed the fox.")
    assert len(set(name["candidates"])) == 10


@pytest.mark.parametrize(
    ("sentence", "pronoun", "before", "referents"),
    [
        ("The cat bit Al as he ran.", "he", "The cat bit Al as", ["the cat", "Al"]),
        (
            "As it fell, the cat bit Al. It ran.",
            "it",
            "As it fell, the cat bit Al.",
            ["The cat", "Al"],
        ),
        ("The cat bit Al on her leg.", "her", "The cat bit Al on", ["the cat's", "Al's"]),
        ("The cat saw Al and bit her.", "her", "The cat saw Al and bit", ["the cat", "Al"]),
    ],
)
def test_referents_are_fitted_to_the_pronouns_place(tmp_path, sentence, pronoun, before, referents):
    (path := tmp_path / "dprd.txt").write_text(f"{sentence}\n{pronoun}\nThe cat,Al\nAl\n\n")
    [(_, values)] = read_dprd(path)
    assert (values["before"], values["referents"], values["label"]) == (before, referents, 1)
    assert values["after"] == sentence[len(f"{before} {pronoun}") :]


def test_winograd_schemas_have_stray_spaces_and_stops(tmp_path):
    (path := tmp_path / "schemas.xml").write_text(
        "<collection><schema><text><txt1>\nAl hid the\ncup as </txt1><pron> it </pron>"
        "<txt2>broke. </txt2></text><answers><answer>Al </answer><answer>The cup</answer></answers>"
        "<correctAnswer> B. </correctAnswer></schema></collection>"
    )
    [(_, values)] = read_winograd(path)
    assert list(values.values()) == ["Al hid the cup as", ["Al", "the cup"], " broke.", 1]


@pytest.mark.parametrize("encoding", ["shift_jis", "unheard-of"])
def test_xml_in_an_unusable_encoding_is_refused(tmp_path, encoding):
    (path := tmp_path / "a.xml").write_text(f'<?xml version="1.0" encoding="{encoding}"?><a/>')
    with pytest.raises(UserError, match=r"a\.xml is not XML.*encoding"):
        list(read_winograd(path))
