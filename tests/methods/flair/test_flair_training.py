import numpy as np
import pytest

import jaxpt
from jaxpt.data.corpus import Corpus
from jaxpt.methods.flair import Streams, character_store
from jaxpt.text.characters import Alphabet
from jaxpt.utils.errors import UserError
from tests import encoders, flairs, runs


def store_of(tmp_path, text, **options):
    (tmp_path / "text.txt").write_text(text)
    alphabet = Alphabet.count([text, text.upper(), text.lower()], 1000)
    return alphabet, character_store(Corpus(tmp_path / "text.txt"), alphabet, **options)


def test_rare_characters_are_unknown_and_many_of_them_bring_a_warning(capsys):
    alphabet = Alphabet.from_bytes(Alphabet.count(["😀b😀", "ab😀"], 5).to_bytes())
    assert alphabet.decode(alphabet.encode("ab😀 \n")) == "<unk>b😀 \n"
    assert "tokenizer.vocab_size=6" in capsys.readouterr().err
    with pytest.raises(UserError, match="no text"):
        Alphabet.count([" \n"], 5)


def test_shares_of_the_lines_are_spaced_and_recased(tmp_path):
    text = "\n".join(f"Stop, {number}" for number in range(2000))
    alphabet, store = store_of(tmp_path, text)
    assert alphabet.decode(store.tokens) == f"{text}\n"
    _, store = store_of(tmp_path, text, spaced_share=0.5, recased_share=0.2)
    varied = alphabet.decode(store.tokens)
    assert varied.lower().replace(" ,", ",") == f"{text.lower()}\n"
    counts = [varied.count(part) for part in (" , ", "stop", "STOP")]
    assert counts == pytest.approx([1000, 200, 200], rel=0.2)


def test_rows_go_on_across_steps_and_never_read_what_is_held_out(tmp_path):
    alphabet, store = store_of(tmp_path, "".join(map(chr, range(0x4E00, 0x4E00 + 99))))
    keys = ["data.length=4", "train.batch_size=2", "data.valid_share=0.2"]
    streams = Streams(jaxpt.load_config("flair:tiny", keys), store, None)
    text = alphabet.decode(store.tokens)
    batches = [streams.batch(step, range(2)) for step in range(streams.steps_for(1))]
    for direction, order in (("forward", 1), ("backward", -1)):
        rows = np.hstack([batch[direction][:, :-1] for batch in batches])
        assert all(alphabet.decode(row)[::order] in text[:80] * 2 for row in rows)
        assert sorted(alphabet.decode(rows.ravel())) == sorted(text[:80])
        np.testing.assert_array_equal(streams.batch(3, range(1, 2))[direction][0], rows[1, 12:17])
        held_out = list(streams.validation())
        targets = np.hstack([batch[direction][:, 1:] for batch in held_out])
        mask = np.hstack([batch["mask"] for batch in held_out])
        assert alphabet.decode(targets[mask]) == text[80:][::order][1:]


@pytest.mark.full
def test_training_from_flairs_files_carries_the_state_across_steps(tmp_path):
    """With a rate of zero, the steps' losses add up to those of one pass in each direction."""
    forward = flairs.write_model(tmp_path / "f.pt", layers=2, nout=4)
    backward = flairs.write_model(tmp_path / "b.pt", forward=False, layers=2, nout=4)
    text = "Stop a cab!\n"
    (tmp_path / "text.txt").write_text(text)
    keys = [f"init=[{tmp_path / 'b.pt'},{tmp_path / 'f.pt'}]", "optimizer.learning_rate=0"]
    keys += [f"data.{key}={tmp_path / 'text.txt'}" for key in ("train", "valid")]
    keys += ["data.length=4", "train.batch_size=1", "train.steps=3", "data.recased_share=0"]
    keys += ["log.every_steps=1"]
    model = runs.train("flair:tiny", tmp_path / "run", *keys, "train.reset_share=0")

    def loss(text):
        return (
            -flairs.scores_of(forward, text).mean() - flairs.scores_of(backward, text[::-1]).mean()
        )

    trained = np.mean([loss for _, loss in runs.losses_of(tmp_path / "run")])
    ring = text * 3
    turn = min(range(12), key=lambda turn: abs(trained - loss(ring[turn : turn + 13])))
    assert trained == pytest.approx(loss(ring[turn : turn + 13]), abs=1e-4)
    runs.train("flair:tiny", tmp_path / "reset", *keys, "train.reset_share=1")
    second_step = next(line for line in runs.log_of(tmp_path / "reset") if line["step"] == 2)
    from_zeros = -flairs.scores_of(forward, ring[turn + 4 : turn + 9]).mean()
    assert second_step["forward"] == pytest.approx(from_zeros, abs=1e-4)
    validated = [
        line["valid/loss"] for line in runs.log_of(tmp_path / "run") if "valid/loss" in line
    ]
    assert validated[-1] == pytest.approx(loss(text), abs=1e-4)
    wanted = np.hstack([flairs.embeddings_of(saved, ["a", "cab"]) for saved in (forward, backward)])
    np.testing.assert_allclose(model.embed(["a cab"])[0][0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.directions=[forwards]", "Did you mean 'forward'"),
        ("model.directions=[]", "The choices are: forward, backward"),
        ("init=[{0}/f.pt,{0}/f.pt]", "a forward and a backward one"),
        ("init={0}/vectors.txt", "one Flair model"),
        ("init=[{0}/f.pt,{0}/b.pt]", "differ in sizes"),
    ],
)
def test_mistakes_are_named(tmp_path, key, message):
    flairs.write_model(tmp_path / "f.pt")
    flairs.write_model(tmp_path / "b.pt", forward=False, nout=4)
    text = encoders.write_vectors(tmp_path / "vectors.txt")
    with pytest.raises(UserError, match=message):
        runs.train("flair:tiny", tmp_path / "run", f"data.train={text}", key.format(tmp_path))
