"""The page about a sweep."""

import collections

from jaxpt.studies import charts, space
from jaxpt.studies.folder import SweepFolder
from jaxpt.studies.outcomes import read_log
from jaxpt.studies.page import Section, render
from jaxpt.studies.sections import curve_charts, settings_section
from jaxpt.studies.summary import Group, Summary, Table

_MAX_CURVES = 60
_MAX_DOTS = 500


def sweep_page(folder: SweepFolder) -> str:
    summary = Summary(folder)
    statuses = collections.Counter(row.status for row in summary.rows)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    best = "lowest" if summary.goal.mode == "min" else "highest"
    sections = [
        Section("Ranking", table=summary.ranking()),
        _against_keys(summary),
        _curves(summary),
        _commands(summary),
        _trials(summary),
        settings_section("Settings that all trials share", summary.record.shared),
    ]
    return render(
        f"Sweep {folder.path.name}",
        f"Trials: {counts}. Ranked by the {best} {summary.goal.metric} at the end of training.",
        [section for section in sections if section],
    )


def _label(summary: Summary, group: Group) -> str:
    differing = {key: value for key, value in group.settings.items() if key in summary.keys}
    return " ".join(space.as_overrides(differing)) or "every seed"


def _against_keys(summary: Summary) -> Section | None:
    scored = [
        (group, mean, colour)
        for group, colour in zip(summary.groups[:_MAX_DOTS], charts.colours(), strict=False)
        if (mean := group.mean) is not None
    ]
    keys = [key for key in summary.keys if key != "seed"]
    if not (scored and keys):
        return None
    drawn = [
        charts.draw_scores(
            key,
            summary.goal.metric,
            [
                charts.Dot(group.settings[key], mean, group.deviation, colour, group.is_complete)
                for group, mean, colour in scored
            ],
        )
        for key in keys
    ]
    text = "A dot is a setting, and a bar its deviation over seeds. A hollow one did not finish."
    if len(summary.groups) > _MAX_DOTS:
        text += f" The best {_MAX_DOTS} are drawn."
    return Section("Score against each key", text, _legend(summary), drawn)


def _legend(summary: Summary) -> list[tuple[str, str]]:
    labels = {
        colour: "the others" if colour == charts.GREY else _label(summary, group)
        for group, colour in zip(summary.groups, charts.colours(), strict=False)
        if any(row.status != "failed" for row in group.rows)
    }
    return list(labels.items())


def _curves(summary: Summary) -> Section | None:
    coloured = zip(summary.groups, charts.colours(), strict=False)
    runs = [(row.name, colour) for group, colour in coloured for row in group.rows]
    failed = {row.name for row in summary.rows if row.status == "failed"}
    runs = [(name, colour) for name, colour in runs if name not in failed]
    logs = [(read_log(summary.folder.trial(name)), colour) for name, colour in runs[:_MAX_CURVES]]
    drawn = curve_charts(["loss", summary.goal.metric], logs)
    text = f"The best {_MAX_CURVES} trials are drawn. " * (len(runs) > _MAX_CURVES)
    text += "Failed trials are left out." * bool(failed)
    return Section("Curves", text, _legend(summary), drawn) if drawn else None


def _commands(summary: Summary) -> Section:
    folder = summary.folder
    commands = [
        ["sweep", config, "--workdir", str(folder.path), *rest]
        for config, *rest in summary.record.commands
    ]
    for row in summary.best.rows if summary.best else ():
        config, *rest = row.trial.arguments
        commands.append(["train", config, "--workdir", str(folder.trial(row.name)), *rest])
    text = "The sweep, and then its best setting alone. Give a new --workdir to train afresh."
    return Section("To reproduce it", text, commands=commands)


def _trials(summary: Summary) -> Section:
    metrics = summary.metrics()
    rows = [
        [
            row.name,
            *(space.as_text(row.trial.settings[key]) for key in summary.keys),
            *(row.outcome.metrics.get(metric) if row.outcome else None for metric in metrics),
            row.status,
        ]
        for row in summary.rows
    ]
    header = ["trial", *summary.keys, *metrics, "status"]
    return Section("Every trial", table=Table(header, rows), is_folded=len(rows) > 20)
