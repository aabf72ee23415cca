"""The config keys of span extraction."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.tasks.config import task_config


def span_config() -> ConfigDict:
    config = task_config("span")
    config.data.update(
        stride=placeholder(int),  # a third of encoder.max_length
        max_question_length=64,
        max_answer_length=30,
    )
    config.head.dim = 128
    return config
