"""What the dry run refuses, and what it passes. A launch begins with the same checks."""

import re
import shlex
import shutil

import pytest

from jaxpt.data.generated import write_generated
from jaxpt.studies.scales import QUOTED_SLICE
from jaxpt.studies.table import table_files
from jaxpt.training.plan import require_room
from jaxpt.utils.files import as_path
from launch import environment
from tests import runs
from tests.buckets import stand_in_bucket
from tests.hubs import parquet, stand_in_hub
from tests.launch.launching import launch

STORE = "data.train=gs://b/store"
TINY = f"train gpt2:tiny {STORE}"
TASK = "train glue:rte init=google-bert/bert-base-uncased"
CONFIG = "import jaxpt\n{}\ndef get_config():\n    config = jaxpt.load_config('glue:rte')\n    {}\n"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def check(gcloud, checkout, capsys, tmp_path):
    """Gives a dry run's exit status and messages. HERE is the checkout, and AWAY another folder."""

    def config(imports="", line=""):
        return (
            CONFIG.format(imports, f"config.init = 'gs://b/bert'; {line}") + "    return config\n"
        )

    files = {
        "texts/a.txt": "a",
        "mixed/a.txt": "a",
        "mixed/secret.txt": "a",
        "helper.py": "import rich",
        "secret.py": config(),
        "sound.py": config("import helper", "config.data.train = __file__[:-8] + 'texts/a.txt'"),
        "hidden_import.py": config("import secret"),
        "own_package.py": config("import pytest"),
        "hidden_method.py": config(line="config.method = 'secret.py:Mine'"),
        "broken.py": config(line="undefined"),
        "../away/a.txt": "a",
    }
    for name, text in files.items():
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text(text)

    def run(job, *flags, accelerator="v5e-8"):
        job = job.replace("HERE", str(checkout)).replace("AWAY", str(tmp_path / "away"))
        job = [*shlex.split(job), *["--workdir=gs://b/run"] * ("--workdir" not in job)]
        status = launch(*flags or ["--dry-run"], job=job, accelerator=accelerator)
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (f"train gpt2:124M {STORE}", "Did you mean '124m'"),
        ("train gpt2:124m data.trian=gs://b/text", "Did you mean 'data.train'"),
        (f"{TINY} --trust-cod", "Cannot read '--trust-cod'"),
        (f"{TINY} eval.tasks=[helaswag]", "Did you mean 'hellaswag'"),
        ("train gpt2:124m", "data.train"),
        ("train broken.py", "would fail with NameError"),
        (f"{TASK} data.train=gs://b/run/", "a --workdir of its own"),
        (f"{TINY} log.tracker=wandb", "Set WANDB_API_KEY"),
        ("table nosuch", "The table cannot be 'nosuch'"),
        ("table bert --scale papr", "invalid choice: 'papr'"),
        ("table bert mesh.fsbp=2", "Did you mean 'mesh.fsdp'"),
        ("table bert --dry-run", "needs no TPU"),
        (f"sweep gpt2:tiny {STORE} model.dim=log:8:64", "--trials"),
        (f"sweep gpt2:tiny {STORE} seed=0,1 --workers 9", "--workers 8 or fewer"),
        # What only this machine has.
        ("train gpt2:tiny data.train=secret", "not sent to the TPU"),
        ("train gpt2:tiny data.train=mixed", "not sent to the TPU (mixed/secret.txt)"),
        ("train gpt2:tiny data.train=[texts,mixed/*.txt]", "not sent to the TPU"),
        ("train gpt2:tiny data.train=HERE/texts", "not sent to the TPU"),
        ("train gpt2:tiny data.train=../away", "not sent to the TPU"),
        (f"{TINY} data.valid=AWAY/a.txt", "data.valid is"),
        (f"{TINY} tokenizer.source=AWAY", "tokenizer.source is"),
        (f"""{TINY} "eval.tasks=[{{'task':'perplexity','data':'secret'}}]" """, "not sent"),
        ("train gpt2:tiny data.train=fineweb-ed", "Did you mean 'fineweb-edu'"),
        ("train gpt2:tiny data.train=hf://owner", "hf://datasets/OWNER/NAME"),
        ("train gpt2:tiny data.train=hf://datasets/a/b/*.bin", "`hf download`"),
        (f"{TINY} eval.tasks=[storycloze]", "cannot download storycloze"),
        ("train gpt2:tiny data.train=tfds:lm1b", "TFDS_DATA_DIR"),
        ("train glue:rte init=secret", "init is secret"),
        ("train secret.py", "The code is secret.py"),
        ("train hidden_import.py", "The code is secret.py"),
        ("train hidden_method.py", "secret.py, which is on this machine"),
        ("train own_package.py", "imports pytest"),
        ("table glove data.train=secret", "not sent to the TPU"),
        # What the chips and the disk cannot take.
        (f"{TINY} train.batch_size=100", "A batch of 100 does not divide among 8"),
        (f"{TINY} init=gs://b/gpt train.batch_size=100", "A batch of 100"),
        (f"{TINY} mesh.fsdp=3", "does not fit 8 device(s)"),
        (f"{TINY} mesh.model=8", "4 heads"),
        (f"sweep gpt2:tiny {STORE} train.batch_size=12,16 --workers 1", "train.batch_size=12.)"),
        (f"table glove {STORE} mesh.fsdp=16", "does not fit 8 device(s)"),
        ("train gpt2:124m data.train=c4", "GB of disk, most of it for c4"),
        # 327 GB to download and 800 of text: 4 bytes for a word of 5.3, or 2 for a character.
        ("train glove data.train=c4", "931 GB of disk"),
        ("train elmo data.train=c4", "931 GB of disk"),
        ("train flair data.train=c4", "1,927 GB of disk"),
        full(f"{TINY} train.steps=none", "how long to train"),
        full(f"train gpt2:1558m {STORE} model.scan=true", "They fit with mesh.data=1 mesh.fsdp=8"),
        full(f"train gpt3:13b {STORE} mesh.fsdp=8", "18.0 GiB on each chip"),
    ],
)
def test_a_job_that_would_fail_is_refused(check, job, message):
    status, said = check(job)
    assert status == 2
    assert message in said


