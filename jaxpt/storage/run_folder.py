"""The files of a run. docs/runs.md describes the format."""

import contextlib
import hashlib
import importlib.metadata
import pathlib
import platform
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from jaxpt.config import base_config, plain
from jaxpt.method import Assets
from jaxpt.sharding import Weights
from jaxpt.storage.checkpoints import Checkpoints, find_damage, read_arrays
from jaxpt.utils.errors import UserError
from jaxpt.utils.files import (
    PathLike,
    as_path,
    make_folder,
    read_json,
    read_versioned,
    write_bytes,
    write_json,
)

FORMAT_VERSION = 1

_LIBRARIES = ("jaxpt", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.info_file = self.path / "run.json"
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.results_file = self.path / "results.json"
        self.code_file = self.path / "method.py"
        self.assets_folder = self.path / "tokenizer"
        self.frozen_folder = self.path / "frozen"
        self.tensorboard_folder = self.path / "tensorboard"
        self.prepared_folder = self.path / "prepared"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def is_run(self) -> bool:
        return self.info_file.exists()

    def has_trained(self) -> bool:
        """Whether the folder holds anything that starting afresh would lose."""
        logged = self.metrics_file.exists() and self.metrics_file.stat().length > 0
        return logged or bool(self.checkpoints.steps())

    def contents(self) -> list[epath.Path]:
        """What training writes beside run.json, and the run cannot do without."""
        files = [self.config_file, self.metrics_file, self.results_file, self.code_file]
        return [*files, self.assets_folder, self.frozen_folder, self.path / "checkpoints"]

    def require_usable(self) -> None:
        """Refuses a folder in which a run would overwrite somebody else's files."""
        if self.is_run():
            self.info()
            return
        for path in self.contents():
            if path.exists():
                raise UserError(
                    f"{self.path} is not a jaxpt run (it has no run.json), and training would "
                    f"overwrite its {path.name}. Choose another --workdir."
                )

    def info(self) -> dict[str, Any]:
        return read_versioned(self.info_file, FORMAT_VERSION)

    def config(self) -> ConfigDict:
        """The stored config. A common key that is newer than the run takes its default."""
        self.info()
        stored = read_json(self.config_file)
        if not isinstance(stored.get("method"), str):
            raise UserError(f"{self.config_file} names no method. Restore it from a copy.")
        return ConfigDict(_merged(plain(base_config(stored["method"])), stored))

    def assets(self) -> Assets:
        assets = {}
        for name, checksum in self.info()["assets"].items():
            path = self.assets_folder / as_path(name).name
            if not path.exists() or _digest(content := path.read_bytes()) != checksum:
                raise UserError(f"{path} is missing or was changed. Restore it from a copy.")
            assets[name] = content
        return assets

    def write(
        self,
        config: ConfigDict,
        assets: Assets,
        requested: Mapping[str, Any],
        data: Mapping[str, Mapping[str, str]],
    ) -> None:
        """Records a run. `requested` has the user's value of each key that was filled in."""
        info = {
            "format_version": FORMAT_VERSION,
            "versions": {"python": platform.python_version(), **_library_versions()},
            "commit": _commit(),
            "devices": {"kind": jax.devices()[0].device_kind, "count": jax.device_count()},
            "data": data,
            "requested": requested,
            "assets": {name: _digest(content) for name, content in assets.items()},
        }
        write_json(self.info_file, info)
        make_folder(self.assets_folder)
        for name, content in assets.items():
            write_bytes(self.assets_folder / name, content)
        write_json(self.config_file, plain(config))

    def read_frozen(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
        if not wanted:
            return {}
        if damage := find_damage(self.frozen_folder):
            raise UserError(f"{self.frozen_folder} is damaged: {damage}. Restore it from a copy.")
        return read_arrays(self.frozen_folder, wanted)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _merged(defaults: Any, stored: Any) -> Any:
    if isinstance(stored, dict):
        defaults = defaults if isinstance(defaults, dict) else {}
        return defaults | {key: _merged(defaults.get(key), value) for key, value in stored.items()}
    return stored


def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _commit() -> str | None:
    """jaxpt's own commit, when it runs from a checkout."""
    checkout = pathlib.Path(__file__).parents[2]
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
