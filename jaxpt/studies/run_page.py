"""The page about one run."""

import json
from typing import Any

from jaxpt.presets import load_config, preset_files
from jaxpt.storage.run_folder import RunFolder
from jaxpt.studies import charts, space
from jaxpt.studies.outcomes import last_values, read_log, read_outcome
from jaxpt.studies.page import Section, render
from jaxpt.studies.sections import curve_charts, settings_section
from jaxpt.studies.space import Point
from jaxpt.studies.summary import Table
from jaxpt.utils.files import read_json
from jaxpt.utils.user_code import import_file, split_reference

_MAX_CHARTS = 24


def run_page(run: RunFolder) -> str:
    """It runs none of the code that a run of an outside method holds."""
    info, values, log = run.info(), space.values_of(run.config()), read_log(run.path)
    latest = last_values(log)
    step = latest.pop("step", 0)
    results = read_json(run.results_file) if run.results_file.exists() else {}
    outcome = read_outcome(run.path)
    status = outcome.status if outcome else "finished" if results else "unfinished"
    text = f"{values['method']}, {status} at step {step:,}. {outcome.reason if outcome else ''}"

    metrics = sorted(latest, key=lambda name: (name != "loss", "/" not in name))
    drawn = curve_charts(metrics[:_MAX_CHARTS], [(log, charts.COLOURS[0])])
    sections = [
        _scores({metric: latest[metric] for metric in metrics}, results),
        Section("Curves", charts=drawn) if drawn else None,
        *_origin(run, values | info.get("requested", {})),
        settings_section("Every setting", values),
        settings_section("Software and hardware", _environment(info)),
    ]
    return render(f"Run {run.path.name}", text, [section for section in sections if section])


def _scores(latest: dict[str, Any], results: dict[str, Any]) -> Section | None:
    protocols = {
        f"{name}/{metric}": json.dumps(result["protocol"], ensure_ascii=False)
        for name, result in results.get("evaluations", {}).items()
        for metric in result["metrics"]
    }
    rows = [
        [name, value, protocols.get(name, "")]
        for name, value in latest.items()
        if name == "loss" or "/" in name
    ]
    best, text = results.get("best"), ""
    if best:
        text = f"The best {best['metric']} was {best['value']:.4f}, at step {best['step']:,}."
    header = ["metric", "last value", "protocol" if protocols else ""]
    return Section("Scores", text, table=Table(header, rows)) if rows else None


def _environment(info: dict[str, Any]) -> dict[str, Any]:
    devices = {f"device {name}": value for name, value in info.get("devices", {}).items()}
    return {**info.get("versions", {}), "commit": info.get("commit"), **devices}


def _origin(run: RunFolder, requested: Point) -> list[Section]:
    """A run does not record its command, so this finds the shortest one with the same config."""
    method, sections = requested.pop("method"), []
    outside = split_reference(method)
    if nearest := None if outside else _nearest_preset(method, requested):
        config, defaults = nearest
        changes, text = _changes(defaults, requested), "Give a new --workdir to train afresh."
        rows = [
            [key, *map(space.as_text, (value, defaults[key]))] for key, value in changes.items()
        ]
        table = Table(["key", "this run", config], rows)
        sections += [Section(f"Settings that differ from {config}", table=table)] * bool(rows)
    else:
        config = outside[0] if outside else "CONFIG"
        changes = {key: value for key, value in requested.items() if value is not None}
        text = "The run is from no preset, so every key is given. Name its own config's file."
    command = ["train", config, "--workdir", str(run.path), *space.as_overrides(changes)]
    return [*sections, Section("To reproduce it", text, commands=[command])]


def _changes(defaults: Point, requested: Point) -> Point:
    changes = {key: value for key, value in requested.items() if defaults[key] != value}
    # Setting one length unsets the other, so that goes without saying.
    implied = [other for key, other in space.OTHER_LENGTH.items() if changes.get(key) is not None]
    return {key: value for key, value in changes.items() if key not in implied}


def _nearest_preset(method: str, requested: Point) -> tuple[str, Point] | None:
    candidates = {}
    for name, file in preset_files().items():
        module = import_file(file)
        for variant in () if hasattr(module, "SWEEP") else getattr(module, "VARIANTS", [""]):
            preset = f"{name}:{variant}" if variant else name
            values = space.values_of(load_config(preset))
            if values["method"] == method and requested.keys() <= values.keys():
                candidates[preset] = values
    return min(candidates.items(), key=lambda one: len(_changes(one[1], requested)), default=None)
