"""Every mistake in a table that can be found without training, and the data that it reads."""

import glob
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.data import catalogue, tfds
from jaxpt.evaluation import registry
from jaxpt.presets import load_config
from jaxpt.studies.tables.record import COST, Job, Record, kind_of
from jaxpt.training.train import check_keys
from jaxpt.utils.errors import UserError, did_you_mean
from jaxpt.utils.files import as_path, files_with_prefix
from jaxpt.utils.user_code import split_reference


class Source(NamedTuple):
    name: str
    state: str  # on disk, download or missing
    remedy: str = ""


def config_of(job: Job, inits: list[str]) -> ConfigDict:
    config = load_config(job.arguments[0], job.arguments[1:])
    if inits:
        config.init = inits[0] if len(inits) == 1 else inits
    return config


def check(record: Record) -> list[Source]:
    """It opens no device, and downloads nothing."""
    data, models = list[Any](), list[str]()
    for name, job in record.jobs.items():
        models += (part for m in job.models if m not in record.jobs for part in parts_of(m))
        try:
            if kind_of(name) == "runs":
                config = config_of(job, job.models)
                check_keys(config)
                for source in filter(None, (config.data.train, config.data.valid)):
                    data += source if isinstance(source, list | tuple) else [source]
            elif kind_of(name) == "scores":
                data += _scored_data(job, record)
        except UserError as error:
            raise UserError(f"{error} (In {' '.join(job.arguments)}.)") from None
    sources = [_data_source(str(source)) for source in dict.fromkeys(data)]
    return sources + [_model_source(model) for model in dict.fromkeys(models)]


def opens_outside_code(record: Record) -> bool:
    """Whether some job opens the run of a method from outside the package."""
    opened = {model for job in record.jobs.values() for model in job.models}
    runs = (job for name, job in record.of_kind("runs").items() if name in opened)
    return any(split_reference(config_of(job, []).method) for job in runs)


def parts_of(model: str) -> list[str]:
    """CoVe's published file is joined to its vectors by a plus."""
    parts = model.split("+")
    return parts if all(map(catalogue.is_named, parts)) else [model]


def _scored_data(job: Job, record: Record) -> list[str]:
    (task,) = job.arguments
    if task == COST:
        if job.models[0] not in record.jobs:
            raise UserError(f"Only a run of the table has a cost, and {job.models[0]} is none.")
        return []
    registry.check_options(task, job.options)
    return [job.options["data"]] if "data" in job.options else registry.task_data(task)


def _data_source(source: str) -> Source:
    if catalogue.is_named(source):
        name, state = source.partition(":")[0], catalogue.availability(source)
        remedy = catalogue.preparation(name) or f"See `jaxpt data show {name}`."
        return Source(source, state, remedy if state == "missing" else "")
    if source.startswith(tfds.PREFIX):
        return Source(source, "in TFDS")
    if not (as_path(source).exists() or files_with_prefix(source) or glob.has_magic(source)):
        raise UserError(
            f"The catalogue lacks {source!r}, and there is no such file."
            f"{did_you_mean(source, catalogue.CATALOGUE)} Give a path, or a name from "
            "`jaxpt data list`."
        )
    return Source(source, "on disk")


def _model_source(model: str) -> Source:
    if catalogue.is_named(model):
        return _data_source(model)
    return Source(model, "download" if loading.is_on_the_hub(model) else "on disk")
