"""The Stanford Sentiment Treebank's whole sentences, in five classes (Socher et al., 2013).

    jaxpt train sst5 --workdir runs/sst5 init=MODEL

An epoch of its 8,544 sentences takes seconds with frozen word vectors. ELMo's paper reports a test
accuracy of 54.7, with the classifier of head.kind=biattentive.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    config = base_config("classify")
    config.data.update(set="sst5", train="sst5:train", valid="sst5:valid")
    return config
