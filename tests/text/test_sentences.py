import pytest

from jaxpt.data.cleaning import sentences


@pytest.mark.parametrize(
    "expected",
    [
        ["It rained.", "Did it?", '"Yes!"', "Émile knew (or guessed).", "So did I"],
        ["Dr. Watson met J. R. Smith in the U.S. Army.", "They paid 3.5 pounds, i.e. little."],
        ["It fell in 1918.", "World War 1.", "Then peace."],
    ],
)
def test_sentences_are_found_again(expected):
    assert sentences("  ".join(expected)) == expected


def test_a_lines_end_ends_a_sentence_and_blank_lines_go():
    assert sentences("A heading\n\n one. two\n") == ["A heading", "one. two"]
