"""Writes one self-contained HTML page about a run, a sweep or a table, finished or not.

    jaxpt report runs/grid

It has the curves, the scores, the settings that differ, and the commands that reproduce them.
"""

import argparse

from jaxpt.utils.console import printable
from jaxpt.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the workdir of a run, a sweep or a table")
    parser.add_argument("--out", metavar="FILE", help="by default DIR/report.html")


def run(args: argparse.Namespace) -> None:
    from jaxpt.utils.files import as_path, write_bytes

    out = args.out or as_path(args.folder) / "report.html"
    if as_path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"A report is a web page. Give a name that ends in .html, not {out}.")
    write_bytes(out, _page(args.folder).encode())
    print(printable(str(out)))


def _page(path: str) -> str:
    from jaxpt.studies.folder import SweepFolder

    if (sweep := SweepFolder(path)).is_sweep():
        from jaxpt.studies.sweep_page import sweep_page

        return sweep_page(sweep)

    from jaxpt.studies.tables.folder import TableFolder

    if (table := TableFolder(path)).is_table():
        from jaxpt.studies.tables.page import table_page

        return table_page(table)

    from jaxpt.storage.run_folder import RunFolder
    from jaxpt.studies.run_page import run_page

    if (folder := RunFolder(path)).is_run():
        return run_page(folder)
    raise UserError(
        f"{path} has neither a run's run.json, nor a sweep's sweep.json, nor a table's table.json. "
        "Give the --workdir of `jaxpt train`, `jaxpt sweep` or `jaxpt table`."
    )
