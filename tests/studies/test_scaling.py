"""Scaling laws, on losses that a known law has made."""

import csv
import itertools
import json
import math
import os
import pathlib
import subprocess
import sys
import xml.dom.minidom

import numpy as np
import pytest

import jaxpt
from jaxpt.studies.scaling import law
from jaxpt.studies.scaling.points import read_points
from tests import runs

TRUE = {"E": 1.7, "A": 400.0, "B": 410.0, "alpha": 0.34, "beta": 0.28}
SIZES, LENGTHS = (1e7, 5e7, 2e8, 1e9), (1e9, 4e9, 2e10, 1e11)


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(law, "SAMPLES", 40)


def true_loss(parameters, tokens):
    return 1.7 + 400 / parameters**0.34 + 410 / tokens**0.28


def rows_of(sizes=SIZES, lengths=LENGTHS, *, noise=0.0, shared=0.0, seed=0, loss=true_loss, **more):
    """`shared` is the noise that all runs of a size have in common."""
    random = np.random.default_rng(seed)
    luck = dict(zip(sizes, random.normal(0, shared, len(sizes)), strict=True))
    return [
        {
            "parameters": n,
            "tokens": d,
            "loss": loss(n, d) * math.exp(luck[n] + random.normal(0, noise)),
            **more,
        }
        for n, d in itertools.product(sizes, lengths)
    ]


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def constants(result):
    return {name: result[name] for name in TRUE}


def covers(fields, name, value):
    low, high = fields["intervals"][name]
    return low <= value <= high


def test_the_command_finds_the_law_and_its_predictions(cli, tmp_path):
    file = write_csv(tmp_path / "runs.csv", rows_of())
    status, output, _ = cli("fit", file, "--json", "--predict=70B,1.4T")
    result = json.loads(output)
    assert status == 0
    assert constants(result) == pytest.approx(TRUE, rel=1e-4)
    assert result["predictions"][0]["loss"] == pytest.approx(true_loss(7e10, 1.4e12), rel=1e-5)
    assert result["predictions"][0]["beyond"] == pytest.approx(70)
    assert "alpha  0.3400 [0.3400, 0.3400]" in cli("fit", file)[1]


def test_the_command_writes_the_laws_in_latex(cli, tmp_path):
    old = write_csv(tmp_path / "old_one.csv", rows_of())
    new = write_csv(tmp_path / "new.csv", rows_of(loss=lambda n, d: true_loss(2 * n, 1.5 * d)))
    status, text, _ = cli("fit", old, new, "--latex", "--predict=70B,1.4T")
    assert (status, text.startswith(r"\begin{table}"), str(tmp_path) in text) == (0, True, False)
    assert r"old\_one" in text
    assert r"$\alpha$" + 2 * " & 0.3400 {[}0.3400, 0.3400{]}" in text
    assert " &  & 3.00 {[}3.00, 3.00{]}" in text
    assert f"{true_loss(7e10, 1.4e12):#.4g}" in text


@pytest.mark.parametrize("per_token", [None, lambda n: 900 * n**0.8], ids=["6N", "counted"])
def test_the_best_size_is_that_of_a_search_along_the_budget(per_token):
    rows = rows_of()
    if per_token:
        rows = [row | {"flops": per_token(row["parameters"]) * row["tokens"]} for row in rows]
    (best,) = jaxpt.fit(rows, budgets=1e21)["optimal"]
    sizes = np.geomspace(1e7, 1e11, 20_000)
    losses = true_loss(sizes, 1e21 / (per_token(sizes) if per_token else 6 * sizes))
    assert best["parameters"] == pytest.approx(sizes[losses.argmin()], rel=2e-3)
    assert best["loss"] == pytest.approx(losses.min(), rel=1e-5)


