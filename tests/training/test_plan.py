"""`jaxpt plan`, with the real TPU compiler. It runs apart, since libtpu cannot be unloaded."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import jax
import pytest

from jaxpt.training import plan as planning
from tests import encoders, runs, translators

ROWS, DIM = 12_800, 256  # of the tables; no other axis has as many rows
SMALL = f"model.layers=1 model.dim={DIM} model.heads=2 tokenizer.vocab_size={ROWS}"
CUBE = "mesh.data=2 mesh.fsdp=2 mesh.model=2"
PLANS = {
    "gpt": f"gpt2:124m {SMALL} {CUBE} model.context=128 train.batch_size=16",
    "bert": f"bert:base {SMALL} {CUBE} model.context=128 train.batch_size=16",
    "word2vec": f"word2vec data.max_words={ROWS} model.dim={DIM} train.batch_size=256 mesh.fsdp=8",
    "fsdp": f"gpt2:124m {SMALL} mesh.fsdp=8 model.context=64 train.batch_size=16",
    "13b": "gpt3:13b",
}
EACH = """
import sys
from jaxpt.cli import main
sys.exit(any(main(command.split("|")) for command in sys.argv[1:]))
"""

pytestmark = pytest.mark.xdist_group("planning")


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Per name, the plan and the path of its program."""
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu, of the extra `tpu`, is not installed")
    folder = tmp_path_factory.mktemp("plans")
    commands = [
        "|".join(["plan", *text.split(), "--accelerator=v5e-8", "--json", f"--hlo={folder / name}"])
        for name, text in PLANS.items()
    ]
    environment = os.environ | {"TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": ""}
    done = subprocess.run(
        [sys.executable, "-c", EACH, *commands],
        env=environment,
        cwd=runs.ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = zip(PLANS, done.stdout.splitlines(), strict=True)
    return {name: (json.loads(line), folder / name) for name, line in lines}


def shapes_in(text):
    return [tuple(map(int, sizes.split(","))) for sizes in re.findall(r"f\d\d\[([\d,]+)\]", text)]


@pytest.mark.full
@pytest.mark.parametrize(("name", "parts"), [("gpt", 4), ("bert", 4), ("word2vec", 8), ("fsdp", 8)])
def test_no_device_gathers_a_whole_table_or_all_logits(planned, name, parts):
    plan, program = planned[name]
    text = program.read_text()
    collective = r" = (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)[\w-]*\("
    exchanged = shapes_in(" ".join(re.findall(collective, text)))
    assert plan["fits"]
    assert max(map(math.prod, exchanged)) < ROWS * DIM
    matrices = [shape for shape in shapes_in(text) if math.prod(shape) > ROWS]
    # With `mesh.fsdp` alone, a device has some columns of every row.
    assert all(math.prod(shape) <= ROWS * DIM / parts for shape in matrices if ROWS in shape)
    assert any(ROWS // parts in shape for shape in matrices)


@pytest.mark.full
def test_attention_is_the_splash_kernel(planned):
    assert "splash_mha" in planned["gpt"][1].read_text()


@pytest.mark.full
def test_13_billion_parameters_do_not_fit_eight_small_chips(planned):
    plan, _ = planned["13b"]
    assert not plan["fits"]
    assert plan["parameters"] == pytest.approx(12.85e9, rel=0.01)
    assert plan["state_bytes"] == pytest.approx(12 * plan["parameters"] / 8, rel=0.01)
    assert "more chips" in plan["advice"]


@pytest.mark.parametrize(
    "preset",
    [
        "word2vec",
        "glove",
        "gpt2",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("fasttext", "elmo", "flair", "transformer", "gpt", "gpt3", "bert")
        ),
    ],
)
def test_a_step_is_planned_without_data(cli, monkeypatch, preset):
    """The CPU's compiler takes the place of the TPU's, so this runs where libtpu does not."""
    monkeypatch.setattr(planning, "described_devices", lambda _: jax.devices()[:1])
    status, output, error = cli("plan", f"{preset}:tiny", "--accelerator=v5e-1", "--json")
    assert status == 0, error
    plan = json.loads(output)
    assert plan["fits"]
    assert plan["memory_bytes"] >= plan["state_bytes"] >= 4 * plan["parameters"] > 0


@pytest.mark.full
@pytest.mark.parametrize("key", ["train.flops=1e13", "train.tokens=1e6"])
def test_a_budget_gives_steps_and_hours(cli, monkeypatch, key):
    monkeypatch.setattr(planning, "described_devices", lambda _: jax.devices()[:1])
    monkeypatch.setattr(planning, "_tried", lambda outline, *_: (outline, None))  # no compiling
    sizes = "train.batch_size=8", "data.length=32"
    plan = json.loads(cli("plan", "modern:tiny", *sizes, key, "--accelerator=v5e-1", "--json")[1])
    steps = 1e13 // plan["flops_per_step"] if "flops" in key else 1e6 // (8 * 32)
    assert plan["steps"] == steps
    assert plan["hours"] > 0


@pytest.fixture
def outline(cli, monkeypatch):
    """A plan without its program, and the notices."""
    monkeypatch.setattr(planning, "described_devices", lambda _: jax.devices()[:1])
    monkeypatch.setattr(planning, "_tried", lambda outline, *_: (outline, None))

    def run(*arguments):
        status, output, error = cli("plan", *arguments, "--accelerator=v5e-1", "--json")
        assert status == 0, error
        return json.loads(output), error

    return run


@pytest.mark.parametrize(
    "preset",
    [
        "classify",
        *(pytest.param(f"{n}:tiny", marks=pytest.mark.full) for n in ("word2vec", "transformer")),
    ],
)
def test_tokens_that_follow_from_the_data_give_the_steps_of_the_run(outline, tmp_path, preset):
    if preset == "classify":
        rows = [f"{name} saw {other},{n % 2}" for n, name in enumerate("abcd") for other in "efgh"]
        (data := tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
        keys = [f"init={encoders.write_vectors(tmp_path / 'vectors.txt')}", "train.batch_size=4"]
        keys += ["train.tokens=120"]
    elif preset == "word2vec:tiny":
        data, keys = runs.write_corpus(tmp_path / "a.txt"), ["train.tokens=3e4"]
    else:
        translators.write_pairs(data := tmp_path / "pairs")
        keys = ["data.source=en", "data.target=xx", "model.layers=1", "train.tokens=5e3"]
    plan, _ = outline(preset, f"data.train={data}", *keys)
    runs.train(preset, tmp_path / "run", f"data.train={data}", *keys)
    assert plan["steps"] == runs.saved_steps(tmp_path / "run")[-1] > 1


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (["classify"], "Give data.train"),
        (["classify", "data.train=gs://b/rows.csv"], "not fetch gs:"),
        (["glue:rte"], "follow from the data"),
    ],
)
def test_without_that_data_a_plan_says_why_it_has_no_steps(outline, tmp_path, keys, reason):
    init = f"init={encoders.write_vectors(tmp_path / 'vectors.txt')}"
    plan, said = outline(*keys, init, "train.tokens=1e6")
    assert (plan["steps"], reason in said) == (None, True)
    assert "warning" not in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--accelerator v5e-12", "v5e-8, v5e-16"),
        ("--accelerator v5litepd-8", "Did you mean 'v5litepod-8'"),
        ("--accelerator v5e-8 --utilisation 40", "a fraction"),
    ],
)
def test_mistakes_are_refused(cli, arguments, message):
    status, _, error = cli("plan", "gpt2:124m", *arguments.split())
    assert status == 2
    assert message in error
