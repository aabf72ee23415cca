import importlib.metadata
import json
import re
import shlex
import sys
from types import SimpleNamespace

import pytest

from launch import environment, follow, hosts, provision, record
from launch.__main__ import main
from tests import runs
from tests.launch.launching import TOKEN, launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a TPU's hosts run Linux")
AWKWARD = ["a b", "it's", '"quoted"', "$HOME", "$(touch injected)", "`id`;", "two\nlines", "*"]
SECOND_LEADS = "echo This host is process $((1 - ${HOME: -1})).; basename $HOME"
UNTIL_STOPPED = "trap 'echo saved >$BUCKET/saved; exit 75' TERM; while :; do sleep 0.05; done"


@pytest.fixture
def cloud(gcloud, checkout, monkeypatch):
    """A test says what `jaxpt` does on the hosts, so its jobs are made up, and go unchecked."""
    monkeypatch.setattr("launch.__main__._check_job", lambda args: SimpleNamespace(trackers=()))
    monkeypatch.setattr("launch.__main__._check_online", lambda job, reach: None)
    return gcloud


def calls(cloud, verb):
    return (cloud.parent / "calls").read_text().split().count(verb)


def make_tpu(cloud):
    (cloud / "t/host0").mkdir(parents=True)
    (cloud / "t/labels").write_text('{"jaxpt-launch": "another"}')
    (cloud / "t/state").write_text("READY")


def test_every_host_gets_the_checkout_and_the_arguments_unchanged(cloud, program, capsys):
    seen = '"$JAXPT_DISTRIBUTED" "$(ls)" "$@"'
    program("jaxpt", f"printf '%s\\0' {seen} >$BUCKET/$(basename $HOME); {SECOND_LEADS}")
    job = ["train", "--workdir=gs://b/run", *AWKWARD]
    assert launch(job=job, accelerator="v4-16") == 0
    for host in ("host0", "host1"):
        files = "mine.py\npyproject.toml"
        assert (cloud.parent / host).read_text().split("\0") == ["1", files, *job, ""]
    assert capsys.readouterr().out == "This host is process 0.\nhost1\n"
    assert not list(cloud.iterdir())
    assert not record.names()


@pytest.mark.parametrize("is_tracked", [True, False])
def test_the_hosts_get_a_tracker_and_its_login(cloud, program, monkeypatch, capsys, is_tracked):
    reach = SimpleNamespace(trackers={"wandb"} if is_tracked else set())
    monkeypatch.setattr("launch.__main__._check_job", lambda args: reach)
    for name in ("WANDB_API_KEY", "WANDB_DIR", "MLFLOW_TRACKING_TOKEN"):
        monkeypatch.setenv(name, "made-up-key")
    assert launch("--dry-run") == 0
    said = "".join(capsys.readouterr())
    assert ("made-up-key" in said, "pytest==" in said) == (False, is_tracked)

    fake = (cloud.parent / "bin/gcloud").read_text().splitlines()[1]
    program("gcloud", f"unset WANDB_API_KEY WANDB_DIR MLFLOW_TRACKING_TOKEN; {fake}")
    program("uv", 'echo "$@" >$BUCKET/installed')
    program("jaxpt", "env | grep made-up-key >$BUCKET/seen; true")
    assert launch() == 0
    assert (cloud.parent / "seen").read_text() == "WANDB_API_KEY=made-up-key\n" * is_tracked
    extras = "tpu,gcs,demo" + ",wandb" * is_tracked
    assert (cloud.parent / "installed").read_text().endswith(f" ./code[{extras}]\n")
    kept = [file for file in (cloud.parent / "state").rglob("*") if file.is_file()]
    assert not any(b"made-up-key" in file.read_bytes() for file in kept)


def test_a_table_is_launched_like_a_run(cloud, program, capsys):
    program("jaxpt", 'echo "$@"')
    job = ["table", "bert", "--scale=paper", "--workdir=gs://b/bert"]
    assert launch(job=job) == 0
    assert capsys.readouterr().out.split() == job


