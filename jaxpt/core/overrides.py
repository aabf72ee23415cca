"""`key=value` arguments, read by the type that the config declares for the key."""

import ast
import math
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jaxpt.core.config import flatten
from jaxpt.core.errors import UserError, did_you_mean

_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false"}
_ABBREVIATIONS = {"lr": "learning_rate", "wd": "weight_decay", "bs": "batch_size"}
_MAX_NESTING = 8


def apply_overrides(config: ConfigDict, overrides: Iterable[str]) -> None:
    for override in overrides:
        key, equals, text = override.removeprefix("--config.").partition("=")
        if not equals or key.startswith("-"):
            raise UserError(
                f"Cannot read {override!r}. Write key=value, such as train.steps=1000 or "
                "data.train='My texts'."
            )
        _require_key(config, key)
        *path, name = key.split(".")
        section = config[".".join(path)] if path else config
        optional = isinstance(dict(section.items(True))[name], FieldReference)
        if optional and text.lower() in ("none", "null"):
            section[name] = None
        else:
            section[name] = parse_value(key, text, section.get_type(name))


def _require_key(config: ConfigDict, key: str) -> None:
    keys = flatten(config)
    if key in keys:
        return
    name = key.rpartition(".")[2]
    ending = "." + _ABBREVIATIONS.get(name, name)
    related = [known for known in keys if known.startswith(f"{key}.") or known.endswith(ending)]
    hint = f" Did you mean {' or '.join(map(repr, related))}?" if related else ""
    raise UserError(
        f"The config has no key {key!r}.{hint or did_you_mean(key, keys)} "
        "`jaxpt list CONFIG` shows every key."
    )


def parse_value(name: str, text: str, kind: type) -> Any:
    """The value of the given type that the text stands for."""
    if kind is str:
        return text
    if kind in (tuple, list):
        return kind(_items(text[1:-1] if _is_list(text) else text))
    if kind not in _TYPE_NAMES:  # one path or several
        return _items(text[1:-1]) if text.startswith("[") and _is_list(text) else text
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        number = float(text)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    except (KeyError, ValueError):
        pass
    hint = " `jaxpt sweep` takes several values." * ("," in text and "." in name)
    raise UserError(f"{name} must be {_TYPE_NAMES[kind]}, not {text!r}.{hint}")


def _is_list(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()")


def split_commas(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quoted items."""
    items, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and items[-1].rstrip()[-1:] in ("", *"[({,:"):
            quote = character
        elif character == "," and depth == 0:
            items.append("")
            continue
        else:
            depth += (character in "[({") - (character in "])}")
            if depth > _MAX_NESTING:
                raise UserError(f"A value may nest brackets {_MAX_NESTING} deep at most.")
        items[-1] += character
    return [item.strip() for item in items if item.strip()]


def _items(text: str) -> list[Any]:
    return [_item(item) for item in split_commas(text)]


def _item(text: str) -> Any:
    if _is_list(text):
        return _items(text[1:-1])
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text  # a bare word or path needs no quotes
