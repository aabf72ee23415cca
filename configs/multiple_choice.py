"""Multiple choice on your own questions.

    jaxpt train multiple_choice --workdir runs/quiz init=MODEL data.train=quiz.jsonl

Each line has `context`, `choices` and `label`. The encoder reads the context once for each choice.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    return base_config("multiple_choice")
