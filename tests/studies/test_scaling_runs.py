"""Scaling laws from sweeps, tables and run folders."""

import itertools
import json
import shutil

import pytest

import jaxpt
from jaxpt.config import plain
from jaxpt.storage.migrations import RUN_FORMAT
from jaxpt.studies.jobs import Goal, conclude
from jaxpt.studies.scaling import law
from jaxpt.studies.sweep_folder import SweepFolder, SweepRecord, Trial
from jaxpt.studies.table import plan
from jaxpt.studies.table_study import TableStudy
from jaxpt.utils.files import as_path
from tests import runs
from tests.studies.test_scaling import TRUE, constants, rows_of, true_loss
from tests.tables import cells_of

CONFIG = plain(jaxpt.load_config("gpt2:tiny", ["data.train=a.txt"]))


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(law, "SAMPLES", 20)


def write_run(run, row, vocabulary=1024, validation="same", **keys):
    """The files of a run that ended with this loss, and with half as many bits."""
    n, d, loss = row["parameters"], row["tokens"], row["loss"]
    costs = {"parameters": n, "tokens": d, "flops": 6 * n * d, "seconds": 1}
    line = {"step": 9, "valid/loss": loss, "valid/bits_per_byte": loss / 2}
    info = {"format_version": RUN_FORMAT, "requested": {}, "overrides": []}
    files = {
        "metrics.jsonl": line | {f"cost/{key}": value for key, value in costs.items()},
        "results.json": {"metrics": line},
        "run.json": info | {"data": {"data.train": {"a.txt": "digest"}}, "validation": validation},
        "config.json": CONFIG
        | {"tokenizer": CONFIG["tokenizer"] | {"vocab_size": vocabulary}}
        | {"data": CONFIG["data"] | {"train": f"{run}/a.txt"}}
        | keys,
    }
    run.mkdir(parents=True)
    for file, fields in files.items():
        (run / file).write_text(json.dumps(fields))


def write_sweep(path, rows, **keys):
    folder, record = SweepFolder(path), SweepRecord(Goal("valid/loss", "min"), {})
    record.trials = [Trial({}, ["gpt2:tiny"]) for _ in rows]
    for name, row in zip(record.named(), rows, strict=True):
        write_run(folder.job(name), row, **keys)
    folder.write(record)
    return folder


def test_only_a_sweeps_finished_trials_are_fitted(tmp_path):
    folder = write_sweep(tmp_path, rows_of())
    conclude(folder.job("trials/0001"), "failed", "The loss is nan.")
    conclude(folder.job("trials/0006"), "stopped early")
    (tmp_path / "trials/0011/results.json").unlink()
    shutil.rmtree(tmp_path / "trials/0016")
    result = jaxpt.fit(tmp_path)
    reasons = ["failed: The loss is nan", "stopped early", "unfinished", "unfinished"]
    assert [one["reason"] for one in result["left_out"]] == reasons
    assert constants(result) == pytest.approx(TRUE, rel=1e-3)
    finished = [tmp_path / "trials" / f"{n:04}" for n in range(1, 17) if n % 5 != 1]
    assert constants(jaxpt.fit(*finished)) == constants(result)


def test_branches_of_each_seed_are_all_fitted(tmp_path):
    for seed in (0, 1):
        for number, row in enumerate(rows_of(noise=0.001, seed=seed)):
            write_run(tmp_path / f"{seed}-{number}", row, seed=seed, branch=f"{seed}/checkpoints/5")
    result = jaxpt.fit(*sorted(tmp_path.glob("[01]-*")))
    assert (result["runs"], result["others"]) == (32, [])


