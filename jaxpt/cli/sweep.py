"""Trains a config at many settings, and ranks them by a validation score.

    jaxpt sweep gpt2:tiny --workdir runs/grid data.train=plays.txt model.dim=64,128 seed=0,1,2
    jaxpt sweep gpt2:tiny --workdir runs/search data.train=plays.txt \\
        optimizer.learning_rate=log:1e-4:1e-2 schedule.warmup=uniform:0:0.2 --trials 20

Run it again to finish what is unfinished, or with more values to add their trials. The same command
on other machines shares the work, if they see the same folder.
"""

import argparse
import time
from typing import TYPE_CHECKING

from jaxpt.cli.common import join_flag_values, print_table
from jaxpt.utils.console import printable, warn
from jaxpt.utils.errors import JaxptError, UserError

if TYPE_CHECKING:
    from jaxpt.studies.summary import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CONFIG --workdir DIR [key=a,b,c ...] [options]"
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a preset, or FILE.py[:VARIANT]")
    add("--workdir", metavar="DIR", required=True, help="the sweep's folder")
    add("--metric", metavar="NAME", help="rank by this; by default checkpoint.best_metric")
    add("--mode", choices=("min", "max"), help="whether a low or a high score is better")
    add("--trials", type=int, metavar="N", help="search N settings, instead of the whole grid")
    add("--search", choices=("bayes", "random"), help="how to choose them; bayes by default")
    add(
        "--early-stopping",
        action=argparse.BooleanOptionalAction,
        help="stop trials that fall behind the median; by default in a search, and not in a grid",
    )
    add(
        "--workers",
        type=int,
        metavar="N",
        help="trials at once, by default one per device; 1 has all devices; 0 is this process",
    )
    add("--retry-failed", action="store_true", help="try the trials that failed once more")
    add("--trust-code", action="store_true", help="let init be a run of an outside method")
    parser.set_defaults(extra=[])


def run(args: argparse.Namespace) -> None:
    from jaxpt.studies.sweep import Request, sweep

    for flag, value, least in (("--trials", args.trials, 1), ("--workers", args.workers, 0)):
        if value is not None and value < least:
            raise UserError(f"{flag} must be at least {least}, not {value}.")
    options = ("trials", "search", "early_stopping", "metric", "mode", "workers", "trust_code")
    summary = sweep(
        Request(
            args.config,
            args.workdir,
            tuple(join_flag_values(args.extra)),
            retry_before=time.time() if args.retry_failed else 0.0,
            **{name: getattr(args, name) for name in options},
        )
    )
    header, rows = summary.ranking()
    print_table(rows, header)
    _require_success(summary)
    if summary.best:
        runs = " ".join(str(summary.folder.trial(row.name)) for row in summary.best.rows)
        print(printable(f"\nBest: {runs}"))
    elif not any(group.scores for group in summary.groups):
        warn(f"No trial has a {summary.goal.metric}, so none is ranked. Give data.valid=FILE.")


def _require_success(summary: "Summary") -> None:
    if all(row.status != "finished" for row in summary.rows):
        outcomes = [row.outcome for row in summary.rows if row.outcome]
        kind = UserError if all(outcome.is_mistake for outcome in outcomes) else JaxptError
        raise kind(
            printable(f"No trial succeeded. The first: {outcomes[0].reason} ")
            + "To try the same trials again, add --retry-failed."
        )
