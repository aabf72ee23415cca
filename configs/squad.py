"""SQuAD 1.1 (Rajpurkar et al., 2016), for any encoder.

    jaxpt train squad --workdir runs/squad init=google-bert/bert-base-uncased

With BERT this is its paper's recipe, for which the paper reports a development F1 of 88.5. It needs
an accelerator: two epochs are about 30 million tokens.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("span")
    config.data.update(train="squad:train", valid="squad:valid")
    return config