def test_size_by_flops_leaves_out_a_table_that_computes_nothing():
    rows = [
        row
        | {"parameters": row["parameters"] + 2e8, "flops": 6 * row["parameters"] * row["tokens"]}
        for row in rows_of()
    ]
    assert "--size flops" in " ".join(jaxpt.fit(rows)["notes"])
    assert constants(jaxpt.fit(rows, size="flops")) == pytest.approx(TRUE, rel=1e-4)


@pytest.mark.parametrize("diverged", [[5], [15], [0, 6], [12, 13, 14, 15]], ids=str)
def test_diverged_runs_are_named_and_change_nothing(diverged):
    rows = rows_of(noise=0.002)
    rows[2]["loss"] = math.nan
    sound = jaxpt.fit([row for at, row in enumerate(rows) if at not in diverged])
    for at in diverged:
        rows[at]["loss"] *= 1.6
    result = jaxpt.fit(rows)
    assert [one["run"] for one in result["left_out"]] == [f"row {n + 1}" for n in [2, *diverged]]
    assert constants(result) == constants(sound)


def test_runs_that_are_only_noisy_are_all_kept():
    result = jaxpt.fit(rows_of(np.geomspace(1e7, 1e9, 8), noise=0.06))
    assert result["left_out"] == []
    assert "may not describe them" in result["notes"][0]


def test_each_size_and_length_has_its_best_learning_rate_with_all_seeds():
    def at(rate, seed):
        def loss(n, d):  # the best learning rate falls with the size
            return true_loss(n, d) * (1 + 0.03 * (rate != (2 if n > 1e8 else 3)))

        return [row | {"lr": rate, "seed": seed} for row in rows_of(loss=loss)]

    result = jaxpt.fit([row for rate in (1, 2, 3, 4) for seed in (0, 1) for row in at(rate, seed)])
    assert constants(result) == pytest.approx(TRUE, rel=1e-4)
    assert (result["runs"], len(result["notes"])) == (32, 1)
    assert "At 8 of 16" in jaxpt.fit([*at(1, 0), *at(2, 0), *at(3, 0)])["notes"][1]


@pytest.mark.parametrize("failure", [{"loss": math.nan}, {"loss": None, "status": "failed"}])
def test_a_setting_is_not_judged_by_the_seeds_that_survived(failure):
    steady = [row | {"lr": 1, "seed": seed} for row in rows_of() for seed in (0, 1)]
    lucky = [row | {"lr": 2, "seed": 0, "loss": 0.95 * row["loss"]} for row in rows_of()]
    result = jaxpt.fit([*steady, *lucky, *(row | {"seed": 1} | failure for row in lucky)])
    assert (constants(result), result["runs"]) == (pytest.approx(TRUE, rel=1e-4), 32)
    # Only the longest run of the largest model has lost a seed here.
    result = jaxpt.fit([*steady, *lucky, lucky[-1] | {"seed": 1} | failure])
    assert result["runs"] == 15 + 2


def test_a_choice_that_always_failed_leaves_the_others_apart():
    rows = [row for name in ("adamw", "muon") for row in rows_of(optimizer=name)]
    failed = [row | {"loss": math.nan} for row in rows_of(optimizer="sgd")]
    first, second = (jaxpt.fit(given) for given in (rows, [*rows, *failed]))
    assert (second["name"], len(second["others"])) == (first["name"], 1)


@pytest.mark.parametrize("name", ["Average", "Total:"])
def test_a_spreadsheets_last_row_of_totals_is_no_run(name):
    rows = [{"run": f"r{number}"} | row for number, row in enumerate(rows_of())]
    means = {key: np.mean([row[key] for row in rows]) for key in ("parameters", "tokens", "loss")}
    result = jaxpt.fit([*rows, {"run": name} | means])
    assert (constants(result), result["runs"]) == (pytest.approx(TRUE, rel=1e-4), 16)


