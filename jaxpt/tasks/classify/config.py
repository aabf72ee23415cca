"""The config keys of classification, and the columns that they name."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.data.labelled import DEFAULT_LAYOUT
from jaxpt.data.labelled_sets import KNOWN_LAYOUTS
from jaxpt.data.tables import Layout
from jaxpt.tasks.config import task_config


def classify_config(named_set: str | None = None) -> ConfigDict:
    config = task_config("classify")
    config.data.update(
        pair_field=DEFAULT_LAYOUT["pair"],
        label_field=DEFAULT_LAYOUT["label"],
        regression=placeholder(bool),  # true if a label is a fraction
        set=placeholder(str),  # the named set whose labels and metrics the files share
    )
    config.encoder.both_orders = placeholder(bool)  # of a pair
    if named_set:
        config.data.update(set=named_set, train=f"{named_set}:train", valid=f"{named_set}:valid")
    return config


def layouts_of(config: ConfigDict, trained: bool = False) -> list[Layout]:
    """The columns that a run's files may have. Training insists on any that the config names."""
    own = {role: config.data[f"{role}_field"] for role in DEFAULT_LAYOUT}
    layouts: list[Layout] = [own]
    if own["pair"] == DEFAULT_LAYOUT["pair"]:
        layouts.append({"text": own["text"], "label": own["label"]})
    if trained or own == DEFAULT_LAYOUT:
        layouts += [DEFAULT_LAYOUT, {"text": "text", "label": "label"}, *KNOWN_LAYOUTS]
    return layouts
