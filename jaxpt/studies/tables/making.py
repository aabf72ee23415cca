"""A table from its record to its files. The workers do all that needs a device."""

import contextlib
import time

from jaxpt.data import catalogue
from jaxpt.data.generated import is_generated, write_generated
from jaxpt.studies.tables import output
from jaxpt.studies.tables.checks import Source, check
from jaxpt.studies.tables.folder import TableFolder
from jaxpt.studies.tables.pictures import picture
from jaxpt.studies.tables.record import Record
from jaxpt.studies.tables.results import Filled, filled
from jaxpt.studies.tables.work import Order
from jaxpt.studies.workers import environment_of, run_workers
from jaxpt.utils.console import warn
from jaxpt.utils.errors import Interrupted, UserError
from jaxpt.utils.files import write_bytes

_FILES = {"table.md": output.markdown, "table.csv": output.csv, "table.tex": output.latex}


def sources_of(record: Record) -> list[Source]:
    sources = check(record)
    if not record.is_smoke:
        return sources
    for source in sources:
        if catalogue.is_named(source.name) and not is_generated(source.name.partition(":")[0]):
            raise UserError(
                f"The scale smoke cannot generate {source.name}. Use another set there."
            )
    return [Source(s.name, "generated") if catalogue.is_named(s.name) else s for s in sources]


def make(
    record: Record, workdir: str, *, workers: int, retry_failed: bool, trust_code: bool
) -> list[Filled]:
    """Does what is unfinished, and writes the table's files, even when it is stopped on the way."""
    folder = TableFolder(workdir)
    folder.require_usable(record)
    sources = sources_of(record)
    for source in sources:
        if source.state == "missing":
            warn(f"{source.name} is missing, so its cells will stay empty. {source.remedy}")
    folder.write(record)
    order = Order(record, str(folder.path), time.time(), retry_failed, trust_code)
    with contextlib.ExitStack() as stack:
        if record.is_smoke:
            sets = {s.name.partition(":")[0] for s in sources if s.state == "generated"}
            write_generated(folder.generated_data, sets)
            stack.enter_context(environment_of({"JAXPT_DATA_DIR": str(folder.generated_data)}))
        try:
            run_workers("jaxpt.studies.tables.work:work", order, workers)
        except Interrupted:
            _write(record, folder)
            raise
    return _write(record, folder)


def _write(record: Record, folder: TableFolder) -> list[Filled]:
    tables = filled(record, folder)
    for name, as_text in _FILES.items():
        write_bytes(folder.path / name, as_text(tables).encode())
    for number, table in enumerate(tables, 1):
        if image := picture(table):
            write_bytes(folder.path / f"table-{number}.svg", image)
    return tables