def test_larger_runs_are_predicted_and_not_fitted():
    large = {"parameters": 1e10, "tokens": 1e12, "loss": true_loss(1e10, 1e12) * 1.05}
    result = jaxpt.fit([*rows_of(), large], max_flops=1e21)
    assert constants(result) == pytest.approx(TRUE, rel=1e-4)
    assert [one["error"] for one in result["predictions"]] == [pytest.approx(1 / 1.05 - 1, 1e-3)]


def test_a_recipe_that_needs_half_the_size_and_two_thirds_of_the_tokens_saves_threefold():
    old = rows_of(noise=0.001, optimizer="adamw")
    new = rows_of(
        noise=0.001, seed=1, loss=lambda n, d: true_loss(2 * n, 1.5 * d), optimizer="muon"
    )
    (saving,) = jaxpt.fit(old, new, budgets=1e19)["savings"]
    assert saving["factor"] == pytest.approx(3, rel=0.03)
    assert covers(saving, "factor", 3)
    assert saving["better"] == "source 2"
    (by_itself,) = jaxpt.fit(old + new, budgets=1e19)["savings"]
    assert (by_itself["factor"], by_itself["baseline"]) == (saving["factor"], "optimizer=adamw")


def test_noise_is_no_saving_and_a_loss_out_of_reach_has_no_factor(cli, tmp_path):
    rows = rows_of(noise=0.003, arm=1) + rows_of(noise=0.003, seed=1, arm=2)
    rows += rows_of(loss=lambda n, d: true_loss(n, d) + 2, arm=3)
    file = write_csv(tmp_path / "runs.csv", rows)
    same, never = json.loads(cli("fit", file, "--by=arm", "--json")[1])["savings"]
    assert (same["better"], covers(same, "factor", 1)) == (None, True)
    assert (never["better"], never["factor"]) == ("arm=1", None)
    assert "neither to be better" in cli("fit", file, "--by=arm")[1]
    assert "no key or column 'leg'" in cli("fit", file, "--by=leg")[2]


def test_a_column_that_names_recipes_splits_the_runs_and_a_date_does_not():
    def better(n, d):
        return true_loss(2 * n, 1.5 * d)

    other_sizes = [1.3 * n for n in SIZES]
    for column, sizes in (("what", SIZES), ("architecture", other_sizes)):
        rows = rows_of(**{column: "old"}) + rows_of(sizes, loss=better, **{column: "new"})
        (saving,) = jaxpt.fit(rows)["savings"]
        assert (saving["recipe"], saving["factor"]) == (f"{column}=new", pytest.approx(3, 1e-3))
    assert jaxpt.fit(rows_of(day="Monday") + rows_of(other_sizes, day="Friday"))["runs"] == 32


@pytest.mark.parametrize("other", ["train_loss", "bpb"])
def test_losses_of_different_kinds_are_not_compared(tmp_path, other):
    def named(name):
        return [{name if k == "loss" else k: v for k, v in row.items()} for row in rows_of()]

    file = write_csv(tmp_path / "runs.csv", named("val_loss"))
    for source in (named(other), write_csv(tmp_path / "other.csv", named(other))):
        with pytest.raises(jaxpt.UserError, match="different losses"):
            jaxpt.fit(file, source)
    with pytest.raises(jaxpt.UserError, match="row 17 has no"):
        jaxpt.fit(named("val_loss") + named(other))
    with pytest.raises(jaxpt.UserError, match="is of a loss"):
        jaxpt.fit(named("Accuracy"), metric="Accuracy")


def on_a_line(tokens_of):
    return [row for n in np.geomspace(1e7, 1e9, 9) for row in rows_of([n], [tokens_of(n)])]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([], "not 0"),
        (rows_of()[::4] * 3, "6 or more pairs"),
        (rows_of([1e8], np.geomspace(1e9, 1e11, 8)), "model sizes, not 1"),
        (rows_of(lengths=[1e9, 1.01e9, 1e10]), "numbers of tokens, not 2"),
        (on_a_line(lambda n: 20 * n), "cannot be told apart"),
        (on_a_line(lambda n: 1e19 / n), "cannot be told apart"),
        (rows_of(loss=lambda n, d: math.inf), "16 were left out"),
    ],
)
def test_runs_that_could_determine_no_law_are_refused(rows, reason):
    with pytest.raises(jaxpt.UserError, match=f"cannot determine.*{reason}"):
        jaxpt.fit(rows)


