"""CoVe: an attentional LSTM translator over fixed word vectors, whose encoder then serves tasks.

    jaxpt train cove:tiny --workdir runs/cove init=vectors.txt data.train=multi30k \\
        data.source=en data.target=de

`paper` has the paper's sizes and optimizer, and expects GloVe 840B. `tiny` suits a CPU.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

VARIANTS = {"paper": 300, "tiny": 128}  # hidden size in each direction

# The paper's learning rate of 1 is for a loss per sentence, and ours is per token.
_TOKENS_PER_SENTENCE = 14


def get_config(variant: str = "paper") -> ConfigDict:
    config = base_config("cove")
    config.model.dim = VARIANTS[variant]
    config.data.update(max_length=128, buckets=5)
    config.train.batch_tokens = 1024
    if variant == "tiny":
        config.tokenizer.vocab_size = 4096
        config.train.epochs = 8
        config.optimizer.update(name="adam", learning_rate=4e-3, b2=0.98, clip_norm=1.0)
        config.schedule.update(name="linear", warmup=0.03)
    else:
        config.tokenizer.update(kind="words", vocab_size=50_000)
        config.train.update(epochs=20, label_smoothing=0.0)
        learning_rate, clip_norm = _TOKENS_PER_SENTENCE, 5 / _TOKENS_PER_SENTENCE
        config.optimizer.update(name="sgd", learning_rate=learning_rate, clip_norm=clip_norm)
        config.schedule.plateau_factor = 0.5
    return config
