"""The config keys of tagging."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.tasks.config import task_config


def tag_config() -> ConfigDict:
    config = task_config("tag")
    config.data.update(word_column=placeholder(object), tag_column=placeholder(object))
    config.head.update(spelling=True, scheme="BIOES", word_dropout=0.05)
    return config
