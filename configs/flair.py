"""Flair: a forward and a backward LSTM language model over characters.

    jaxpt train flair:tiny --workdir runs/flair data.train=plays.txt

`paper` has the paper's sizes and optimizer, but a batch of 96 for its 100, so that it divides among
up to 32 chips. Its steps are about five billion characters. `small` is sized for a CPU, and `tiny`
for a quick trial. Both use Adam, and reset the hidden state of a fifth of the rows at each step.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

# dim, embedding_dim, characters, batch size, length, steps
VARIANTS = {
    "paper": (2048, 100, 275, 96, 250, 208_000),
    "small": (384, 32, 128, 32, 64, 4500),
    "tiny": (128, 32, 128, 32, 32, 2000),
}


def get_config(variant: str = "paper") -> ConfigDict:
    dim, embedding_dim, characters, batch_size, length, steps = VARIANTS[variant]
    config = base_config("flair")
    config.model.update(dim=dim, embedding_dim=embedding_dim)
    config.tokenizer.vocab_size = characters
    config.data.update(length=length, spaced_share=0.5 if variant == "small" else 0.0)
    config.train.update(batch_size=batch_size, steps=steps)
    if variant == "paper":
        config.model.dropout = 0.25
        # Flair clips each model's gradient at 0.25, and this norm is that of the two together.
        config.optimizer.update(name="sgd", learning_rate=20.0, clip_norm=0.25 * 2**0.5)
        config.schedule.update(plateau_factor=0.25, plateau_patience=10)
        config.checkpoint.every_steps = config.eval.every_steps = 1000
        config.log.every_steps = 100
    else:
        config.model.embedding_deviation = 2.0
        config.train.reset_share = 0.2
        config.data.valid_limit = 64
        rate = 5e-3 if variant == "small" else 1e-2
        config.optimizer.update(name="adam", learning_rate=rate, b2=0.99, clip_norm=1.0)
        config.schedule.update(name="linear", warmup=0.02)
        config.log.preview = ("",)
    return config
