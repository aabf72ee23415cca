"""Reproduces a paper's table: trains what is missing, and prints our scores beside the paper's.

    jaxpt table word2vec --scale small
    jaxpt table bert --scale paper --dry-run
    jaxpt table glove --workdir runs/my-glove data.train=my-texts/

NAME is one from `jaxpt list`, or a Python file. Run it again to finish what is unfinished. The
folder also gets the table in Markdown, CSV and LaTeX.
"""

import argparse
import shlex
from typing import TYPE_CHECKING

from jaxpt.cli.common import join_flag_values, print_table
from jaxpt.utils.console import notice, printable, warn
from jaxpt.utils.errors import JaxptError, UserError
from jaxpt.utils.signals import stop_requests

if TYPE_CHECKING:
    from jaxpt.studies.tables.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s NAME [--scale SCALE] [--workdir DIR] [key=value ...] [options]"
    add = parser.add_argument
    add("name", metavar="NAME", help="a table, or FILE.py")
    add(
        "--scale",
        choices=("smoke", "small", "paper"),
        default="small",
        help="generated data and no result; for a CPU (the default); or the real recipe",
    )
    add("--workdir", metavar="DIR", help="by default runs/NAME-SCALE")
    add("--dry-run", action="store_true", help="list the runs, the data and the cost, and stop")
    add(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="jobs at once, on a device each; 1, the default, has all devices; 0 is this process",
    )
    add("--retry-failed", action="store_true", help="try the jobs that failed once more")
    add("--trust-code", action="store_true", help="open the runs of an outside method")
    parser.set_defaults(extra=[])


def run(args: argparse.Namespace) -> None:
    if args.workers < 0:
        raise UserError(f"--workers must be at least 0, not {args.workers}.")
    with stop_requests():  # importing JAX takes seconds, and a signal may come meanwhile
        from jaxpt.studies.tables import making, output
        from jaxpt.studies.tables.checks import opens_outside_code
        from jaxpt.studies.tables.planning import plan
        from jaxpt.utils.files import as_path

        record = plan(args.name, args.scale, join_flag_values(args.extra))
    workdir = args.workdir or f"runs/{as_path(args.name).stem}-{args.scale}"
    if not args.trust_code and opens_outside_code(record):
        warn(
            "A method from outside jaxpt will train, but its cells stay empty without --trust-code."
        )
    if args.dry_run:
        _show_plan(record, workdir)
        return
    options = {name: getattr(args, name) for name in ("workers", "retry_failed", "trust_code")}
    tables = making.make(record, workdir, **options)
    print(output.terminal(tables), end="")
    if record.jobs and not any(e.values for table in tables for e in table.entries.values()):
        _refuse(record, workdir)
    notice(printable(f"\nMarkdown, CSV and LaTeX are in {workdir}, for `jaxpt report` too."))


def _refuse(record: "Record", workdir: str) -> None:
    from jaxpt.studies.tables.folder import TableFolder

    outcomes = filter(None, map(TableFolder(workdir).outcome, record.jobs))
    failures = [outcome for outcome in outcomes if outcome.status == "failed"]
    kind = UserError if all(failure.is_mistake for failure in failures) else JaxptError
    first = f"The first failure: {failures[0].reason}" if failures else "The notes say why."
    raise kind(printable(f"No cell has a score. {first}"))


def _show_plan(record: "Record", workdir: str) -> None:
    from jaxpt.studies.tables.folder import TableFolder
    from jaxpt.studies.tables.making import sources_of

    sources, folder, runs = sources_of(record), TableFolder(workdir), record.of_kind("runs")
    folder.require_usable(record)
    rows = []
    for name, job in runs.items():
        outcome, budget = (
            folder.outcome(name),
            f" (at most {job.flops:.2g} FLOPs)" if job.flops else "",
        )
        state = outcome.status if outcome else "to do"
        rows.append((name, state, " ".join(job.models) or None, shlex.join(job.arguments) + budget))
    if rows:
        print_table(rows, ("run", "state", "init", "arguments"))
        print()
    print_table(sources, ("data and models", "state", ""))
    scores = len(record.of_kind("scores"))
    print(
        printable(
            f"\n{len(runs):,} runs and {scores:,} evaluations. Estimated cost: {record.estimate}."
        )
    )