@pytest.mark.parametrize(
    ("job", "accelerator"),
    [
        (f"{TASK} mesh.fsdp=4 train.batch_size=100", "v5e-16"),  # a task pads its batches
        ("train sound.py", "v5e-8"),
        (
            "sweep gpt2:tiny init=gs://b/g data.train=texts train.batch_size=12,16",
            "v5e-8",
        ),  # a chip for each
        full("train --trust-code gpt2:124m --config.data.train gs://b/text", "v5e-8"),
        full("train gpt2:tiny data.train=./texts tokenizer.source=openai-community/gpt2", "v5e-8"),
        full("train word2vec data.train=sotu", "v5e-1"),
        full(f"{TINY} data.valid=gs://b/store/valid", "v5e-8"),
        full("train gpt2:tiny data.train=[gs://b/a,hf://datasets/a/b/*.parquet]", "v5e-8"),
        full("table cove --scale smoke mesh.fsdp=2 checkpoint.every_steps=2", "v4-16"),
    ],
)
def test_a_sound_job_passes_without_a_network(check, job, accelerator, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(environment.CHECKOUT)  # as `python -m launch` has it
    monkeypatch.setattr("jaxpt.utils.files._prepare_for_buckets", None)
    status, said = check(job, accelerator=accelerator)
    assert (status, said) == (0, "The job passes every check that needs no network.\n")
    assert not (tmp_path / "command-lines").exists()


def test_data_on_this_machine_counts_for_nothing_and_a_bucket_does(check, monkeypatch, tmp_path):
    job = "train storycloze init=gs://b/gpt"
    monkeypatch.setenv("JAXPT_DATA_DIR", str(tmp_path / "data"))
    write_generated(as_path(tmp_path / "data"), ["storycloze"])
    assert "cannot download storycloze" in check(job)[1]
    monkeypatch.setenv("JAXPT_DATA_DIR", "gs://b/data")
    assert check(job)[0] == 0


@pytest.mark.parametrize(
    ("tracker", "variables", "message"),
    [
        ("wandb", "WANDB_API_KEY=k WANDB_MODE=offline", "Unset WANDB_MODE"),
        ("wandb", "WANDB_API_KEY=k WANDB_BASE_URL=http://localhost:8080", "hosts can reach"),
        ("mlflow", "", "Set MLFLOW_TRACKING_URI"),
        ("mlflow", "MLFLOW_TRACKING_URI=sqlite:///mlflow.db", "hosts can reach"),
        ("trackio", "TRACKIO_DIR=logs", "or TRACKIO_SPACE_ID"),
        ("wandb", "WANDB_API_KEY=k", "passes every check"),
    ],
)
def test_a_tracker_must_be_in_the_hosts_reach(check, monkeypatch, tracker, variables, message):
    monkeypatch.setattr("jaxpt.training.resolving.require_client", lambda config: None)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert message in check(f"{TASK} log.tracker={tracker}")[1]


def test_the_cache_of_a_store_must_fit_the_disk(check, monkeypatch):
    monkeypatch.setenv("JAXPT_STREAM_GB", "500")
    assert "500 GB of disk" in check(TINY)[1]


def test_a_setting_that_the_hosts_would_refuse_is_refused(check, monkeypatch):
    monkeypatch.setenv("JAXPT_CACHE_GB", "20GB")
    status, said = check(TASK)
    assert (status, "JAXPT_CACHE_GB" in said) == (2, True)


@pytest.mark.parametrize(
    "line",
    ["jaxpt.load('a/teacher')", "Corpus('hf://datasets/a/teacher/*')", "Corpus('gs://b/teacher')"],
)
def test_a_users_code_reaches_no_network_either(check, checkout, tmp_path, line):
    code = CONFIG.format("from jaxpt.data.corpus import Corpus", line)
    (checkout / "online.py").write_text(code)
    with stand_in_hub(tmp_path / "hub") as hub, stand_in_bucket(tmp_path / "buckets"):
        status, said = check("train online.py")
    assert (status, hub.requests) == (0, [])
    assert re.search("only as far as its code reads .*teacher", said)


def test_a_shared_disk_may_hold_any_absolute_path(check):
    job = "train glue:rte init=/disk/bert --workdir /disk/run"
    assert check(job, "--dry-run", "--shared-disk")[0] == 0
    assert check(f"{job} data.train=secret", "--dry-run", "--shared-disk")[0] == 2


def test_packages_that_the_checkout_has_outgrown_are_refused(check, checkout):
    project = checkout / "pyproject.toml"
    project.write_text(project.read_text().replace("filelock>=3", "filelock>=99"))
    status, said = check(TASK)
    assert status == 2
    assert "needs filelock>=99" in said


@pytest.mark.full
def test_a_launch_also_asks_the_bucket_and_the_hub_before_it_rents(check, program, tmp_path):
    program("jaxpt", "true")
    (tmp_path / "buckets/b/bert").touch()
    (tmp_path / "buckets/b/half/jaxpt-work").mkdir(parents=True)
    job = "train glue:rte init=gs://b/bert"
    with stand_in_hub(tmp_path / "hub") as hub:
        hub.publish("a/b", {"train.parquet": parquet([{"text": "a"}])})
        for mistake, message in {
            "mesh.fsdp=3": "does not fit 8",
            "--workdir gs://c/run": "no bucket gs://c",
            "init=gs://b/bart": "nothing at gs://b/bart",
            "data.valid=gs://b/half/valid": "gs://b/half is not prepared yet",
            "init=a/model": "no such model",
            "data.train=hf://datasets/a/b/*.csv": "*.csv",
            "eval.tasks=[hellaswag]": "Rowan/hellaswag",
        }.items():
            status, said = check(f"{job} {mistake}", "--spot")
            assert (status, message in said) == (2, True), said
    assert "create" not in (tmp_path / "calls").read_text()
    (tmp_path / "refuse-ls").touch()  # only the TPU may read the bucket
    status, said = check(job, "--spot")
    assert (status, "is unchecked" in said) == (0, True)


@pytest.mark.full
def test_a_store_of_another_config_is_refused_before_renting(check, cli, program, tmp_path):
    program("jaxpt", "true")
    corpus, small = runs.write_corpus(tmp_path / "corpus.txt", 400), "tokenizer.vocab_size=300"
    with stand_in_bucket(tmp_path / "buckets"):
        command = f"data prepare gpt2:tiny data.train={corpus} {small} --workers 1"
        assert cli(*command.split(), "--out", "gs://b/store")[0] == 0
        shutil.copytree(tmp_path / "buckets/b/store", environment.CHECKOUT / "store")
        for job, flag in (("train gpt2:tiny data.train=store", "--dry-run"), (TINY, "--spot")):
            status, said = check(job, flag)
            assert (status, "tokenizer.vocab_size: 300 there" in said) == (2, True), said
        assert "create" not in (tmp_path / "calls").read_text()
        status, said = check(f"{TINY} {small} data.shuffle_tokens=1000000", "--spot")
        assert (status, "unchecked" in said) == (0, False), said


@pytest.fixture(scope="module")
def traced():
    return set()


@pytest.mark.full
@pytest.mark.parametrize("name", table_files())
def test_every_paper_table_plans_on_the_slice_that_it_quotes(check, name, monkeypatch, traced):
    """Each run's batch and mesh divide, and each pre-trained size of network fits a chip."""

    def once_for_each_size(config, *slice_):
        if (size := (config.method, config.model.dim, config.train.batch_size)) not in traced:
            require_room(config, *slice_)
            traced.add(size)

    monkeypatch.setattr("jaxpt.training.plan.require_room", once_for_each_size)
    monkeypatch.setattr(environment, "CHECKOUT", runs.ROOT)
    monkeypatch.setenv("JAXPT_DATA_DIR", "gs://b/data")  # for the sets that need a licence
    job = f"table {name} --scale paper {STORE * (name == 'gpt3')}"  # C4 outgrows the disk
    status, said = check(job, accelerator=QUOTED_SLICE)
    assert status == 0, said
    assert "checked only" not in said
