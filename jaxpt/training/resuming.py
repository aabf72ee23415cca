"""Whether a command describes the run that is already in its workdir."""

import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxpt.core.config import changed, flatten, plain
from jaxpt.core.errors import UserError
from jaxpt.core.run_folder import RunFolder

_LENGTH = ("train.steps", "train.epochs")
FREE_TO_CHANGE = (
    *("mesh.", "log.", "checkpoint.", "profile."),
    *("train.micro_batch_size", "encoder.cache_gb", *_LENGTH),
)
_MOST_FILES_NAMED = 5

Fingerprints = Mapping[str, Mapping[str, str]]  # config key to file name to digest


def filled_in(requested: ConfigDict, resolved: ConfigDict) -> dict[str, Any]:
    """The requested value of each key that the runner or the method has changed."""
    before, after = flatten(plain(requested)), flatten(plain(resolved))
    return {key: before.get(key) for key, value in after.items() if before.get(key) != value}


def resumed_config(
    run: RunFolder, config: ConfigDict, data: Fingerprints, newer_keys: Mapping[str, Any]
) -> tuple[ConfigDict, dict[str, Any]]:
    """The config to carry on with, and its `filled_in` keys. Refuses a different experiment."""
    info, stored = run.info(), {**newer_keys, **flatten(plain(run.config()))}
    was, now = stored | info["requested"], flatten(plain(config))

    differences = []
    for key in sorted(was.keys() & now.keys()):
        if key.startswith(FREE_TO_CHANGE) or (key in data and key in info["data"]):
            continue  # data may move: it is compared by content
        if _comparable(key, now[key]) not in (_comparable(key, was[key]), stored[key]):
            differences.append(f"{key}: {json.dumps(was[key])} there, {json.dumps(now[key])} now")
    for key in sorted(data.keys() & info["data"].keys()):
        differences += _data_differences(key, info["data"][key], data[key])
    if differences:
        raise UserError(
            f"{run.path} holds a different run:\n  " + "\n  ".join(differences) + "\n"
            "Give the same settings and data to resume it, or choose another --workdir."
        )
    kept = {
        key: requested
        for key, requested in info["requested"].items()
        if key not in _LENGTH and (now.get(key) == requested or not key.startswith(FREE_TO_CHANGE))
    }
    if all(now[key] is None for key in _LENGTH):
        kept |= dict.fromkeys(_LENGTH)
    return changed(config, {key: stored[key] for key in kept}), kept


def _comparable(key: str, value: Any) -> Any:
    return value.rpartition("/")[2] if key == "method" else value  # a method's file may move


def _data_differences(key: str, was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    if list(was.values()) == list(now.values()):
        return []
    changes = [f"{name} has changed" for name in now if name in was and was[name] != now[name]]
    changes += [f"{name} is new" for name in now if name not in was]
    changes += [f"{name} is gone" for name in was if name not in now]
    if len(changes) > _MOST_FILES_NAMED:
        changes[_MOST_FILES_NAMED:] = [f"{len(changes) - _MOST_FILES_NAMED} more files differ"]
    return [f"{key}: {change}" for change in changes or ["the files come in another order"]]
