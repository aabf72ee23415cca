"""fastText: word vectors from character n-grams, which also cover out-of-vocabulary words.

    jaxpt train fasttext --workdir runs/fasttext data.train=text8

skipgram      the original's sizes: 100 dimensions, n-grams of 3 to 6, 2 million buckets
cbow          the same with CBOW
paper         300 dimensions, and n-grams updated at every step, which is many times slower
large_batch   skip-gram with 8,192 words a step, to keep an accelerator busy
tiny          for a quick trial
"""

from typing import Any

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS: dict[str, dict[str, Any]] = {
    "skipgram": {},
    "cbow": {
        "model.architecture": "cbow",
        "model.shared_negatives": 32,
    },
    "paper": {"model.dim": 300, "train.ngram_updates": "exact"},
    "large_batch": {"train.batch_size": 8192, "log.every_steps": 512},
    "tiny": {"data.min_count": 1, "model.dim": 16, "model.buckets": 2000, "train.batch_size": 256},
}


def get_config(variant: str = "skipgram") -> ConfigDict:
    config = base_config("fasttext")
    config.schedule.update(name="linear", final_share=1e-4)
    if variant != "skipgram":  # whose rate follows the size of the corpus
        config.optimizer.learning_rate = 0.05
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
