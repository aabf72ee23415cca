"""Story Cloze: the right one of two endings (Mostafazadeh et al., 2016).

    jaxpt train storycloze --workdir runs/stories init=MODEL

Its training stories have no wrong endings, so this trains on the validation set, as GPT's paper
does, and holds a fifth of that out. The paper reports a test accuracy of 86.5.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("multiple_choice")
    config.data.update(train="storycloze:valid", valid_share=0.2)
    return config
