"""From the config that was asked for to the one that trains: its checks, and what data decides."""

import base64
import copy
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxpt import loading
from jaxpt.core import hosts
from jaxpt.core.config import changed, check_common_keys, flatten, plain
from jaxpt.core.errors import UserError, require_choice
from jaxpt.core.mesh import Shape, make_mesh, mesh_shape
from jaxpt.core.method import Assets, BaseMethod, Method, Pretrained
from jaxpt.core.progress import notice
from jaxpt.core.schedules import SCHEDULES
from jaxpt.training import resuming
from jaxpt.training.gradient import check_settings


def check(config: ConfigDict) -> tuple[type[BaseMethod], Mesh]:
    """Finds mistakes before any data is read. A key that is unset is for `prepare` to fill in."""
    kind = check_keys(config)
    return kind, make_mesh(*check_mesh(kind, config, jax.device_count(), resolved=False))


def check_keys(config: ConfigDict) -> type[BaseMethod]:
    """The part of `check` that does not depend on the devices."""
    check_common_keys(config)
    kind = loading.method_class(config.method)
    if config.schedule.name is not None:
        require_choice("schedule.name", config.schedule.name, SCHEDULES)
    if issubclass(kind, Method):
        check_settings(config)
    kind.check(config)
    return kind


def check_mesh(
    kind: type[BaseMethod], config: ConfigDict, devices: int, resolved: bool = True
) -> Shape:
    """The mesh's sizes. Until a config is resolved, `init` may yet change its heads."""
    heads = config.model.get("heads") if resolved or not config.init else None
    return mesh_shape(config.mesh, devices, heads, batch_size(kind, config, resolved))


def batch_size(kind: type[BaseMethod], config: ConfigDict, resolved: bool = True) -> int | None:
    """What the mesh must divide. A method with an update of its own pads its batches."""
    if not issubclass(kind, Method):
        return None
    if resolved and config.train.batch_size is None:
        raise UserError("Set train.batch_size.")
    return config.train.batch_size


def load_pretrained(config: ConfigDict, trust_code: bool) -> Pretrained:
    tokenizer = flatten(config).get("tokenizer.source")
    names = config.init if isinstance(config.init, list | tuple) else [config.init]
    return Pretrained(
        inits=tuple(
            loading.load(str(name), trust_code=trust_code, lenient=True) for name in names if name
        ),
        tokenizer=loading.tokenizer_folder(tokenizer) if tokenizer else None,
    )


def resolve(
    kind: type[BaseMethod], config: ConfigDict, pretrained: Pretrained
) -> tuple[ConfigDict, dict[str, object], Assets]:
    """A new run's full config, the requested values of the keys that changed, and its assets."""
    resolved = copy.deepcopy(config)
    if resolved.precision == "auto":
        resolved.precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    assets = kind.prepare(resolved, pretrained)
    if resolved.train.steps is None and resolved.train.epochs is None:
        raise UserError("Say how long to train: set train.steps or train.epochs.")
    requested = resuming.filled_in(config, resolved)
    replaced = [key for key, value in requested.items() if value not in (None, "auto")]
    if replaced:
        values = " ".join(f"{key}={resolved[key]}" for key in replaced)
        notice(f"To match the data or the starting model, this run uses {values}")
    return resolved, requested, assets


def resolve_once(
    kind: type[BaseMethod], config: ConfigDict, pretrained: Pretrained
) -> tuple[ConfigDict, dict[str, object], Assets]:
    """The leader alone reads the data, and tells the others what it made of it."""
    if hosts.count() == 1:
        return resolve(kind, config, pretrained)

    def on_leader() -> Any:
        resolved, requested, assets = resolve(kind, config, pretrained)
        values = {key: value for key, value in flatten(plain(resolved)).items() if key in requested}
        return values, requested, {n: base64.b64encode(a).decode() for n, a in assets.items()}

    values, requested, assets = hosts.on_leader(on_leader)
    return changed(config, values), requested, {n: base64.b64decode(a) for n, a in assets.items()}
