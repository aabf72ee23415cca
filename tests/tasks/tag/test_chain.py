import itertools

import numpy as np
import pytest

from jaxpt.tasks.tag import SCHEMES, Chain, in_scheme

LABELS = ["I-LOC", "I-PER", "O"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_allowed_paths_are_those_that_the_scheme_writes(scheme):
    chain = Chain(LABELS, "IOB1", scheme)
    states = len(chain.states)
    allowed = np.asarray(chain.constrained(np.zeros((states + 1,) * 2))) == 0
    for path in itertools.product(range(states), repeat=3):
        tags = [chain.states[index] for index in path]
        is_allowed = all(allowed[move] for move in itertools.pairwise([states, *path, states]))
        assert is_allowed == (in_scheme(tags, scheme) == tags)
        if is_allowed:
            assert chain.path(chain.tags(path)) == list(path)


def test_sentences_are_decoded_in_order_and_written_as_the_data_is():
    chain = Chain(LABELS, "IOB1", "BIOES")
    truth = [["I-PER", "B-PER", "I-PER", "O"], [], ["I-LOC"]]
    emissions = [30 * np.eye(9)[chain.path(tags)] for tags in truth]
    best, losses = chain.decode(emissions, np.zeros((10, 10)), [truth[0], [], ["I-ORG"]])
    assert best == truth
    assert losses == [pytest.approx(0, abs=1e-4)]  # the model has no ORG


def test_other_tags_are_states_as_they_stand():
    chain = Chain(["NOUN", "VERB"], None, "BIOES")
    assert (chain.path(["VERB", "NOUN"]), chain.tags([1, 1])) == ([1, 0], ["VERB", "VERB"])
    assert not np.any(chain.constrained(np.zeros((3, 3))))
