"""SQuAD 2.0 (Rajpurkar, Jia and Liang, 2018), whose questions may have no answer, for any encoder.

    jaxpt train squad2 --workdir runs/squad2 init=google-bert/bert-base-uncased

The recipe is that of `squad`, and it needs an accelerator too.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("span")
    config.data.update(train="squad2:train", valid="squad2:valid")
    return config
