"""Takes a jaxpt command to Cloud TPU, and deletes the TPU when the command ends.

  python -m launch run gpt2 --zone us-west4-a --accelerator v5e-8 --spot -- \\
      train gpt2:124m --workdir gs://BUCKET/gpt2 data.train=gs://BUCKET/store
"""

import argparse
import importlib.util
import os
import re
import secrets
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxpt.utils.accelerators import find_accelerator
from jaxpt.utils.console import notice, warn
from jaxpt.utils.errors import JaxptError, UserError

from . import COMMAND, environment, record, trackers
from .follow import Follower, clean_up
from .gcloud import CallFailed, Gcloud, default_project, exists, require_key_in_agent
from .hosts import Hosts, contents, pack, scripts
from .provision import State, tpu_of
from .record import Launch

if TYPE_CHECKING:
    from .reach import Reach

_SECRET = re.compile(r"\bhf_[A-Za-z0-9]{30,}|://[^/\s]*:[^/\s]*@")  # a token, or a password


def _parser() -> argparse.ArgumentParser:
    description = (__doc__ or "").replace("python -m launch", COMMAND)
    parser = argparse.ArgumentParser(
        COMMAND, description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    actions = parser.add_subparsers(required=True)
    run = actions.add_parser("run", help="create a TPU, run what follows `--` there, and follow it")
    follow = actions.add_parser("follow", help="follow a launch again")
    status = actions.add_parser("status", help="show the open launches")
    stop = actions.add_parser("stop", help="have the job save, and delete what was created")
    for command, action in ((run, _run), (follow, _follow), (status, _status), (stop, _stop)):
        command.set_defaults(action=action)
        command.add_argument("name", metavar="NAME", nargs="?" if command is status else None)
    for command in (run, follow, stop):
        command.add_argument("--interval", type=float, default=30, help="seconds between looks")
    run.add_argument("--zone", required=True)
    run.add_argument("--project", help="default: gcloud's, at the launch")
    run.add_argument("--accelerator", required=True, help="such as v5e-8")
    run.add_argument("--spot", action="store_true", help="cheaper, and may be preempted")
    how = run.add_mutually_exclusive_group()
    how.add_argument("--queued", action="store_true", help="wait for capacity")
    how.add_argument("--existing", action="store_true", help="use the TPU NAME, and leave it")
    run.add_argument(
        "--create-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for gcloud's create: --create-flag=--service-account=EMAIL",
    )
    run.add_argument(
        "--shared-disk", action="store_true", help="the workdir is on a disk that outlives the TPU"
    )
    run.add_argument("--max-restarts", type=int, default=50, metavar="N")
    run.add_argument(
        "--dry-run",
        action="store_true",
        help="check offline, and print the commands",
    )
    return parser


def _check(args: argparse.Namespace) -> None:
    """The launcher's own arguments, and what needs none of jaxpt's libraries."""
    job, hosts = args.job, find_accelerator(args.accelerator).hosts
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", args.name):
        raise UserError(f"{args.name!r} cannot name a TPU. Use small letters, digits and hyphens.")
    if args.name in record.names():
        raise UserError(f"The launch {args.name} is open. Follow it, stop it, or use another name.")
    if any(flag.startswith("--labels") for flag in args.create_flag):
        raise UserError("--labels would replace the label by which the launch knows its TPU.")
    if args.existing and (args.spot or args.create_flag):
        warn("--spot and --create-flag have no effect with --existing, which creates no TPU.")
    if not job or job[0] not in ("train", "sweep", "table"):
        raise UserError(
            "After `--`, give the arguments of jaxpt, starting with train, sweep or table."
        )
    _refuse_secrets(args)
    if hosts > 1 and job[0] == "sweep":
        raise UserError(
            f"A sweep takes one host, and {args.accelerator} has {hosts}. Launch several small "
            "TPUs on the same --workdir, and they share the work."
        )
    if _bucket_of_the_workdir(job):
        return
    if not (args.shared_disk or (args.existing and hosts == 1)):
        raise UserError(
            "A workdir on the TPU's own disk would be lost with it. Give --workdir gs://..., "
            "or launch with --shared-disk if all hosts mount that folder."
        )
    if not _workdir(job).startswith("/"):
        raise UserError(
            "A relative workdir would lie in this launch's own folder on the TPU, where no later "
            "launch finds it. Give --workdir an absolute path."
        )


def _workdir(job: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--workdir", nargs="?")
    return parser.parse_known_args(job)[0].workdir or ""


def _bucket_of_the_workdir(job: Sequence[str]) -> str | None:
    found = re.match("gs://[^/]+", _workdir(job))
    return found[0] if found else None


def _refuse_secrets(args: argparse.Namespace) -> None:
    text = " ".join([*args.job, *args.create_flag, *environment.variables().values()])
    if _SECRET.search(text) or ((token := os.environ.get("HF_TOKEN")) and token in text):
        raise UserError(
            "An argument holds a token or a password, which would show in logs and in the run's "
            "config. Set HF_TOKEN, or run `hf auth login`: the hosts get the token from there."
        )


def _check_job(args: argparse.Namespace) -> "Reach":
    if not all(map(importlib.util.find_spec, ("jax", "ml_collections", "packaging"))):
        raise UserError(f"A launch is checked with jaxpt's libraries. {environment.INSTALL}")
    from .checks import check_job

    has_own_disks = args.shared_disk or args.existing
    return check_job(args.job, find_accelerator(args.accelerator), has_own_disks)


def _check_online(job: Sequence[str], reach: "Reach") -> None:
    """What a dry run cannot know: whether the buckets and the hub have what the job names."""
    if (bucket := _bucket_of_the_workdir(job)) and exists(bucket) is False:
        raise UserError(f"There is no bucket {bucket}. Make it: gcloud storage buckets create")
    reach.ask_the_buckets()
    reach.ask_the_hub()


def _run(args: argparse.Namespace) -> int:
    _check(args)
    reach = _check_job(args)
    launch = Launch(
        name=args.name,
        zone=args.zone,
        # If the default changed later, the TPU would seem to be gone while it ran on.
        project=args.project or (None if args.dry_run else default_project()),
        accelerator=args.accelerator,
        provision="existing" if args.existing else "queued" if args.queued else "now",
        spot=args.spot,
        create_flags=args.create_flag,
        token=secrets.token_hex(6),
        arguments=args.job,
        max_restarts=args.max_restarts,
    )
    gcloud = Gcloud(launch.zone, launch.project, args.dry_run)
    if args.dry_run:
        tpu, hosts = tpu_of(launch, gcloud), Hosts(launch, gcloud)
        print(f"# code.tar.gz: {contents()}")
        if names := trackers.variables(reach.trackers):
            print(f"# {record.CREDENTIALS}: the values of {' '.join(names)}")
        for name, text in scripts(launch, reach.trackers).items():
            lines = [" ".join(text.split())] if name == "versions.txt" else text.splitlines()
            print(*(f"# {name}: {line}" for line in lines), sep="\n")
        for step in (tpu.state, tpu.create, hosts.install, hosts.start, hosts.statuses):
            step()
        hosts.log(0)
        tpu.delete()
        notice("The job passes every check that needs no network.")
        return 0
    tpu_of(launch, gcloud).state()  # a gcloud that cannot work is found before anything is kept
    if find_accelerator(launch.accelerator).hosts > 1:
        require_key_in_agent()
    _check_online(args.job, reach)
    notice(f"The hosts get {contents()}.")
    pack(launch, reach.trackers, environment.credentials() | trackers.variables(reach.trackers))
    launch.save()
    return Follower(launch, gcloud, args.interval).follow(is_new=True)


def _follow(args: argparse.Namespace) -> int:
    launch = record.read(args.name)
    return Follower(launch, Gcloud(launch.zone, launch.project), args.interval).follow(is_new=False)


def _status(args: argparse.Namespace) -> int:
    for launch in map(record.read, [args.name] if args.name else record.names()):
        gcloud = Gcloud(launch.zone, launch.project)
        state = tpu_of(launch, gcloud).state()
        jobs = sorted(set(Hosts(launch, gcloud).statuses())) if state is State.READY else []
        job = ", ".join(f"exited with {one}" if one.isdecimal() else one for one in jobs) or "none"
        print(f"{launch.name}  {launch.accelerator}  {launch.zone}  TPU: {state.value}  job: {job}")
    return 0


def _stop(args: argparse.Namespace) -> int:
    launch = record.read(args.name)
    gcloud = Gcloud(launch.zone, launch.project)
    tpu = tpu_of(launch, gcloud)
    launch.forget()  # or a follower would start the job again
    try:
        if tpu.state() is State.READY:
            Hosts(launch, gcloud).stop()
    except CallFailed as error:
        warn(f"The job could not be asked to save. {error}")
    finally:
        clean_up(tpu, args.interval)
    return 0


def main(arguments: Sequence[str]) -> int:
    own = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    args = _parser().parse_args(own)
    args.job = list(arguments[len(own) + 1 :])
    try:
        return args.action(args)
    except JaxptError as error:
        notice(f"launch: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to say what is left running
    sys.exit(main(sys.argv[1:]))
