"""word2vec: skip-gram and CBOW.

    jaxpt train word2vec:skipgram --workdir runs/skipgram data.train=text8

skipgram      100 dimensions, window 5, 5 negatives, 5 epochs
cbow          the same with CBOW
paper         skip-gram as in Mikolov et al. (2013): 300 dimensions, 15 negatives, t = 1e-5
large_batch   skip-gram with 32,768 words a step and AdaGrad, to keep an accelerator busy
tiny          for a quick trial

Each takes model.objective=negative_sampling, hierarchical_softmax or softmax.

On 17 million words of Wikipedia, skipgram and cbow take about half a minute on two cores, and
answer over a third of the Google analogies.
"""

from typing import Any

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS: dict[str, dict[str, Any]] = {
    "skipgram": {},
    "cbow": {
        "model.architecture": "cbow",
        "model.shared_negatives": 32,
        "optimizer.learning_rate": 0.05,
    },
    "paper": {
        "data.words": "whitespace",
        "data.lowercase": False,
        "data.subsample": 1e-5,
        "model.dim": 300,
        "model.negatives": 15,
        "model.shared_negatives": 32,
        "model.nodes_per_word": 20,
    },
    "large_batch": {
        "train.batch_size": 32_768,
        "log.every_steps": 256,  # a line takes the host as long as several steps take a GPU
        "optimizer.name": "adagrad",
        "optimizer.learning_rate": 0.15,
        "schedule.name": "constant",  # AdaGrad's steps shrink by themselves
    },
    "tiny": {"data.min_count": 1, "model.dim": 16, "train.batch_size": 256},
}


def get_config(variant: str = "skipgram") -> ConfigDict:
    config = base_config("word2vec")
    config.schedule.update(name="linear", final_share=1e-4)
    config.update_from_flattened_dict(VARIANTS[variant])
    return config
