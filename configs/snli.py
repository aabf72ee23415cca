"""SNLI: natural language inference on image captions (Bowman et al., 2015).

    jaxpt train snli --workdir runs/snli init=MODEL

There are 549,367 training pairs, so fine-tuning needs an accelerator. GPT's paper reports a test
accuracy of 89.9.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("classify")
    config.data.update(set="snli", train="snli:train", valid="snli:valid")
    return config
