"""Digests of the user's own files that a job reads, so that a changed file makes a new job."""

import glob
from typing import Any

from jaxpt.data import catalogue
from jaxpt.data.cache import file_digests
from jaxpt.data.corpus import fingerprints
from jaxpt.presets import load_config, parse_value
from jaxpt.studies.tables.record import Job
from jaxpt.utils.files import as_path, files_under, files_with_prefix
from jaxpt.utils.user_code import split_reference


def input_digests(kind: str, job: Job, jobs: dict[str, Job]) -> list[list[str]]:
    """Presets, named sets and a hub's models are taken not to change."""
    data: list[Any] = [job.options.get(name) for name in ("data", "demonstrations")]
    models = [
        part for model in job.models if model not in jobs for part in {model, *model.split("+")}
    ]
    for argument in job.arguments[1:]:
        key, _, text = argument.partition("=")
        if key in ("data.train", "data.valid", "init", "tokenizer.source"):
            value = parse_value(key, text, object)
            (data if key.startswith("data.") else models).extend(
                value if isinstance(value, list) else [value]
            )
    if code := job.arguments and split_reference(job.arguments[0]):
        method = split_reference(load_config(job.arguments[0]).method) if kind == "runs" else None
        models += [code[0], *(method or ())[:1]]
    digests = [*map(_of_data, filter(None, data)), *map(_of_files, sorted(map(str, models)))]
    return [found for found in digests if found]


def _of_data(source: Any) -> list[str]:
    source = str(source)
    if catalogue.is_named(source) or source.startswith("tfds:"):
        return []
    if as_path(source).exists() or glob.has_magic(source):
        return list(fingerprints(source).values())
    return file_digests(files) if (files := files_with_prefix(source)) else []


def _of_files(name: str) -> list[str]:
    path = as_path(name)
    if catalogue.is_named(name) or not path.exists():
        return []
    files = sorted(str(file) for _, file in files_under(path)) if path.is_dir() else [str(path)]
    # A run's checkpoints decide it, and a report or a log beside them does not.
    return file_digests([file for file in files if file.endswith("/checksums.json")] or files)
