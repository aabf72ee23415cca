"""Classification or regression on your own table of texts, or pairs of texts.

    jaxpt train classify --workdir runs/reviews init=MODEL data.train=reviews.csv

The table has the columns `text` and `label`, and `text_pair` for pairs. The encoder's recipe gives
the hyperparameters. Frozen word vectors take 30 seconds of CPU time for 1,000 sentences.
"""

from ml_collections import ConfigDict

from jaxpt import base_config


def get_config() -> ConfigDict:
    return base_config("classify")