@pytest.mark.parametrize(
    "rows",
    [
        rows_of(loss=lambda n, d: true_loss(1e8, d)),
        rows_of(loss=lambda n, d: true_loss(1e8, d), noise=0.003),
        rows_of(loss=lambda n, d: true_loss(1e16 / n, d)),
        rows_of([1e8, 1.1e8, 1.2e8, 1.3e8], noise=0.005),
    ],
    ids=["no effect", "noise alone", "larger is worse", "narrow"],
)
def test_an_exponent_that_the_losses_leave_open_gets_no_number(cli, tmp_path, rows):
    result = jaxpt.fit(rows)
    assert (result["alpha"], result["A"], result["optimal"][0]["parameters"]) == (None,) * 3
    json.dumps(result, allow_nan=False)
    assert "alpha  not determined" in cli("fit", write_csv(tmp_path / "runs.csv", rows))[1]


@pytest.mark.parametrize(
    "text",
    [
        "parameters,tokens,loss\n125000000,2500000000,3.25",
        "Model Size,Training FLOP,loss\n1.25e8,1.875e18,3.25",
        "Parameters (N),n_flops,loss\n1.25e8,1.875e18,3.25",
        "N\tD\tL\n125M\t2.5B\t3.25",
        "n_params,train_loss,total_tokens,val_loss\n125_000_000,2,2.5e9,3.25",
        'Runs in May\n\n#Params,Tokens,Loss\n"125,000,000","2,500,000,000",3.25',
        "Params (M);Tokens (billions);Final loss\n125;2,5;3,250",
        "params (k);tokens;loss\n125.000;2,5E+09;3,25",
        '{"tokens": 2.5e9, "flops": 1.875e18, "eval/loss": 3.25}',
        "tokenizer.vocab_size,parameters,tokens,valid/loss,valid/bits_per_byte\n9,125M,2.5B,7,3.25",
    ],
)
def test_files_as_people_write_them(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text)
    ((point,), _) = read_points(tmp_path / "runs.csv", None, ())
    assert (point.parameters, point.tokens, point.loss) == pytest.approx((1.25e8, 2.5e9, 3.25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parameters,tokens,score\n1,2,3", "no column 'loss' among"),
        ("parameters,steps,loss\n1,2,3", "no column 'tokens' or 'flops'"),
        ("params,n_params,tokens,loss\n1,1,2,3", "may both be the parameters"),
        ("parameters,tokens,loss\n1,2,3\nbig,2,3", "line 3: parameters must be a number above 0"),
        ("parameters,tokens,loss\n1,2,-3", "line 2: the loss must be"),
        ("d,params,flops,loss\n768,125M,1e18,3", "'d', 'flops' is something else"),
        ("parameters,tokens,loss\n1,0,3", "line 2: tokens must be"),
    ],
)
def test_a_mistake_in_a_file_is_named(cli, tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    status, _, error = cli("fit", tmp_path / "runs.csv")
    assert (status, message in error) == (2, True), error


def test_a_row_that_did_not_finish_is_left_out_whatever_its_loss():
    rows = rows_of(status="finished")
    rows[3]["status"], rows[4]["status"] = "stopped early", "paused"
    assert [one["run"] for one in jaxpt.fit(rows)["left_out"]] == ["row 4", "row 5"]


@pytest.mark.full
def test_the_plot_keeps_names_as_text_and_overwrites_nothing(cli, tmp_path):
    rows = rows_of(recipe="$\\bad{<a>") + rows_of(recipe="_b")
    file, plot = write_csv(tmp_path / "runs.csv", rows), tmp_path / "plot.svg"
    assert cli("fit", file, "--plot", plot, "--max-flops=5e20")[0] == 0
    texts = xml.dom.minidom.parse(str(plot)).getElementsByTagName("text")
    assert {"recipe=$\\bad{<a>", "recipe=_b", "FLOPs"} <= {one.firstChild.data for one in texts}
    other = write_csv(tmp_path / "other.csv", rows_of())
    assert cli("fit", other, file, "--plot", plot)[0] == 0
    assert ("other.csv" in plot.read_text(), tmp_path.name[-9:] in plot.read_text()) == (
        True,
        False,
    )
    plot.write_text("mine")
    assert cli("fit", file, "--plot", plot)[0] == 2
    assert plot.read_text() == "mine"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")], ids=["png", "pdf"]
)
def test_a_file_is_fitted_and_drawn_without_jax(tmp_path, name, start):
    file = write_csv(tmp_path / "runs.csv", rows_of())
    code = (
        "import jaxpt, sys; jaxpt.fit(sys.argv[1], plot=sys.argv[2]); print('jax' in sys.modules)"
    )
    command = [sys.executable, "-c", code, file, tmp_path / name]
    assert subprocess.check_output(command, cwd=runs.ROOT, text=True) == "False\n"
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.full
@pytest.mark.parametrize(("noise", "shared"), [(0.003, 0), (0.002, 0.004)], ids=["apart", "trunks"])
def test_intervals_cover_the_truth_and_are_not_idle(monkeypatch, noise, shared):
    """Reweighting alone covers alpha about 60% of the time, where a size's runs share noise."""
    monkeypatch.setattr(law, "SAMPLES", 100)
    sizes, lengths, hits, alphas, widths = np.geomspace(1e7, 1e9, 5), LENGTHS, [], [], []
    for seed in range(60):
        rows = rows_of(sizes, lengths, noise=noise, shared=shared, seed=seed)
        result = jaxpt.fit(rows, predict=[(3e9, 3e11)])
        (new,) = rows_of([3e9], [3e11], noise=noise, shared=shared, seed=1000 + seed)
        hits.append([covers(result, name, value) for name, value in TRUE.items()])
        hits[-1].append(covers(result["predictions"][0], "loss", new["loss"]))
        alphas.append(result["alpha"])
        widths.append(np.ptp(result["intervals"]["alpha"]))
    assert np.mean(hits, axis=0).min() >= 0.85  # 0.95, less three standard errors
    assert np.median(widths) < 2.5 * (2 * 1.96 * np.std(alphas))


@pytest.mark.full
def test_chinchillas_runs_give_the_published_fit(cli, monkeypatch):
    """Besiroglu et al. (2024), who leave out the five highest losses."""
    file = pathlib.Path(os.environ.get("JAXPT_DATA_DIR", "")) / "scaling" / "chinchilla.csv"
    if not file.exists():
        pytest.skip("JAXPT_DATA_DIR has no scaling/chinchilla.csv")
    monkeypatch.setattr(law, "SAMPLES", 1000)
    published = {"E": 1.8172, "A": 477.84, "B": 2143.86, "alpha": 0.3473, "beta": 0.3672}
    result = json.loads(cli("fit", file, "--json")[1])
    for name, error in {"E": 0.026, "alpha": 0.015, "beta": 0.021}.items():
        assert result[name] == pytest.approx(published[name], abs=0.005)
        assert np.ptp(result["intervals"][name]) == pytest.approx(2 * 1.96 * error, rel=0.35)
    with open(file, newline="") as lines:
        rows = sorted(csv.DictReader(lines), key=lambda row: float(row["loss"]))
    assert constants(jaxpt.fit(rows[:-5])) == pytest.approx(published, rel=2e-3)
