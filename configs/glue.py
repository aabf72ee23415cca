"""The nine tasks of GLUE (Wang et al., 2019), for any encoder.

    jaxpt train glue:mrpc --workdir runs/mrpc init=google-bert/bert-base-uncased

With BERT this is its paper's recipe, which gives a development accuracy of 84 to 88 on MRPC. That
takes about an hour on two cores.
"""

from ml_collections import ConfigDict

from jaxpt.tasks.classify.config import classify_config

VARIANTS = ("mrpc", "cola", "sst2", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")


def get_config(variant: str = "mrpc") -> ConfigDict:
    return classify_config(variant)
