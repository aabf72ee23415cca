"""The page about a table. It runs none of the code of the table's file."""

from jaxpt.studies import charts
from jaxpt.studies.outcomes import read_log
from jaxpt.studies.page import Section, render
from jaxpt.studies.sections import curve_charts
from jaxpt.studies.summary import Table
from jaxpt.studies.tables.folder import TableFolder
from jaxpt.studies.tables.output import grid
from jaxpt.studies.tables.pictures import picture
from jaxpt.studies.tables.record import Record
from jaxpt.studies.tables.results import Filled, filled

_MAX_GROUPS = 12


def table_page(folder: TableFolder) -> str:
    record = folder.read()
    done = sum(map(folder.is_finished, record.jobs))
    sections = [section for table in filled(record, folder) for section in _scores(table)]
    command = ["table", record.name, f"--scale={record.scale}", f"--workdir={folder.path}"]
    sections += [
        *_curves(record, folder),
        Section(
            "To reproduce it",
            "Give a new --workdir to train afresh.",
            commands=[command + record.settings],
        ),
        _runs(record, folder),
    ]
    text = f"At the scale {record.scale}. {done:,} of {len(record.jobs):,} jobs have finished."
    return render(f"Table {record.name}", text, sections)


def _scores(table: Filled) -> list[Section]:
    header, *rows = grid(table)
    image, title = picture(table), table.sheet.title
    drawn = [charts.chart_of(title, image)] if image else []
    notes = [f"[{letter}] {note}" for note, letter in table.marks.items()]
    return [Section(title, table.caption, charts=drawn, table=Table(header, rows), notes=notes)]


def _curves(record: Record, folder: TableFolder) -> list[Section]:
    """The runs of one config share a chart, and are labelled by the settings that differ."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name, job in record.of_kind("runs").items():
        groups.setdefault(job.arguments[0], {})[name] = job.arguments[1:] + job.models
    sections: list[Section] = []
    for config, runs in list(groups.items())[:_MAX_GROUPS]:
        shared = set.intersection(*map(set, runs.values()))
        coloured = list(zip(runs, charts.colours(), strict=False))
        labels = {
            colour: " ".join(a for a in runs[name] if a not in shared) or name
            for name, colour in coloured
        }
        labels |= {charts.GREY: "the others"} if charts.GREY in labels else {}
        logs = [(read_log(folder.job(name)), colour) for name, colour in coloured]
        if drawn := curve_charts(["loss", "valid/loss"], logs):
            legend = list(labels.items())
            sections.append(
                Section(
                    f"Curves of {config}", legend=legend, charts=drawn, is_folded=bool(sections)
                )
            )
    return sections


def _runs(record: Record, folder: TableFolder) -> Section:
    rows = []
    for name, job in record.of_kind("runs").items():
        outcome = folder.outcome(name)
        status = f"{outcome.status} {outcome.reason}".strip() if outcome else "unfinished"
        rows.append([name, status, " ".join(job.models), " ".join(job.arguments)])
    table = Table(["folder", "status", "init", "arguments of jaxpt train"], rows)
    return Section("Every run", table=table, is_folded=True)
