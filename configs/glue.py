"""The nine tasks of GLUE (Wang et al., 2019), for any encoder.

    jaxpt train glue:mrpc --workdir runs/mrpc init=google-bert/bert-base-uncased

With BERT this is its paper's recipe, for which its authors report a development accuracy of 84 to
88 on MRPC. google/bert_uncased_L-2_H-128_A-2 reaches 75, in two minutes of CPU time.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS = ("mrpc", "cola", "sst2", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")


def get_config(variant: str = "mrpc") -> ConfigDict:
    config = base_config("classify")
    config.data.update(set=variant, train=f"{variant}:train", valid=f"{variant}:valid")
    return config
