"""Whether a new host can get a job's data, models and code, and has the disk for them."""

import ast
import contextlib
import glob
import importlib.metadata
import math
import os
import pathlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packaging.utils import canonicalize_name

from jaxpt.config import Config
from jaxpt.data import catalogue, corpus, estimates, hub, page_cache, prepared, tfds, token_files
from jaxpt.registry import is_custom
from jaxpt.studies.inputs import parts_of
from jaxpt.utils.console import warn
from jaxpt.utils.errors import UserError, did_you_mean
from jaxpt.utils.files import files_with_prefix
from jaxpt.utils.user_code import split_reference

from . import environment, gcloud, stores

_FREE_DISK = 80 * 2**30  # of a TPU VM's 100 GiB, less its system and packages
_WORTH_PREPARING = 10**9  # bytes of text
_PLACE = "this folder" if environment.IS_INSTALLED else "the checkout"


class Reach:
    """Its methods refuse what a host would lack. They run in the checkout, as the job does."""

    def __init__(self, job: Sequence[str], has_own_disks: bool) -> None:
        """With `has_own_disks`, a host may have any absolute path, and any amount of room."""
        self._job, self._has_own_disks = job, has_own_disks
        self._checkout = os.path.abspath(environment.CHECKOUT)
        self._travelling = set(environment.travelling())
        self._variables, self._packages = environment.variables(), environment.packages()
        self._has_data_folder = bool(self._variables.keys() & environment.DATA_FOLDERS)
        self._distributions: Any = None
        self._seen = set[str]()
        self.generates_named_sets = False
        self.trackers = set[str]()  # whose clients and logins the hosts need
        # What only a network can confirm.
        self.in_buckets = set[str]()
        self._readers: dict[str, list[Config]] = {}  # the runs that train on each address
        self._hub_models, self._hub_data = set[str](), set[str]()
        self._hub_corpora = set[tuple[str, str]]()  # each with the unit of its store

    def data(self, what: str, source: Any, is_optional: bool = False) -> None:
        """An optional set that is missing leaves a table's cells empty, and stops nothing."""
        source = os.fspath(source)
        if catalogue.is_named(source):
            if (lack := self._lack_of_named(source)) and not is_optional:
                raise UserError(lack)
            if lack:
                self._warn_once(f"Some cells will stay empty. {lack}")
            elif not (is_optional or self.generates_named_sets or self._has_data_folder):
                first = catalogue.split_files(source)[0]
                if first.hub and not first.download:
                    self._hub_data.add(first.hub)
        elif source.startswith(tfds.PREFIX):
            if "TFDS_DATA_DIR" not in self._variables:
                raise UserError(
                    f"{what} is {source}, which a host cannot prepare. Build it in a bucket, and "
                    "set TFDS_DATA_DIR to that gs:// folder."
                )
        elif hub.is_uri(source):
            hub.parse(source)
            token_files.are_token_files(source)  # which refuses those on the hub
            self._hub_data.add(source)
        else:
            self._file(what, source, did_you_mean(source, catalogue.CATALOGUE))

    def model(self, what: str, model: str) -> None:
        from jaxpt import loading

        if catalogue.is_named((parts := parts_of(model))[0]):
            for part in parts:
                self.data(what, part)
        elif "+" in model and not os.path.exists(model):  # CoVe's file and its vectors
            for part in model.split("+", 1):
                self.model(what, part)
        elif "://" not in model and model[:1] not in "/~" and loading.is_on_the_hub(model):
            self._hub_models.add(model)
        else:
            self._file(what, model)

    def code(self, name: str) -> None:
        """A config, a table, a task or a method, if the name is not that of a built-in one."""
        if reference := split_reference(name):
            self._file("The code", reference[0])
            if os.path.isfile(reference[0]):
                self._imports(os.path.abspath(reference[0]))

    def method(self, name: str) -> None:
        if split_reference(name):
            self.code(name)
        elif is_custom(name):
            self._module(name.partition(":")[0], "The config")

    def require_disk(self, sources: Sequence[Any], unit: str) -> None:
        """Of one run. Every host holds a corpus's whole store, unless it reads a prepared one."""
        names = list(dict.fromkeys(map(os.fspath, sources)))
        named = [] if self.generates_named_sets else filter(catalogue.is_named, names)
        sizes = {name: size for name in named if (size := estimates.published(name))}
        self._require_room(sizes, unit, streams=any(name.startswith("gs://") for name in names))
        self._hub_corpora.update((name, unit) for name in filter(hub.is_uri, names))

    def store(self, source: str, config: Config) -> None:
        """A run's corpus, which may be a store that was prepared for another config."""
        # Most of a sweep's trials read alike.
        if (
            reading := repr((config.method, config.data, config.get("tokenizer"), config.eval))
        ) in self._seen:
            return
        self._seen.add(reading)
        if source.startswith("gs://"):
            self._readers.setdefault(source, []).append(config)
        elif prepared.is_prepared(source):
            stores.require_fit(source, config)

    def ask_the_buckets(self) -> None:
        """Whether they have what the job names. It needs the network."""
        for address in sorted(self.in_buckets):
            store = _store_of(address)
            if (is_there := gcloud.exists(store)) and gcloud.exists(f"{store}/{prepared.WORK}"):
                if not gcloud.exists(f"{store}/{prepared.MANIFEST}"):
                    raise UserError(
                        f"{store} is not prepared yet. Run its `jaxpt data prepare` command again."
                    )
            elif is_there is False and not gcloud.exists(f"{address}.*"):  # as parallel text is
                raise UserError(f"There is nothing at {address}. Check the name.")
        for address, configs in self._readers.items():
            if gcloud.exists(f"{_store_of(address)}/{prepared.MANIFEST}"):
                with contextlib.chdir(self._checkout):
                    for config in configs:
                        stores.require_fit(address, config)

    def ask_the_hub(self) -> None:
        """Whether it has the models and the data, for this token. It needs the network."""
        from jaxpt.loading import hub_commit

        for model in sorted(self._hub_models):
            hub_commit(model)
        for source in sorted(self._hub_data):
            hub.files(source)
        for source, unit in sorted(self._hub_corpora):
            self._require_room({source: estimates.measured(corpus.parts_of(source), "text")}, unit)

    def _require_room(
        self, sizes: Mapping[str, estimates.Size], unit: str, streams: bool = False
    ) -> None:
        needs = {name: size.download + size.store(unit) for name, size in sizes.items()}
        if streams:
            needs["the cache of a store in a bucket (JAXPT_STREAM_GB)"] = page_cache.size_limit()
        remedy = (
            "Prepare it once with `jaxpt data prepare CONFIG data.train=... --out gs://...`, and "
            "give that folder as data.train."
        )
        if (need := sum(needs.values())) > _FREE_DISK and not self._has_own_disks:
            largest = max(needs, key=needs.__getitem__)
            raise UserError(
                f"Each host needs {math.ceil(need / 1e9):,} GB of disk, most of it for {largest}, "
                f"and has {_FREE_DISK / 1e9:.0f}. {remedy if largest in sizes else 'Lower it.'}"
            )
        for name in (name for name, size in sizes.items() if size.text > _WORTH_PREPARING):
            self._warn_once(f"The chips will idle while {name} is fetched and tokenised. {remedy}")

    def _warn_once(self, message: str) -> None:
        if message not in self._seen:
            self._seen.add(message)
            warn(message)

    def _lack_of_named(self, source: str) -> str:
        name = source.partition(":")[0]
        data_set = catalogue.CATALOGUE[name]
        is_missing = catalogue.availability(source) == "missing" and not data_set.package
        folder = "TFDS_DATA_DIR" if data_set.tfds else "JAXPT_DATA_DIR"
        if not is_missing or self.generates_named_sets or folder in self._variables:
            return ""
        return (
            f"A host cannot download {source}. Copy it to a bucket (see `jaxpt data show {name}`), "
            f"and set {folder} to that gs:// folder."
        )

    def _file(self, what: str, name: str, hint: str = "") -> None:
        """A file, a folder, a glob, or the prefix of parallel text."""
        if name.startswith("gs://"):
            self.in_buckets.add(name)
            return
        if "://" in name:
            raise UserError(f"{what} is {name}. Give a gs:// or hf:// address, or a relative path.")
        path = os.path.abspath(os.path.expanduser(name))
        # A config may make an absolute path from its own place, which differs on a host.
        is_typed = name[:1] in "/~" and any(name in argument for argument in self._job)
        is_elsewhere = is_typed or not pathlib.Path(path).is_relative_to(self._checkout)
        if is_elsewhere and self._has_own_disks and name[:1] in "/~":
            return
        files = list(_files(_store_of(path) if prepared.is_prepared(path) else path))
        if not files:
            raise UserError(f"{what} is {name}, which is neither here nor on the TPU.{hint}")
        left = [f for f in files if os.path.relpath(f, self._checkout) not in self._travelling]
        if is_elsewhere or left:
            part = f" ({os.path.relpath(left[0])})" if left and len(left) < len(files) else ""
            raise UserError(
                f"{what} is {name}, which is on this machine and is not sent to the TPU{part}. "
                f"Use a bucket, or a relative path in {_PLACE} that git does not ignore."
                + " No file is sent before `git init`."
                * (not self._travelling)
            )

    def _imports(self, file: str) -> None:
        if file in self._seen:
            return
        self._seen.add(file)
        try:
            tree = ast.parse(pathlib.Path(file).read_bytes())
        except (SyntaxError, ValueError):  # running it will say where
            return
        for module in _imported(tree):
            self._module(module, os.path.relpath(file))

    def _module(self, module: str, importer: str) -> None:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names or top == "jaxpt":
            return
        stem = module.replace(".", "/")
        if own := [file for file in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(file)]:
            self.code(own[0])
            return
        self._distributions = self._distributions or importlib.metadata.packages_distributions()
        packages = set(map(canonicalize_name, self._distributions.get(top, ())))
        is_folder = any(name.startswith(f"{stem}/") for name in self._travelling)
        if not (is_folder or packages & self._packages.keys()):
            raise UserError(
                f"{importer} imports {module}, which the hosts will not have. Put it in {_PLACE}, "
                "or add its package to the dependencies in pyproject.toml and install it."
                + " That needs a launch from a clone of jaxpt."
                * environment.IS_INSTALLED
            )


def _store_of(source: str) -> str:
    """A prepared store's DIR/valid and DIR/0 are names in its manifest, and no paths."""
    return re.sub(r"/(\d+|valid(\.\d+)?)$", "", source.rstrip("/"))


def _files(path: str) -> Iterator[str]:
    """Hidden files are no part of a corpus or a model."""
    if os.path.exists(path):
        found = [path]
    else:
        found = glob.glob(path, recursive=True) or files_with_prefix(path)
    for one in found:
        within = (
            glob.glob(f"{glob.escape(one)}/**", recursive=True) if os.path.isdir(one) else [one]
        )
        yield from filter(os.path.isfile, within)


def _imported(node: ast.AST) -> Iterator[str]:
    """The modules that some code imports, except under `if` or `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom) and child.module and not child.level:
            yield child.module
            inner = (f"{child.module}.{alias.name}" for alias in child.names)
            yield from (one for one in inner if os.path.isfile(f"{one.replace('.', '/')}.py"))
        elif not isinstance(child, ast.If | ast.Try):
            yield from _imported(child)
