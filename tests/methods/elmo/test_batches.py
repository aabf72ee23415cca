import numpy as np
import pytest

import jaxpt
from jaxpt.method import Pretrained
from jaxpt.methods.elmo import Elmo, boundaries, spell

LINES = [" ".join(f"w{line}x{n}" for n in range(1 + line % 5)) for line in range(40)]


def method_on(path, text, *overrides):
    path.write_text(text)
    keys = [f"data.train={path}", "train.batch_size=4", "data.length=5", *overrides]
    config = jaxpt.load_config("elmo:tiny", keys)
    return Elmo(config, Elmo.prepare(config, Pretrained()))


def read(spelling):
    """The word, from the original's numbering."""
    ids = (spelling[spelling > 0] - 1).tolist()
    assert (ids[0], ids[-1]) == (258, 259)
    return {(256,): "<S>", (257,): "</S>"}.get(tuple(ids[1:-1])) or bytes(ids[1:-1]).decode()


def stream(method, batches, way):
    """The inputs and targets that are scored, row after row."""
    names = ["</S>", "<S>", "<UNK>", *method.vocabulary.words]
    spellings, targets = (
        np.concatenate([batch[name][:, way] for batch in batches], 1)
        for name in ("spellings", "targets")
    )
    scored = np.concatenate([batch["scored"] for batch in batches], 1)
    return [read(one) for one in spellings[scored]], [names[n] for n in targets[scored]]


def sentences(inputs, way):
    parts = " ".join(inputs).split(["<S>", "</S>"][way])[1:]
    return [" ".join(part.split()[:: 1 - 2 * way]) for part in parts]


def test_a_spelling_is_cut_to_its_first_bytes():
    long, empty = spell(["é" * 30, ""], 50) - 1
    assert long.tolist() == [258, *("é" * 24).encode(), 259]
    assert empty[:3].tolist() == [258, 259, -1]
    assert [read(one) for one in boundaries(50)] == ["<S>", "</S>"]


@pytest.mark.parametrize("way", [0, 1])
def test_rows_go_on_through_every_sentence_once_an_epoch(tmp_path, way):
    method = method_on(tmp_path / "text", "\n".join(LINES), "data.valid_share=0")
    dataset, orders = method.dataset(), []
    assert dataset.steps_for(1) == 8  # 120 words and 40 boundaries
    for first in (0, 8):
        batches = [dataset.batch(first + step, range(4)) for step in range(8)]
        inputs, targets = stream(method, batches, way)
        swapped = {"<S>": "</S>", "</S>": "<S>"}
        assert targets == [swapped.get(word, word) for word in [*inputs[1:], inputs[0]]]
        orders.append(sentences(inputs, way))
        assert sorted(orders[-1]) == sorted(LINES)
    assert orders[0] != orders[1]


def test_held_out_sentences_are_scored_once_and_never_trained_on(tmp_path):
    method = method_on(tmp_path / "text", "\n".join(LINES), "data.valid_share=0.25")
    dataset = method.dataset()
    held_out = [sentences(stream(method, list(dataset.validation()), w)[0], w) for w in (0, 1)]
    assert held_out[0] == held_out[1][::-1]
    assert len(set(held_out[0]) & set(LINES)) == len(held_out[0]) == 10
    trained, _ = stream(method, [dataset.batch(step, range(4)) for step in range(30)], 0)
    assert set(" ".join(LINES).split()) - set(trained) == set(" ".join(held_out[0]).split())


def test_a_host_gets_its_rows_of_the_global_batch(tmp_path):
    dataset = method_on(tmp_path / "text", "\n".join(LINES)).dataset()
    whole = dataset.batch(11, range(4))
    np.testing.assert_equal(dataset.batch(11, range(2, 4)), {n: a[2:] for n, a in whole.items()})
    assert len({*whole["sample"], *dataset.batch(12, range(4))["sample"]}) == 2


def test_a_rare_word_is_read_by_its_spelling_and_predicted_as_unknown(tmp_path):
    method = method_on(tmp_path / "text", "a a rare a", "data.min_count=2")
    inputs, targets = stream(method, [method.dataset().batch(0, range(1))], 0)
    assert (inputs, targets) == (["<S>", "a", "a", "rare", "a"], ["a", "a", "<UNK>", "a", "</S>"])
    assert not list(method.dataset().validation())
