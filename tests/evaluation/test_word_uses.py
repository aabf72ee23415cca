import numpy as np
import pytest

from jaxpt.evaluation import word_vectors as word_uses
from jaxpt.evaluation.word_vectors import nearest_uses, uses_of
from tests import encoders
from tests.elmos import random_elmo

pytestmark = pytest.mark.xdist_group("elmo")

FILLER = " and then" * 8  # so that the sentences have a shape that other tests compile


def test_uses_are_whole_words_or_phrases_in_any_case():
    lines = ["Play, replay, plays", "", "a play's (PLAY)", "New  York.", "在札幌市"]
    found = [(use.line, use.excerpt()) for use in uses_of("play", lines)]
    assert found == [
        (1, "[Play], replay, plays"),
        (3, "a [play]'s (PLAY)"),
        (3, "a play's ([PLAY])"),
    ]
    assert [use.excerpt() for use in uses_of("new york", lines)] == ["[New York]."]
    assert [use.excerpt() for use in uses_of("札幌", lines)] == ["在[札幌]市"]
    [use] = uses_of("play", ["a " * 5000 + "play" + " b" * 5000])
    assert len(use.before + use.after) == 800
    assert len(use.excerpt()) < 140


def test_the_nearest_uses_are_those_of_greatest_cosine(monkeypatch):
    monkeypatch.setattr(word_uses, "_USES_PER_CALL", 3)
    model, lines = random_elmo(), [f"{name} saw Zed{FILLER}" for name in encoders.NAMES]
    vectors = np.stack([model.embed([line])[0][1, 1] for line in lines])
    cosines = vectors @ vectors[4] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[4])
    nearest = nearest_uses(model, "saw", lines[4], iter(lines), topn=4, layer=1)
    assert [use.line - 1 for _, use in nearest] == np.argsort(-cosines)[:4].tolist()
    np.testing.assert_allclose([c for c, _ in nearest], np.sort(cosines)[::-1][:4], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["saw"], 0, "1.0000  2     bo [saw] and then"),
        (["bo", "--corpus", "other"], 2, "does not occur in other"),
        (["went"], 2, "not a word of the context"),
        (["saw", "--layer", 3], 2, "layers 0 to 2"),
        (["saw", "bo"], 2, "one WORD"),
    ],
)
def test_the_command(cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.setattr("jaxpt.cli.models.load_model", lambda _: random_elmo())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(f"nothing\nbo saw{FILLER}\n")
    (tmp_path / "other").write_text("nothing\n")
    done = cli("neighbors", "model", "--context", f"bo saw{FILLER}", "--corpus", "text", *arguments)
    assert done[0] == status
    assert message in done[2 if status else 1]


def test_word_vectors_have_no_context(cli, tmp_path):
    vectors = encoders.write_vectors(tmp_path / "vectors.txt")
    _, _, error = cli("neighbors", vectors, "saw", "--context", "bo saw", "--corpus", vectors)
    assert "same in every context" in error