@pytest.mark.parametrize(
    ("flags", "state"),
    [(["--spot"], "PREEMPTED"), (["--spot", "--queued"], "PREEMPTED"), (["--queued"], "UNKNOWN")],
)
def test_a_lost_tpu_is_created_again(cloud, program, flags, state):
    preempt = f"printf {state} >{cloud}/t/new; mv {cloud}/t/new {cloud}/t/state; sleep 60"
    program("jaxpt", f"if mkdir $BUCKET/once; then {preempt}; fi")
    assert launch(*flags) == 0
    assert (calls(cloud, "create"), calls(cloud, "delete")) == (2, 2)


def test_a_failed_request_gives_googles_reason(cloud, monkeypatch, capsys):
    monkeypatch.setenv("STAND_IN_STATE", "FAILED")
    assert launch("--queued") == 1
    assert "There is no more capacity" in capsys.readouterr().err
    assert not list(cloud.iterdir())


def test_the_output_survives_a_connection_that_breaks(cloud, program, capsys):
    (cloud.parent / "break-log").touch()
    program("jaxpt", "echo trained")
    assert launch() == 0
    assert capsys.readouterr().out == "trained\n"


def test_a_job_that_saved_and_stopped_is_started_again_up_to_a_limit(cloud, program, capsys):
    program("jaxpt", "echo started; exit 75")
    assert launch("--max-restarts=1") == 1
    assert capsys.readouterr().out == "started\n" * 2
    assert (calls(cloud, "create"), calls(cloud, "delete")) == (1, 1)


def test_a_failure_on_any_host_is_shown_and_the_tpu_deleted(cloud, program, capsys):
    program("jaxpt", "[[ $HOME == *1 ]] && { echo no such key; exit 2; }; sleep 60")
    assert launch(accelerator="v4-16") == 2
    assert "no such key" in capsys.readouterr().err
    assert not list(cloud.iterdir())


def test_a_failed_installation_leaves_nothing(cloud, program, monkeypatch, capsys):
    monkeypatch.setattr(follow, "MAX_FAILURES_IN_A_ROW", 2)
    program("uv", "echo no wheel; false")
    assert launch() == 1
    assert "no wheel" in capsys.readouterr().err
    assert not list(cloud.iterdir())


@pytest.mark.parametrize(("flags", "status"), [([], 2), (["--queued"], 2), (["--existing"], 0)])
def test_a_tpu_that_was_there_is_never_deleted(cloud, program, flags, status):
    make_tpu(cloud)
    program("jaxpt", "true")
    assert launch(*flags) == status
    assert (calls(cloud, "create"), calls(cloud, "delete")) == (0, 0)


def test_a_tpu_that_cannot_be_deleted_is_reported(cloud, program, capsys):
    program("jaxpt", "true")
    (cloud.parent / "refuse-delete").touch()
    assert launch() == 1
    assert "tpus tpu-vm delete t --zone=z --project=usual" in capsys.readouterr().err
    assert record.names() == ["t"]


def test_a_deletion_waits_out_the_provisioning(cloud, program, monkeypatch):
    delete, refusals = provision.Tpu.delete, ["PROVISIONING"] * 3 + ["READY"]

    def refuse_at_first(self):
        if not refusals:
            return delete(self)
        (cloud / "t/state").write_text(refusals.pop(0))
        raise follow.CallFailed("not now")

    monkeypatch.setattr(follow, "MAX_FAILURES_IN_A_ROW", 2)
    monkeypatch.setattr(provision.Tpu, "delete", refuse_at_first)
    program("jaxpt", "true")
    assert launch() == 0
    assert not list(cloud.iterdir())


