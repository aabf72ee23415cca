import json

import pytest

import jaxpt
from experiments.speed import word_vectors


def test_the_corpus_is_cut_into_lines_and_loses_no_word(tmp_path):
    words = [f"w{number}" for number in range(1300)]
    (tmp_path / "text").write_text(" ".join(words))
    assert word_vectors.write_lines(str(tmp_path / "text"), tmp_path / "lines", repeat=2) == 2600
    lines = [line.split() for line in (tmp_path / "lines").read_text().splitlines()]
    assert [len(line) for line in lines] == [1000, 1000, 600]
    assert [word for line in lines for word in line] == words * 2


def test_training_speed_is_words_over_time_between_the_first_and_the_last_interval(tmp_path):
    speeds = {10: 1, 20: 100, 25: 25, 28: 900}  # at 10 words a step: 100 in 1 s, then 50 in 2 s
    lines = [{"step": step, "tokens_per_second": speed} for step, speed in speeds.items()]
    (tmp_path / "metrics").write_text("\n".join(map(json.dumps, [*lines, {"step": 28}])))
    assert word_vectors.training_speed(tmp_path / "metrics") == pytest.approx(150 / 3)


@pytest.mark.parametrize(
    "arguments", [each for both in word_vectors.OURS.values() for each in both]
)
def test_every_case_names_a_preset_and_its_keys(arguments):
    preset, *keys = arguments.split()
    assert jaxpt.load_config(preset, keys).train.epochs == (15 if "glove" in preset else 5)


@pytest.mark.full
def test_a_case_runs_beside_its_peer(tmp_path, capsys):
    (tmp_path / "text").write_text(" ".join(f"w{n * n % 101}" for n in range(20_000)))
    (tmp_path / "questions").write_text("w1 w4 w9 w16\n")
    files = {"--corpus": "text", "--analogies": "questions", "--out": "out.json"}
    assert not word_vectors.main(["skipgram", *(f"{k}={tmp_path / v}" for k, v in files.items())])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["program"], row["questions"]) for row in rows] == [("jaxpt", 1), ("gensim", 1)]
    assert "| skipgram | gensim |" in capsys.readouterr().out


@pytest.mark.full
def test_a_peer_that_makes_fewer_passes_has_only_its_rate(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{n * n % 101}" for n in range(20_000)))
    (tmp_path / "questions").write_text("w1 w4 w9 w16\n")
    files = {"--corpus": "text", "--analogies": "questions", "--out": "out.json"}
    options = ["--peer-epochs=1", *(f"{k}={tmp_path / v}" for k, v in files.items())]
    assert not word_vectors.main(["cbow", *options])
    ours, peer = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {"seconds", "accuracy"} <= ours.keys()
    assert peer.keys() == {"case", "program", "words_per_second"}
