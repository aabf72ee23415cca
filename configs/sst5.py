"""The Stanford Sentiment Treebank's whole sentences, in five classes (Socher et al., 2013).

    jaxpt train sst5 --workdir runs/sst5 init=MODEL

A pass over its 8,544 sentences takes seconds with frozen word vectors. ELMo's paper reports a test
accuracy of 54.7, under the head that head.kind=biattentive gives.
"""

from ml_collections import ConfigDict

from jaxpt.tasks.classify import classify_config


def get_config() -> ConfigDict:
    return classify_config("sst5")
