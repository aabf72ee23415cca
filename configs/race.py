"""RACE: questions on articles, from middle- and high-school examinations (Lai et al., 2017).

    jaxpt train race --workdir runs/race init=MODEL

Each of 87,866 questions encodes a long article four times, so fine-tuning needs an accelerator.
GPT's paper reports a test accuracy of 59.0.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("multiple_choice")
    config.data.train = ["race:train-middle", "race:train-high"]
    config.data.valid = ["race:valid-middle", "race:valid-high"]
    return config
