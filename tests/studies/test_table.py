import json
import shutil
import statistics
import subprocess
import sys
import xml.dom.minidom

import pytest

import jaxpt
from jaxpt.cli import main
from jaxpt.storage import lease
from jaxpt.studies.table import plan
from jaxpt.studies.table_study import TableStudy
from tests import runs
from tests.buckets import stand_in_bucket
from tests.tables import HOSTILE, PAIRS, cells_of, endings_of, write_table

pytestmark = pytest.mark.xdist_group("tables")

ONE = "{'a': {'b': score(vectors())}}"
ROWS = f"""{{
    "one": {{"rho": score(vectors(note="Tiny."), 61.5), "tokens": Cell(vectors(), "cost/tokens")}},
    "seeds": {{"rho": score(vectors(seeds=2))}},
    "searched": {{"rho": score(vectors(VALID, search="optimizer.learning_rate=0,0.025,1e38"))}},
    "diverged": {{"rho": score(vectors("optimizer.learning_rate=1e38"), 1.0)}},
    "missing": {{"rho": score(vectors(), data="cbt:test-books")}},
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


def test_equal_runs_are_one_job_and_a_job_follows_those_that_it_needs(tmp_path):
    rows = (
        "{'a': {'b': score(vectors('model.dim=8', init=vectors())), 'c': score(vectors(note='x'))}}"
    )
    record = plan(str(write_table(tmp_path, rows)), "small")
    first, second = record.of_kind("runs")
    assert record.jobs[second].needs(record.jobs) == [first]
    assert len(record.jobs) == 4


@pytest.mark.parametrize(("changed", "kept"), [("corpus.txt", 0), ("pairs.txt", 1)])
def test_a_changed_file_makes_new_jobs_of_those_that_depend_on_it(tmp_path, changed, kept):
    file = str(write_table(tmp_path, ONE))
    before = plan(file, "small").jobs
    (tmp_path / changed).write_text("other words 1\n")
    assert len(plan(file, "small").jobs.keys() & before) == kept


@pytest.mark.parametrize("name", ["vectors.txt", "run/checkpoints/1/checksums.json", "pairs.de"])
def test_so_does_a_changed_model_or_half_of_parallel_text(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rows = "{'a': {'b': score(Run('cove', 'data.train=pairs', init=['run', 'vectors.txt']))}}"
    file = str(write_table(tmp_path, rows))
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("before")
    before = plan(file, "small").jobs
    (tmp_path / name).write_text("and after")
    assert not plan(file, "small").jobs.keys() & before


def test_a_jobs_name_stays_that_of_the_folders_already_stored(tmp_path):
    file = tmp_path / "stored.py"
    file.write_text(
        "from jaxpt import Cell, Run, Table\n"
        "run = Run('glove', 'data.train=text8', search='seed=1,2')\n"
        "get_tables = lambda scale: [Table('', {'a': {'b': Cell(run, 'analogy/accuracy')}})]"
    )
    assert list(plan(str(file), "small").jobs) == [
        "runs/glove-6edf115b73",
        "runs/glove-8dc8720356",
        "choices/best-70294722f9",
        "scores/analogy-dc09158964",
    ]


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (ONE, ["data.trian=x"], "Did you mean 'data.train'"),
        (ONE, ["data.train=text9"], "The catalogue lacks 'text9'"),
        (ONE, ["data.train=text8:dev"], "The split of text8"),
        (ONE, ["data.train=lm1b", "--scale=smoke"], "cannot generate lm1b"),
        ("{'a': {'b': score(vectors('model.dimm=3'))}}", [], "Did you mean 'model.dim'"),
        ("{'a': {'b': score(vectors(search='model.dim=8,-1'))}}", [], "model.dim must be"),
        ("{'a': {'b': score(vectors(init=vectors(seeds=2)))}}", [], "its inits just one"),
        ("{'a': {'b': Cell(vectors(), 'accuracy')}}", [], "TASK/METRIC"),
        ("{'a': {'b': Cell(vectors(), 'analgy/accuracy')}}", [], "Did you mean 'analogy'"),
        ("{'a': {'b': Cell(vectors(), 'analogy/x', options={'limt': 1})}}", [], "'limit'"),
        ("{'a': {'b': Cell('gpt2', 'cost/flops')}}", [], "Only a run of the table"),
        ("{'a': {'b': Cell('gpt2', 'valid/loss')}}", [], "Only a run of the table has a log"),
        ("{'a': {'b': score('vectors.txt')}}", [], "no model at 'vectors.txt'"),
        ("{'a': {'b': score(vectors('\"', init=None))}}", [], "Cannot split the settings"),
        ("{'a': {'b': score(vectors(), '53.3')}}", [], "a number as the paper's figure"),
        ("{'a': {'b': score(vectors('eval.tasks=[analgy]'))}}", [], "Did you mean 'analogy'"),
        ("{'a': {'b': 53.3}}", [], "give a jaxpt.Cell"),
        ("{'a': {'b': score(vectors(search='model.dim=8,9'))}}", [], "needs held-out data"),
        ("{'a': {'b': score(vectors(VALID, search='model.window=2,3'))}}", [], "model.window"),
        ("{'a': {'b': score(vectors('data.valid=sst5:test', search='seed=1,2'))}}", [], "test set"),
        ("{'a': {'b': score(vectors(), step=9)}}", [], "step 9 of a run of 8"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_mistakes_show_before_any_work(cli, tmp_path, rows, arguments, message, flags):
    file, workdir = write_table(tmp_path, rows), tmp_path / "work"
    status, _, error = cli("table", file, "--workdir", workdir, *arguments, *flags)
    assert (status, workdir.exists()) == (2, False)
    assert message in error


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
    assert "cbt_test.txt" in missing["notes"]
    assert (diverged["paper"], unrun["paper"]) == ("1.0", "70")


def test_running_again_repeats_only_mistakes_or_on_request_failures(made, again, tmp_path):
    def repeated():
        ends = endings_of(tmp_path / "work").items() - endings_of(made[1]).items()
        return sorted(name.rpartition("-")[0] for name, _ in ends)

    assert again()[0] == 0
    assert repeated() == ["similarity"]
    assert again("--retry-failed")[0] == 0
    assert repeated() == ["similarity", "word2vec-tiny", "word2vec-tiny"]


def test_a_dry_run_begins_with_what_is_missing(again, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    header, missing = again("--dry-run")[1].split("\n\n")[0].splitlines()
    assert (header.split(), missing.split()[0]) == (["missing", "remedy"], "cbt:test-books")


def test_a_mended_mistake_fills_its_cell(again, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    assert "cbt:test-books is missing" in again()[2]
    (tmp_path / "cbt").mkdir()
    (tmp_path / "cbt" / "cbt_test.txt").write_text(PAIRS)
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
    assert (str(tmp_path.parent) in latex, "/" in latex.replace("/script", "")) == (False, False)
    xml.dom.minidom.parse(str(work / "table-1.svg"))
    assert b"/FontFile2" in (work / "table-1.pdf").read_bytes()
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


@pytest.mark.full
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
def test_a_cell_gets_its_checkpoint_even_if_the_run_is_past_it(cli, tmp_path):
    def table(*steps):
        run = "vectors('checkpoint.every_steps=1 checkpoint.keep=1')"
        cells = ", ".join(f"{step}: score({run}, step={step})" for step in steps)
        file = write_table(tmp_path, f"{{'a': {{{cells}}}}}")
        assert cli("table", file, "--workdir", work, "--workers=0")[0] == 0
        results = (
            json.loads(one.read_text())["result"] for one in work.glob("scores/*/result.json")
        )
        assert sorted(result["protocol"]["step"] for result in results) == sorted(steps)
        assert all(cell["ours"] and not cell["notes"] for cell in cells_of(work))
        return sorted(work.glob("runs/*"))

    work = tmp_path / "work"
    (first,) = table(3)
    assert runs.saved_steps(first) == [3, 8]
    _, second = table(3, 5)
    runs.assert_same_run(first, second)
    endings = endings_of(work)
    assert (len(table(3, 5)), endings_of(work)) == (2, endings)


@pytest.mark.full
def test_files_that_no_argument_names_are_known_by_content(cli, tmp_path, monkeypatch):
    def table():
        assert cli("table", file, "--workdir=work", "--workers=0")[0] == 0
        return cells_of(tmp_path / "work")[0]["ours"], len(endings_of(tmp_path / "work"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path))
    (pairs := tmp_path / "wsc273/WSCollection.xml").parent.mkdir()
    pairs.write_text(PAIRS)
    settings = ["data.train=corpus.txt", "train.steps=8", "checkpoint.every_steps=8"]
    (tmp_path / "own.py").write_text(
        f"import jaxpt\nget_config = lambda: jaxpt.load_config('word2vec:tiny', {settings})"
    )
    file = write_table(tmp_path, "{'a': {'b': score(Run('own.py'), data='winograd')}}")
    rho, jobs = table()
    assert (jobs, table()) == (2, (rho, 2))

    rows = (line.rpartition("\t") for line in PAIRS.splitlines())
    pairs.write_text("".join(f"{words}\t{10 - int(rating)}\n" for words, _, rating in rows))
    reversed_rho, jobs = table()
    assert (float(reversed_rho), jobs) == (pytest.approx(-float(rho)), 3)
    runs.write_corpus(tmp_path / "corpus.txt", seed=5)
    assert [table()[1] for _ in range(2)] == [5, 5]


@pytest.mark.full
def test_a_changed_preset_never_mixes_in_a_table(cli, tmp_path, preset):
    def table(**rows):
        cells = ", ".join(f"{row!r}: {{'rho': score({run})}}" for row, run in rows.items())
        file = write_table(tmp_path, f"{{{cells}}}")
        file.write_text(file.read_text().replace("word2vec:tiny", "mine"))
        return cli("table", file, "--workdir", work, "--workers=0")

    def powers():
        configs = [json.loads(file.read_text()) for file in work.glob("runs/*/config.json")]
        return sorted(config["model"]["noise_power"] for config in configs)

    work = tmp_path / "work"
    preset("word2vec:tiny", {})
    assert table(a="vectors()")[0] == 0
    endings, (before,) = endings_of(work), cells_of(work)
    assert before["notes"] == ""

    preset("word2vec:tiny", {"model.noise_power": 0.5})
    assert table(a="vectors()")[0] == 0
    note = "With an earlier version of mine, which had model.noise_power=0.75."
    assert (endings_of(work), cells_of(work)) == (endings, [before | {"notes": note}])

    assert table(a="vectors(seeds=2)", b="vectors('model.noise_power=1')")[0] == 0
    notes = [cell["notes"].partition(" No winner")[0] for cell in cells_of(work)]
    assert (powers(), notes) == ([0.75, 0.75, 1], [note, ""])

    assert table(c="vectors('seed=5')")[0] == 0  # it shares no run with the others
    assert (powers()[0], cells_of(work)[0]["notes"]) == (0.5, "")
    status, _, error = table(a="vectors()", c="vectors('seed=5')")
    assert (status, "model.noise_power was 0.75 and 0.5" in error) == (2, True)


@pytest.mark.full
def test_seeds_within_a_budget_take_the_same_steps_whatever_the_presets_length(
    cli, tmp_path, preset
):
    for seeds, steps in ((1, 3), (2, 5)):
        preset("word2vec:tiny", {"train.steps": steps})
        run = f"Run('mine', f'data.train={{data_train}}', seeds={seeds}, flops=1e15)"
        file = write_table(tmp_path, f"{{'a': {{'b': Cell({run}, 'cost/flops')}}}}")
        assert cli("table", file, "--workdir", tmp_path / "work", "--workers=0")[0] == 0
    assert [runs.log_of(run)[-1]["step"] for run in tmp_path.glob("work/runs/*")] == [3, 3]


@pytest.mark.full
def test_a_budget_caps_the_steps_by_the_formulas_flops(cli, tmp_path):
    layers, dim, vocabulary, length, batch = 1, 16, 384, 8, 4
    sizes = f"model.layers={layers} model.dim={dim} model.context={length} train.batch_size={batch}"
    per_token = 6 * (12 * layers * dim**2 + 2 * layers * length * dim + vocabulary * dim)
    flops = 10.5 * per_token * length * batch
    run = f"Run('gpt2:tiny', f'data.train={{data_train}} {sizes}', flops={flops})"
    costs = ", ".join(f"{name!r}: Cell({run}, 'cost/{name}')" for name in ("tokens", "flops"))
    costs += f", 'early': Cell({run}, 'cost/flops', step=3)"
    file = write_table(tmp_path, f"{{'a': {{{costs}}}}}")
    assert cli("table", file, "--workdir", tmp_path / "work", "--workers=0")[0] == 0
    tokens, spent, early = (float(cell["ours"]) for cell in cells_of(tmp_path / "work"))
    assert (tokens, spent) == (10 * length * batch, tokens * per_token)
    assert early == pytest.approx(3 * length * batch * per_token)


@pytest.mark.full
def test_a_cell_can_be_what_a_run_logged(cli, tmp_path):
    run = "vectors(VALID + ' checkpoint.every_steps=4 log.every_steps=1')"
    asked = ["'valid/loss'", "'log/loss'", "'log/loss', step=3", "'valid/loss', step=5"]
    columns = ", ".join(f"{n}: Cell({run}, {one})" for n, one in enumerate(asked))
    file, work = write_table(tmp_path, f"{{'a': {{{columns}}}}}"), tmp_path / "work"
    status, output, _ = cli("table", file, "--workdir", work, "--workers=0")
    (folder,) = work.glob("runs/*")
    log = {(line["step"], name): line[name] for line in runs.log_of(folder) for name in line}
    *found, unlogged = cells_of(work)
    expected = [log[8, "valid/loss"], log[8, "loss"], log[3, "loss"]]
    assert (status, [float(cell["ours"]) for cell in found]) == (0, expected)
    assert f"{expected[0]:.3f}" in output
    assert unlogged["notes"].startswith("There is no metric 'valid/loss'")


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


def test_declaring_a_table_imports_neither_jax_nor_matplotlib():
    code = "import jaxpt, sys; jaxpt.Table; sys.exit(bool({'jax', 'matplotlib'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], cwd=runs.ROOT).returncode == 0


@pytest.mark.full
def test_checkpoint_keys_reach_the_runs_and_rename_no_job(again, tmp_path):
    work = tmp_path / "work"
    before, cells = endings_of(work), cells_of(work)
    record = json.loads((work / "table.json").read_text())
    (name,) = record["sheets"][0]["slots"][0]["scores"]
    (run,) = record["jobs"][name]["models"]
    for job in (name, run):
        shutil.rmtree(work / job)
    assert again("checkpoint.every_steps=2", "checkpoint.keep=9", "mesh.data=1")[0] == 0
    assert runs.saved_steps(work / run) == [2, 4, 6, 8]
    assert endings_of(work).keys() == before.keys()
    assert again()[0] == 0  # the other runs kept three checkpoints, which is no other preset
    assert [cell["ours"] for cell in cells_of(work)] == [cell["ours"] for cell in cells]


def test_checkpoint_keys_leave_a_recipe_that_averages_or_anneals_alone():
    study = TableStudy("word2vec", "smoke", settings=["checkpoint.every_steps=7"], offline=True)

    def every(*settings):
        return study.config(["gpt2:tiny", *settings]).checkpoint.every_steps

    assert every() == every("schedule.plateau_factor=0.5", "eval.every_steps=3") == 7
    assert every("checkpoint.average=2") is every("schedule.plateau_factor=0.5") is None


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("mesh.fsdp=3", "does not fit 1 device"),
        ("mesh.fsdp=many", "whole number"),
        ("checkpoint.average=2", "checkpoint.keep"),
    ],
)
def test_a_wrong_key_of_the_machine_is_refused(again, key, message):
    status, _, error = again(key)
    assert status == 2
    assert message in error
