"""Brings what earlier releases stored up to date, in memory. No other file knows an old format.

A key that is merely newer than a run needs nothing here: it takes its dataclass's default.
"""

import json
from collections.abc import Callable
from typing import Any

from jaxpt import registry
from jaxpt.config import flatten, plain
from jaxpt.data.seen import History, Seen
from jaxpt.utils.errors import UserError

Json = dict[str, Any]
Assets = dict[str, bytes]

RUN_FORMAT = 2

_TASKS = ("classify", "multiple_choice", "tag", "span")

# A run of format 1 does not name its preset, which is recognised by its values. These have changed.
FORMAT_1_PRESETS = {"bert:tiny": {"model.local_init": False, "objective.mask_rate": 0.15}}


def migrate_info(info: Json) -> Json:
    """run.json. Format 1 does not say which preset a run had, or which keys its user set."""
    return {"preset": None, "overrides": None, "weights_only": False} | info


def migrate_config(config: Json, version: int) -> Json:
    """config.json."""
    if version == 1:
        config["data"]["hold_out"] = "by_seed"
    if version == 1 and config["method"] in _TASKS:
        encoder = config["encoder"]
        encoder["auxiliary_weight"] = encoder.get("auxiliary_weight") or 0.0
        if encoder.get("mix") is None:
            encoder.update(mix="learned", gamma=False)
        if config["method"] == "classify":
            encoder["both_orders"] = bool(encoder.get("both_orders"))
    return config


def data_history(info: Json, method: str) -> History:
    """trained_on.npz. Format 1 has none, and knows its training data by whole files."""
    files = frozenset(info["data"].get("data.train", {}).values())
    kind = "examples" if method in (*_TASKS, "transformer", "cove") else "text"
    return {kind: Seen(files=files, unkeyed_files=files)}


def migrate_assets(assets: Assets, version: int) -> Assets:
    """tokenizer/. No file changes, so a run that is cut short while it is upgraded is sound."""
    if version == 1 and "task.json" in assets:
        return _encoder(json.loads(assets["task.json"])["featurizer"], dict(assets))
    return assets


def migrate_sweep(record: Json) -> Json:
    """sweep.json. A key that is newer than the sweep had its default in every trial so far."""
    if (method := record["shared"].get("method")) in registry.BUILT_IN:
        defaults = flatten(plain(registry.config_class(method)()))
        newer = {key: value for key, value in defaults.items() if key not in record["keys"]}
        if "data.hold_out" in newer:
            newer["data.hold_out"] = "by_seed"
        record["shared"] = newer | record["shared"]
    return record


def _fields(assets: Assets, name: str) -> Json:
    """Takes an old file out of the assets, so that later runs do not inherit it."""
    fields = json.loads(assets.pop(name))
    del fields["format"]
    return fields


def _described(method: str, **config: Any) -> Assets:
    return {"encoder.json": json.dumps({"format": 1, "method": method, **config}).encode()}


def _encoder(kind: str, assets: Assets) -> Assets:
    """A task of format 1 stored a spec of its encoder. Now it has the encoder's own config."""
    if kind not in _ENCODERS:
        raise UserError(f"The run has an encoder of the unknown kind {kind!r}.")
    added = _ENCODERS[kind](assets)
    return assets | added


def _taken(assets: Assets, prefix: str) -> Assets:
    return {n.removeprefix(prefix): assets.pop(n) for n in list(assets) if n.startswith(prefix)}


def _custom(assets: Assets) -> Assets:
    fields = _fields(assets, "outside.json")
    own = _taken(assets, "own.")
    config = {key: value for key, value in fields["config"].items() if key != "method"}
    described = _described(f"encoder.py:{fields['name']}", **config)
    return own | described | {"encoder.py": assets.pop("outside-encoder.py")}


def _stack(assets: Assets) -> Assets:
    fields = _fields(assets, "stack.json")
    mix = {"top_only": False, "layer_norm": True, "scaled": False} | fields.get("mix", {})
    added = _described("stack", model={"members": len(fields["members"]), **mix})
    for index, kind in enumerate(fields["members"]):
        own = _encoder(kind, _taken(assets, f"{index}."))
        added |= {f"{index}.{name}": file for name, file in own.items()}
    return added


def _vectors(assets: Assets) -> Assets:
    return _described("vectors")


def _elmo(assets: Assets) -> Assets:
    return _described("elmo", model=_fields(assets, "elmo.json"))


def _flair(assets: Assets) -> Assets:
    fields = _fields(assets, "flair.json")
    model = fields["spec"] | {"start": fields["start"]}
    return _described("flair", model=model, train={"batch_size": 1})


def _transformer(assets: Assets) -> Assets:
    model = _fields(assets, "transformer.json")
    data = {"max_length": model.pop("max_length")}
    return _described("transformer", model=model, data=data)


def _cove(assets: Assets) -> Assets:
    model = _fields(assets, "cove.json")
    model["dim"] = model.pop("cells")
    return _described("cove", model=model)


def _bert(assets: Assets) -> Assets:
    return _described("bert", model=_fields(assets, "bert.json"))


def _gpt(assets: Assets) -> Assets:
    fields = _fields(assets, "gpt.json")
    derived = ("causal", "init_deviation", "residual_init_scale", "cross_attention", "key_size")
    model = {key: value for key, value in fields["spec"].items() if key not in derived}
    return _described("gpt", model=model | {"context": fields["context"]})


_ENCODERS: dict[str, Callable[[Assets], Assets]] = {
    "outside": _custom,
    "stack": _stack,
    "vectors": _vectors,
    "elmo": _elmo,
    "flair": _flair,
    "transformer": _transformer,
    "cove": _cove,
    "bert": _bert,
    "gpt": _gpt,
}
