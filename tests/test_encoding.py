import itertools

import numpy as np
import pytest

from jaxpt.encoder import Packed, pack_truncated, pad, windows, word_windows
from jaxpt.utils.errors import UserError
from tests import encoders


@pytest.fixture(scope="module")
def featurizer():
    return encoders.bert().featurizer()


def test_pairs_are_cut_as_by_dropping_one_unit_at_a_time_from_the_longer(featurizer):
    sizes = list(itertools.product(range(12), repeat=2))
    packed = pack_truncated(featurizer, [("ada " * a, "bo " * b) for a, b in sizes], 12)
    for (first, second), (example, is_cut) in zip(sizes, packed, strict=True):
        assert is_cut == (first + second > 9)
        while first + second > 9:
            first, second = (first - 1, second) if first > second else (first, second - 1)
        assert (example.starts, example.length) == ((1, first + 2), first + second + 3)


def test_a_length_without_room_is_refused(featurizer):
    with pytest.raises(UserError, match="at least 5"):
        list(pack_truncated(featurizer, [("ada", "bo")], 4))


@pytest.mark.parametrize("stride", [None, 1, 3, 8, 100])
@pytest.mark.parametrize("length", [0, 1, 8, 9, 23])
def test_each_unit_is_owned_by_a_window_that_gives_it_the_most_context(featurizer, length, stride):
    [text] = featurizer.tokenize([list(np.resize(encoders.WORDS, length))])
    parts = windows(featurizer, text, 10, stride=stride)
    assert [unit for part in parts for unit in part.owned] == list(range(length))
    for part in parts:
        assert part.packed.length <= 10
        for unit in part.owned:
            assert part.packed.arrays["ids"][unit + part.offset] == text.values[unit]
            context = [min(unit - w.seen[0], w.seen[-1] - unit) for w in (part, *parts)]
            assert context[0] == max(context)


def test_a_long_question_leaves_half_of_the_room(featurizer):
    question, passage, short = featurizer.tokenize(["who " * 20, "ada " * 20, "ada"])
    first = windows(featurizer, passage, 13, after=question)[0]
    assert (first.before, len(first.seen), first.packed.length) == (5, 5, 13)
    assert [part.before for part in windows(featurizer, short, 13, after=question)] == [9]


def test_every_word_is_owned_once_even_if_it_outgrows_a_window(featurizer):
    words = ["ada", "x" * 30, "bo", "", "cyx", "di"]
    [text] = featurizer.tokenize([words])
    parts = word_windows(featurizer, text, 8)
    assert [word for part in parts for word in words[part.seen][part.owned]] == words
    ids = [i for part in parts for i in part.packed.arrays["ids"][part.positions[part.owned]]]
    assert ids == [featurizer.tokenize([[word]])[0].values[0] for word in words]


def test_padding_adds_zeros_and_lets_an_array_outgrow_the_positions():
    examples = [
        Packed({"ids": np.int32([5, 6]), "parts": np.ones(4, np.int32)}, 2, (0,)),
        Packed({"ids": np.int32([7]), "parts": np.ones(0, np.int32)}, 1, (0,)),
    ]
    batch = pad(examples, (3, 3))
    assert batch["ids"].tolist() == [[5, 6, 0], [7, 0, 0], [0, 0, 0]]
    assert batch["length"].tolist() == [2, 1, 0]
    assert (batch["parts"].shape, batch["parts"].sum(1).tolist()) == ((3, 12), [4, 0, 0])
