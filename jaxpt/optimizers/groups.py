"""Each weight's own learning rate and decay: by name pattern, and by its layer's depth."""

import fnmatch
import re
from collections.abc import Iterable

import numpy as np

from jaxpt.config import Optimizer
from jaxpt.optimizers.layouts import Layouts
from jaxpt.utils.errors import UserError, did_you_mean

_LISTED_LAYER = re.compile(r"((?:.*\.)?(?:layers|blocks|lstms|forward|backward))\.(\d+)\.")
_INPUT = re.compile(r"embed|(^|\.)(tokens|positions|segments|markers|words|vectors)(\.|$)")
_OUTPUT = re.compile(r"^head\.|(^|\.)(softmax|output)\.(table\.)?embedding$")


def group_numbers(config: Optimizer, names: Iterable[str], key: str) -> dict[str, int]:
    """Per weight, the first group that matches its name and sets the key, if there is one."""
    names, numbers = list(names), dict[str, int]()
    for number, group in enumerate(config.all_groups()):
        matched = [name for name in names if fnmatch.fnmatchcase(name, group.match)]
        if not matched and number < len(config.groups):
            raise UserError(
                f"The pattern {group.match!r} of optimizer.groups matches no trained weight."
                f"{did_you_mean(group.match, names)} A pattern spans a whole name, such as "
                f"{names[0]}, and * stands for any text."
            )
        if group[key] is not None:
            numbers = dict.fromkeys(matched, number) | numbers
    return numbers


def depths(layouts: Layouts) -> dict[str, np.ndarray]:
    """How many layers down each weight lies: 0 above the layers, 1 in the top one, and so on.

    The embeddings lie below the lowest layer. A stacked weight has a depth for each of its layers.
    """
    below = {name: one for name, one in layouts.items() if not _OUTPUT.search(name)}
    listed = {name: found for name in below if (found := _LISTED_LAYER.match(name))}
    found_depths: dict[str, np.ndarray] = {}
    for name, layout in below.items():
        if layout.stacked:
            shape = -1, *[1] * (len(layout.shape) - 1)
            found_depths[name] = np.arange(layout.shape[0], 0, -1).reshape(shape)
        elif own := listed.get(name):
            top = max(int(other[2]) for other in listed.values() if other[1] == own[1])
            found_depths[name] = np.array(top + 1 - int(own[2]))
    if not found_depths:
        raise UserError(
            "optimizer.layer_decay needs trained layers that are stacked, or in a list named "
            "layers or blocks, and this network has none. Use optimizer.groups."
        )
    lowest = 1 + max(int(depth.max()) for depth in found_depths.values())
    inputs = {name: np.array(lowest) for name in below if _INPUT.search(name)}
    return dict.fromkeys(layouts, np.array(0)) | inputs | found_depths
