"""The commands about many runs: `sweep`, `table` and `report`."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxpt.cli.common import add_overwrite_argument, join_flag_values, output_of, print_table
from jaxpt.studies import cells
from jaxpt.studies.workers import environment_of, require_one_host
from jaxpt.utils import hosts
from jaxpt.utils.console import notice, printable, warn
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import as_path, require_kind, write_bytes
from jaxpt.utils.signals import stop_requests

if TYPE_CHECKING:
    from jaxpt.studies.sweep import Sweep
    from jaxpt.studies.table_study import TableStudy


def add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG --workdir DIR [key=a,b,c ...] [options]"
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a preset, or FILE.py[:VARIANT]")
    add("--workdir", metavar="DIR", required=True, help="the sweep's folder")
    add("--metric", metavar="NAME", help="rank by this; by default checkpoint.best_metric")
    add("--mode", choices=("min", "max"), help="whether a low or a high score is better")
    add(
        "--no-ranking",
        dest="ranking",
        action="store_false",
        help="train and list the trials, where no score can compare them",
    )
    add("--trials", type=int, metavar="N", help="search N settings, instead of the whole grid")
    add("--search", choices=("bayes", "random"), help="how to choose them; bayes by default")
    add(
        "--early-stopping",
        action=argparse.BooleanOptionalAction,
        help="stop trials that fall behind the median; by default in a search, and not in a grid",
    )
    add("--halving", action="store_true", help="pause all trials early on, and resume the best")
    add(
        "--rungs",
        metavar="A,B",
        help="the fractions of a run at which to halve; by default 1/9,1/3",
    )
    add(
        "--vectorise",
        type=int,
        metavar="N",
        help="train up to N trials side by side in a program; by default 8, if that proves faster",
    )
    _add_worker_arguments(parser, "trials", None, "let init be a run of a custom method")


def run_sweep(args: argparse.Namespace) -> None:
    """Trains a config at many settings, and ranks them by a validation score.

        jaxpt sweep gpt2:tiny --workdir runs/grid data.train=plays.txt model.dim=64,128 seed=0,1,2
        jaxpt sweep gpt2:tiny --workdir runs/search data.train=plays.txt \\
            optimizer.learning_rate=log:1e-4:1e-2 schedule.warmup=uniform:0:0.2 --trials 20

    Run it again to finish what is unfinished, or with more values to add their trials. The same
    command on other machines shares the work, if they see the same folder.
    """
    require_one_host()
    sweep = sweep_of(args)
    ranking = sweep.run(**_options(args, "workers", "retry_failed", "trust_code"))
    header, *rows = ranking.table()
    print_table(rows, header)
    if steps := ranking.steps():
        print(f"\n{steps}")
    ranking.require_success()
    if ranking.verdict:
        print(f"\n{ranking.verdict}")
    if ranking.best:
        runs = " ".join(str(sweep.folder.job(row.name)) for row in ranking.best.rows)
        print("\n" * (not ranking.verdict) + printable(f"Best: {runs}"))
    elif ranking.unranked:
        print(printable(f"\nThe trials are not ranked. {ranking.unranked}"))
    elif not any(group.values for group in ranking.groups):
        warn(f"No trial has a {sweep.goal.metric}, so none is ranked. Give data.valid=FILE.")


def sweep_of(args: argparse.Namespace) -> "Sweep":
    for name, count in _options(args, "trials", "vectorise").items():
        if count is not None and count < 1:
            raise UserError(f"--{name} must be at least 1, not {count}.")
    options = _options(args, "trials", "early_stopping", "metric", "mode", "ranking", "vectorise")
    options |= _options(args, "halving", "rungs")
    with _planning(args) as settings:
        from jaxpt.studies.sweep import Sweep

        return Sweep(args.config, args.workdir, settings, sampler=args.search, **options)


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--dry-run", action="store_true", help="list what is missing, the runs and the cost")
    _add_worker_arguments(parser, "jobs", 1, "open the runs of a custom method")


def run_table(args: argparse.Namespace) -> None:
    """Reproduces a paper's table: trains what is missing, and prints our scores beside the paper's.

        jaxpt table word2vec --scale small
        jaxpt table bert --scale paper --dry-run
        jaxpt table glove --workdir runs/my-glove data.train=my-texts/

    NAME is one from `jaxpt list`, or a Python file. Run it again to finish what is unfinished. The
    folder also gets the table in Markdown, CSV and LaTeX. Every table takes the keys mesh.*,
    checkpoint.every_steps, checkpoint.keep and log.tracker, for all its runs.
    """
    if args.dry_run:
        _show_plan(table_of(args))
        return
    if hosts.are_named():
        if args.workers > 1:
            raise UserError("Several hosts do one job at a time, together. Leave out --workers.")
        args.workers = 0
    with contextlib.ExitStack() as stack:
        with stop_requests():  # the wait for the others may be long
            stack.enter_context(hosts.together())
        study = table_of(args)
        tables = study.run(**_options(args, "workers", "retry_failed", "trust_code"))
        hosts.on_leader(lambda: _show_tables(study, tables))


def table_of(args: argparse.Namespace, *, offline: bool = False) -> "TableStudy":
    with _planning(args) as settings:
        from jaxpt.studies.table_study import TableStudy

        study = TableStudy(args.name, args.scale, args.workdir, settings, offline=offline)
    study.warn_of_untrusted_code(args.trust_code)
    return study


def _show_tables(study: "TableStudy", tables: list[cells.Filled]) -> None:
    print(cells.terminal(tables), end="")
    study.require_a_score(tables)
    folder = study.folder
    notice(printable(f"\nMarkdown, CSV and LaTeX are in {folder.path}, for `jaxpt report` too."))


def _show_plan(study: "TableStudy") -> None:
    """What is missing comes first, as the list of runs may fill several screens."""
    record, rows = study.record, []
    if missing := [source for source in study.sources if source.state == "missing"]:
        print_table([(one.name, one.remedy) for one in missing], ("missing", "remedy"))
    else:
        downloads = any(source.state == "download" for source in study.sources)
        print(f"Nothing is missing{' but what will be downloaded' * downloads}.")
    print()
    if others := [(one.name, one.state) for one in study.sources if one not in missing]:
        print_table(
            sorted(others, key=lambda row: row[1] != "download"), ("data and models", "state")
        )
        print()
    for name, job in record.of_kind("runs").items():
        state = outcome.status if (outcome := study.folder.outcome(name)) else "to do"
        budget = f" (at most {job.flops:.2g} FLOPs)" if job.flops else ""
        rows.append((name, state, " ".join(job.models) or None, shlex.join(job.arguments) + budget))
    if rows:
        print_table(rows, ("run", "state", "init", "arguments"))
        print()
    counts = f"{len(rows):,} runs and {len(record.of_kind('scores')):,} evaluations"
    print(printable(f"{counts}. Estimated cost: {record.estimate}."))


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", help="the workdir of a run, a sweep or a table")
    add("--out", metavar="FILE", help="by default DIR/report.html, or for several ./report.html")
    add(
        "--by",
        choices=("step", "tokens", "flops", "seconds"),
        default="step",
        help="the axis of the figures' curves, and the page's at first",
    )
    add("--figures", metavar="DIR", help="write each chart there as a PDF, and the scores in LaTeX")
    add_overwrite_argument(parser)


def run_report(args: argparse.Namespace) -> None:
    """Writes one self-contained HTML page about some runs, sweeps or tables, finished or not.

        jaxpt report runs/grid
        jaxpt report runs/baseline runs/mine runs/grid --by flops --figures paper/figures

    It has the curves, with seeds as a mean and a band, the final scores and costs, and the keys in
    which the runs differ. A single folder's page also has the commands that reproduce it.
    """
    is_own = not args.out and len(args.folders) == 1  # the workdir keeps its page up to date
    out = args.out or as_path(args.folders[0] if is_own else ".") / "report.html"
    if as_path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"A report is a web page. Give a name that ends in .html, not {out}. For PDF and "
            "LaTeX, give --figures DIR."
        )
    output = None if is_own else output_of(args, str(out))
    if args.figures:
        require_kind(args.figures, is_folder=True)
    from jaxpt.storage.outputs import write_summary
    from jaxpt.studies.report import report

    page = report(args.folders, args.by)
    files = page.for_a_paper() if args.figures else {}
    paths = {name: as_path(args.figures) / name for name in files}
    outputs = {name: output_of(args, str(path)) for name, path in paths.items()}  # before any write
    for warning in (warning for section in page.sections for warning in section.warnings):
        warn(printable(warning))
    if output:
        with output.writing():
            write_bytes(out, page.html().encode())
    else:
        write_summary(as_path(out), page.html().encode())
    for name, content in files.items():
        with outputs[name].writing():
            write_bytes(paths[name], content)
    print(printable("\n".join(map(str, [out, *paths.values()]))))


def _add_worker_arguments(
    parser: argparse.ArgumentParser, jobs: str, workers: int | None, trust: str
) -> None:
    add = parser.add_argument
    text = f"{jobs} at once, on a device each, by default {workers or 'one per device'}; "
    text += "1 has all devices; 0 is this process"
    add("--workers", type=int, default=workers, metavar="N", help=text)
    add("--retry-failed", action="store_true", help=f"try the {jobs} that failed once more")
    add("--trust-code", action="store_true", help=trust)
    parser.set_defaults(extra=[])


@contextlib.contextmanager
def _planning(args: argparse.Namespace) -> Iterator[list[str]]:
    """Yields the command's settings, for a block that may run the user's files and import JAX.

    JAX is then held to the CPU, so that an array in such a file takes no worker's device.
    """
    if args.workers is not None and args.workers < 0:
        raise UserError(f"--workers must be at least 0, not {args.workers}.")
    with stop_requests(), environment_of({} if args.workers == 0 else {"JAX_PLATFORMS": "cpu"}):
        yield join_flag_values(args.extra)


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}
