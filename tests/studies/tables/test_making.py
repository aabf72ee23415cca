import json
import shutil
import statistics
import subprocess
import xml.dom.minidom

import pytest

import jaxpt
from jaxpt.cli import main
from jaxpt.storage import lease
from tests import runs
from tests.buckets import stand_in_bucket
from tests.tables import HOSTILE, PAIRS, cells_of, endings_of, write_table

pytestmark = pytest.mark.xdist_group("tables")

ROWS = f"""{{
    "one": {{"rho": score(vectors(note="Tiny."), 61.5), "tokens": Cell(vectors(), "cost/tokens")}},
    "seeds": {{"rho": score(vectors(seeds=2))}},
    "searched": {{"rho": score(vectors(search="optimizer.learning_rate=0,0.025,1e38"))}},
    "diverged": {{"rho": score(vectors("optimizer.learning_rate=1e38"), 1.0)}},
    "missing": {{"rho": score(vectors(), data="winograd")}},
    {HOSTILE!r}: {{"rho": Cell(paper=70, note={HOSTILE!r})}},
}}"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    file = write_table(folder, ROWS, HOSTILE, "against='tokens'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPT_DATA_DIR", str(folder / "nothing"))
        assert main(["table", str(file), "--workdir", str(folder / "work"), "--workers=0"]) == 0
        yield file, folder / "work"


@pytest.fixture
def again(made, cli, tmp_path):
    """Runs the command on a copy of the folder, at `tmp_path / "work"`."""
    shutil.copytree(made[1], tmp_path / "work")
    return lambda *more: cli("table", made[0], "--workdir", tmp_path / "work", "--workers=0", *more)


def spearman(made, folder, *settings):
    corpus, pairs = (made[0].parent / name for name in ("corpus.txt", "pairs.txt"))
    model = runs.train("word2vec:tiny", folder, f"data.train={corpus}", "train.steps=8", *settings)
    return 100 * jaxpt.evaluate(model, "similarity", data=str(pairs))["metrics"]["spearman"]


def test_cells_are_what_train_and_evaluate_give(made, tmp_path):
    one, _, seeds, *_ = cells_of(made[1])
    scores = [spearman(made, tmp_path / str(seed), f"seed={seed}") for seed in (0, 1)]
    assert (float(one["ours"]), one["paper"], one["notes"]) == (scores[0], "61.5", "Tiny.")
    assert float(seeds["ours"]) == pytest.approx(statistics.fmean(scores))
    assert float(seeds["deviation"]) == pytest.approx(statistics.stdev(scores))


def test_a_search_takes_the_lowest_loss_of_the_runs_that_finished(made):
    (choice,) = made[1].glob("choices/*/result.json")
    run = made[1] / json.loads(choice.read_text())["result"]["run"]
    assert json.loads((run / "config.json").read_text())["optimizer"]["learning_rate"] == 0.025


def test_a_cell_without_a_score_is_empty_and_says_why(made):
    *_, diverged, missing, unrun = cells_of(made[1])
    assert [cell["ours"] for cell in (diverged, missing, unrun)] == ["", "", ""]
    assert "diverged" in diverged["notes"]
    assert "WSCollection.xml" in missing["notes"]
    assert (diverged["paper"], unrun["paper"]) == ("1.0", "70")


def test_running_again_repeats_only_mistakes_or_on_request_failures(made, again, tmp_path):
    def repeated():
        ends = endings_of(tmp_path / "work").items() - endings_of(made[1]).items()
        return sorted(name.rpartition("-")[0] for name, _ in ends)

    assert again()[0] == 0
    assert repeated() == ["similarity"]
    assert again("--retry-failed")[0] == 0
    assert repeated() == ["similarity", "word2vec-tiny"]


def test_a_mended_mistake_fills_its_cell(again, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    assert "winograd is missing" in again()[2]
    (tmp_path / "wsc273").mkdir()
    (tmp_path / "wsc273" / "WSCollection.xml").write_text(PAIRS)
    again()
    one, *_, missing, _ = cells_of(tmp_path / "work")
    assert missing["ours"] == one["ours"]


def test_text_stays_text_in_every_output(again, cli, tmp_path):
    work = tmp_path / "work"
    assert "\x1b" not in again()[1]
    assert cells_of(work)[-1]["row"].startswith("'=1+1")
    assert (
        r"=1+1\|\<script\>a\</script\> 50% \& \$\\input{x}\$ \[b\](c)"
        in (work / "table.md").read_text()
    )
    latex = (work / "table.tex").read_text()
    assert r"50\% \& \$\textbackslash{}input\{x\}\$ {[}b{]}(c)" in latex
    assert r"\input" not in latex
    xml.dom.minidom.parse(str(work / "table-1.svg"))
    assert cli("report", work)[0] == 0
    page = (work / "report.html").read_text()
    assert "<script" not in page
    assert all(text in page for text in ("&lt;script&gt;", "(61.5)", "Curves of word2vec:tiny"))


def test_a_folder_that_holds_something_else_is_refused(made, again, cli, tmp_path):
    status, _, error = again("--scale=paper")
    assert (status, "at the scale small" in error) == (2, True)
    status, _, error = cli("table", made[0], "--workdir", tmp_path)
    assert (status, "is not a table's folder" in error) == (2, True)


def test_a_table_without_any_score_fails(cli, tmp_path):
    file = write_table(tmp_path, f"{{'a': {{'b': score({str(tmp_path / 'empty')!r})}}}}")
    (tmp_path / "empty").mkdir()
    status, _, error = cli("table", file, "--workdir", tmp_path / "work", "--workers=0")
    assert (status, "is not a model" in error) == (2, True)


def test_an_interrupted_table_resumes_in_another_place(cli, tmp_path):
    settings = "checkpoint.every_steps=4"
    rows = f"{{'a': {{'b': score(vectors()), 'c': score(vectors({settings!r}, init=vectors()))}}}}"
    first = write_table(tmp_path, "{'a': {'b': score(vectors())}}")
    assert cli("table", first, "--workdir", tmp_path / "work", "--workers=0")[0] == 0
    before, file = endings_of(tmp_path / "work"), write_table(tmp_path, rows)
    with runs.signal_after(4):
        assert cli("table", file, "--workdir", tmp_path / "work", "--workers=0")[0] == 75
    assert [cell["notes"] for cell in cells_of(tmp_path / "work")] == ["", "Not run."]

    moved = (tmp_path / "work").rename(tmp_path / "moved")
    status, _, error = cli("table", file, "--workdir", moved, "--workers=0")
    assert (status, "Resuming at step" in error) == (0, True)
    assert all(cell["ours"] for cell in cells_of(moved))
    assert before.items() < endings_of(moved).items()


@pytest.mark.full
def test_a_budget_caps_the_steps_by_the_formulas_flops(cli, tmp_path):
    layers, dim, vocabulary, length, batch = 1, 16, 384, 8, 4
    sizes = f"model.layers={layers} model.dim={dim} model.context={length} train.batch_size={batch}"
    per_token = 6 * (12 * layers * dim**2 + 2 * layers * length * dim + vocabulary * dim)
    flops = 10.5 * per_token * length * batch
    run = f"Run('gpt2:tiny', f'data.train={{data_train}} {sizes}', flops={flops})"
    costs = ", ".join(f"{name!r}: Cell({run}, 'cost/{name}')" for name in ("tokens", "flops"))
    file = write_table(tmp_path, f"{{'a': {{{costs}}}}}")
    assert cli("table", file, "--workdir", tmp_path / "work", "--workers=0")[0] == 0
    tokens, spent = (float(cell["ours"]) for cell in cells_of(tmp_path / "work"))
    assert (tokens, spent) == (10 * length * batch, tokens * per_token)


@pytest.mark.full
def test_two_workers_give_the_same_table(made, tmp_path):
    command = runs.command("table", made[0], "--workdir", tmp_path, "--workers=2")
    done = subprocess.run(command, capture_output=True, text=True, cwd=runs.ROOT)
    assert done.returncode == 0, done.stderr
    assert cells_of(tmp_path) == cells_of(made[1])
    started = [line for line in done.stderr.splitlines() if line.startswith("[")]
    assert len(set(started)) == len(endings_of(tmp_path))


@pytest.mark.full
def test_a_table_in_a_bucket(made, cli, tmp_path, monkeypatch):
    file = write_table(tmp_path, "{'one': {'rho': score(vectors())}}")
    monkeypatch.setattr(lease, "SETTLING_SECONDS", 0)
    with stand_in_bucket(tmp_path):
        status, output, error = cli("table", file, "--workdir", "gs://bucket/table", "--workers=0")
        assert status == 0, error
        assert cli("report", "gs://bucket/table")[0] == 0
    assert f"{float(cells_of(made[1])[0]['ours']):.1f}" in output