def test_data_folders_travel_if_they_are_in_a_bucket(cloud, program, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://b/it's here")
    monkeypatch.setenv("JAXPT_DATA_DIR", "/local")
    monkeypatch.delenv("JAXPT_CACHE_DIR")
    program("jaxpt", "cp $HOME/*/job.sh $BUCKET")
    assert launch() == 0
    exports, _ = (cloud.parent / "job.sh").read_text().splitlines()
    assert shlex.split(exports) == ["export", "TFDS_DATA_DIR=gs://b/it's here"]


def test_hosts_get_the_token_and_the_cache_settings_and_no_file_or_line_keeps_the_token(
    cloud, program, monkeypatch, capsys, tmp_path
):
    settings = {"JAXPT_CACHE_DIR": str(tmp_path / "a disk/cache"), "JAXPT_STREAM_GB": "3"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    make_tpu(cloud)  # the user's own, whose files outlive the launch
    seen = '"$JAXPT_CACHE_DIR" "$JAXPT_STREAM_GB" "$(rev <<<"$HF_TOKEN")"'
    modes = "stat -c %a $XDG_STATE_HOME/*/*/t/credentials.env $HOME/jaxpt-*"
    program("jaxpt", f"printf '%s\\n' {seen}; {modes}; mkdir $BUCKET/once && exit 75; exit 0")
    assert launch("--existing", "--dry-run") == 0
    said = "".join(capsys.readouterr())
    assert launch("--existing") == 0
    output, error = capsys.readouterr()
    expected = [*settings.values(), TOKEN[::-1], "600", "700"]
    assert [line for line in output.splitlines() if "mkdir" not in line] == expected * 2
    assert (tmp_path / "a disk/cache").is_dir()
    assert TOKEN not in said + output + error
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert tmp_path / "command-lines" in files
    assert not [file for file in files if TOKEN.encode() in file.read_bytes()]


def test_a_failed_installation_leaves_no_token_on_the_host(cloud, program, monkeypatch):
    monkeypatch.setattr(follow, "MAX_FAILURES_IN_A_ROW", 1)
    make_tpu(cloud)
    program("uv", "exit 1")
    assert launch("--existing") == 1
    names = {file.name for file in cloud.glob("t/host0/jaxpt-*/*")}
    assert "job.sh" in names
    assert record.CREDENTIALS not in names


def test_a_new_tpu_installs_what_the_preempted_one_did(cloud, program, monkeypatch):
    create = provision.Tpu.create

    def upgrade_and_create(self):
        monkeypatch.setattr(environment, "packages", lambda: {"filelock": "99"})
        monkeypatch.setattr(environment, "installation", dict)
        create(self)

    monkeypatch.setattr(provision.Tpu, "create", upgrade_and_create)
    program("uv", 'echo "$@" $(cat versions.txt) >>$BUCKET/installed')
    preempt = f"printf PREEMPTED >{cloud}/t/new; mv {cloud}/t/new {cloud}/t/state; sleep 60"
    program("jaxpt", f"if mkdir $BUCKET/once; then {preempt}; fi")
    assert launch("--spot") == 0
    venv, install, *again = (cloud.parent / "installed").read_text().splitlines()
    assert again == [venv, install]
    assert f"--python 3.{sys.version_info.minor} " in venv
    assert re.search(r"--constraints versions.txt --exclude-newer \d{4}-.*Z ./code\[tpu,", install)
    for name in ("filelock", "rich", "pygments"):  # rich needs the last
        assert f"{name}=={importlib.metadata.version(name)}" in install.split()
    assert "pytest" not in install


def test_a_pod_is_not_rented_while_the_agent_lacks_gclouds_key(cloud, program, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(cloud.parent))
    (cloud.parent / ".ssh").mkdir()
    (cloud.parent / ".ssh/google_compute_engine.pub").write_text("ssh-rsa GCLOUD me")
    program("jaxpt", "true")
    program("ssh-add", "echo ssh-rsa OTHER me")
    assert launch(accelerator="v4-16") == 2
    assert "ssh-add" in capsys.readouterr().err
    assert calls(cloud, "create") == 0
    program("ssh-add", "echo ssh-rsa GCLOUD a comment")
    assert launch(accelerator="v4-16") == 0


def test_a_stop_just_before_the_creation_leaves_nothing(cloud, monkeypatch):
    create = provision.Tpu.create

    def stop_and_create(self):
        assert main(["stop", "t"]) == 0
        create(self)

    monkeypatch.setattr(provision.Tpu, "create", stop_and_create)
    assert launch() == 75
    assert (calls(cloud, "create"), calls(cloud, "delete")) == (1, 1)


@pytest.mark.parametrize("flag", ["--shared-disk", "--existing"])
def test_a_relative_workdir_is_refused(cloud, capsys, flag):
    assert launch(flag, job=["train", "c", "--workdir", "runs/a"]) == 2
    assert "absolute path" in capsys.readouterr().err


def test_after_ctrl_c_the_job_goes_on_until_it_is_stopped(cloud, program, monkeypatch, capsys):
    def interrupt(self, offset):
        raise KeyboardInterrupt

    program("jaxpt", UNTIL_STOPPED)
    monkeypatch.setattr(hosts.Hosts, "log", interrupt)
    assert launch() == 130
    assert "may still be running" in capsys.readouterr().err
    assert main(["status"]) == 0
    assert "TPU: ready  job: running" in capsys.readouterr().out
    assert main(["stop", "t"]) == 0
    assert (cloud.parent / "saved").exists()
    assert not list(cloud.iterdir())


def test_a_dry_run_prints_commands_and_touches_nothing(cloud, capsys):
    assert launch("--dry-run", "--queued", "--spot", "--project=p") == 0
    commands = [shlex.split(line, comments=True) for line in capsys.readouterr().out.splitlines()]
    create = next(command for command in commands if "create" in command)
    assert {"--accelerator-type=v5litepod-8", "--spot", "--node-id=t", "--project=p"} < set(create)
    assert commands[-1][3:7] == ["queued-resources", "delete", "t", "--force"]
    assert not (cloud.parent / "calls").exists()
    assert not (cloud.parent / "state").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job": ["train", "c", "--workdir", "runs/a"]}, "would be lost"),
        ({"job": []}, "After `--`"),
        ({"job": ["sweep", "--workdir=gs://b"], "accelerator": "v5e-16"}, "takes one host"),
        ({"job": ["train", "c", "--workdir=gs://"]}, "would be lost"),
        ({"job": ["train", "c", "--workdir=gs://b", "init=https://me:pw@x/y"]}, "a password"),
        ({"job": ["train", "c", "--workdir=gs://b", f"note={TOKEN}"]}, "a token"),
        ({"accelerator": "v5e-7"}, "v5e-8"),
    ],
)
def test_mistakes_are_found_before_anything_is_rented(cloud, capsys, settings, message):
    assert launch(**settings) == 2
    assert message in capsys.readouterr().err
    assert not (cloud.parent / "calls").exists()


@pytest.mark.full
def test_a_real_run_survives_a_preemption(cloud, program, monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "CHECKOUT", runs.ROOT)
    workdir, settings = tmp_path / "run", ["train.steps=600", "checkpoint.every_steps=100"]
    preempt = f"printf PREEMPTED >{cloud}/t/new; mv {cloud}/t/new {cloud}/t/state"
    watch = f"until [ -e {workdir}/checkpoints/100 ]; do sleep 0.01; done; kill -9 $$; {preempt}"
    python = shlex.quote(sys.executable)
    program("jaxpt", f'if mkdir $BUCKET/once; then ({watch}) & fi; exec {python} -m jaxpt "$@"')
    job = ["train", "tests/toy_method.py", "--workdir", workdir, *settings]
    assert launch("--spot", "--shared-disk", "--interval=0.5", job=job) == 0
    assert (calls(cloud, "create"), calls(cloud, "delete")) == (2, 2)
    assert json.loads((workdir / "results.json").read_text())["step"] == 600
    runs.train(runs.TOY, tmp_path / "unbroken", *settings)
    runs.assert_same_run(workdir, tmp_path / "unbroken")