def test_a_learning_rate_that_failed_with_another_seed_is_not_chosen(tmp_path):
    for number, row in enumerate(rows_of()):
        for rate, seed in itertools.product((0.1, 0.2), (0, 1)):
            run = tmp_path / f"run-{number}-{rate}-{seed}"
            optimizer = CONFIG["optimizer"] | {"learning_rate": rate}
            lucky = row | {"loss": row["loss"] * (0.95 if rate == 0.2 else 1)}
            write_run(run, lucky, seed=seed, optimizer=optimizer)
            if (rate, seed) == (0.2, 1):
                conclude(as_path(run), "failed", reason="The loss is nan.")
    result = jaxpt.fit(*sorted(tmp_path.glob("run-*")))
    assert (constants(result), result["runs"]) == (pytest.approx(TRUE, rel=1e-3), 32)


def test_two_sweeps_are_compared_by_a_loss_that_means_the_same_in_both(tmp_path):
    keys = {"a": {}, "moved": {}, "words": {"vocabulary": 2048}, "text": {"validation": "other"}}
    a, moved, words, text = (write_sweep(tmp_path / n, rows_of(), **keys[n]).path for n in keys)
    assert jaxpt.fit(a, moved)["metric"] == "valid/loss"
    result = jaxpt.fit(a, words)
    assert (result["metric"], result["E"]) == ("valid/bits_per_byte", pytest.approx(0.85, 1e-3))
    with pytest.raises(jaxpt.UserError, match=r"differ in tokenizer\.vocab_size"):
        jaxpt.fit(a, words, metric="valid/loss")
    with pytest.raises(jaxpt.UserError, match="validated on different examples"):
        jaxpt.fit(a, text)
    with pytest.raises(jaxpt.UserError, match="is of a loss"):
        jaxpt.fit(a, metric="valid/accuracy")
    with pytest.raises(jaxpt.UserError, match="not a sweep, a table or a run"):
        jaxpt.fit(tmp_path)


@pytest.mark.parametrize(
    "cell",
    [
        "Cell(None, 'fit/alpha')",
        "Cell(run, 'valid/loss', fit=[run])",
        "Cell(None, 'fit/E', fit=[3])",
    ],
)
def test_a_cell_of_a_law_needs_its_runs(tmp_path, cell):
    (file := tmp_path / "mine.py").write_text(
        "from jaxpt import Cell, Run, Table\nrun = Run('gpt2:tiny')\n"
        f"get_tables = lambda scale: [Table('t', {{'a': {{'b': {cell}}}}})]"
    )
    with pytest.raises(jaxpt.UserError, match="fit/NAME"):
        plan(str(file), "small")


TABLE = """
from jaxpt import Cell, Run, Table

def get_tables(scale):
    large, *fit = (Run("gpt2:tiny", f"data.train={corpus} seed={{n}}") for n in range(18))
    cells = {{name: Cell(large, name, fit=fit) for name in ("fit/loss", "fit/error_percent")}}
    return [Table("t", {{"a": cells | {{"alpha": Cell(None, "fit/high/alpha", fit=fit)}}}})]
"""


def test_a_table_fits_its_runs_less_one_that_failed_and_predicts_another(cli, tmp_path):
    corpus, work = runs.write_corpus(tmp_path / "corpus.txt"), tmp_path / "work"
    (file := tmp_path / "mine.py").write_text(TABLE.format(corpus=corpus))
    study = TableStudy(str(file), "small", work)
    study.folder.write(study.record)
    *fitted, failed, large = map(study.folder.job, study.record.of_kind("runs"))
    expected = true_loss(1e10, 1e12)
    rows = [*rows_of(), {"parameters": 1e10, "tokens": 1e12, "loss": expected / 1.05}]
    for run, row in zip([*fitted, large], rows, strict=True):
        write_run(run, row)
        conclude(run, "finished")
    failed.mkdir()
    conclude(failed, "failed", "It diverged.")
    status, _, error = cli("table", file, "--workdir", work, "--workers=0")
    assert status == 0, error
    cells = cells_of(work)
    assert [float(cell["ours"]) for cell in cells] == pytest.approx([expected, 5, 0.34], rel=1e-3)
    assert f"leaves out {failed.name} (failed: It diverged)" in cells[0]["notes"]
    (predicted,) = jaxpt.fit(work, max_flops=1e21)["predictions"]
    assert predicted["error"] == pytest.approx(0.05, rel=1e-3)
