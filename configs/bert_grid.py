"""BERT's fine-tuning grid (Devlin et al., 2019) on a task of GLUE, for `jaxpt sweep`.

    jaxpt sweep bert_grid:mrpc --workdir runs/mrpc-grid init=google-bert/bert-base-uncased

Twelve trials, ranked by the task's own metric on its development set. The learning rates suit
BERT-base and -large; a narrow model needs higher ones: optimizer.learning_rate=3e-4,1e-4,5e-5.
"""

from ml_collections import ConfigDict

from jaxpt import load_config
from jaxpt.data.labelled import LABELLED_SETS

VARIANTS = ("mrpc", "cola", "sst2", "stsb", "qqp", "mnli", "qnli", "rte", "wnli")

SWEEP = {
    "train.batch_size": [16, 32],
    "optimizer.learning_rate": [5e-5, 3e-5, 2e-5],
    "train.epochs": [3, 4],
}


def get_config(variant: str = "mrpc") -> ConfigDict:
    config = load_config(f"glue:{variant}").unlock()
    metric = LABELLED_SETS[variant].metrics[0]
    config.checkpoint.update(best_metric=f"valid/{metric}", best_mode="max")
    return config
