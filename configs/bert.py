"""BERT: masked language modelling and next-sentence prediction, over WordPiece.

    jaxpt train bert:tiny --workdir runs/bert data.train=sentences.txt

`tiny` learns to read a word's context in a few CPU minutes, because its heads start by attending to
neighbours. `tiny-long` is the same model from the paper's random start, which takes more steps.
`base` and `large` are the paper's: a million steps of 256 sequences, the last tenth of them at
length 512. `small` has the same recipe at the size of Turc et al. (2019).
"""

from ml_collections import ConfigDict

from jaxpt import base_config

# layers, dim, heads
VARIANTS = {
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
    "small": (4, 512, 8),
    "tiny": (2, 128, 2),
    "tiny-long": (2, 128, 2),
}


def get_config(variant: str = "base") -> ConfigDict:
    layers, dim, heads = VARIANTS[variant]
    config = base_config("bert")
    config.model.update(layers=layers, dim=dim, heads=heads)
    config.train.update(batch_size=256, steps=1_000_000)
    config.optimizer.update(
        learning_rate=1e-4, eps=1e-6, bias_correction=False, weight_decay=0.01, clip_norm=1.0
    )
    config.schedule.update(name="linear_from_start", warmup=0.01)
    if variant.startswith("tiny"):
        config.model.update(context=128, dropout=0.0, attention_dropout=0.0)
        config.tokenizer.vocab_size = 2048
        config.data.update(length=32, final_share=0.02)
        config.train.update(batch_size=32, steps=3000)
        config.optimizer.update(learning_rate=2e-3, b2=0.98, bias_correction=True)
        config.schedule.update(name="linear", warmup=0.1)
        if variant == "tiny-long":  # the loss rests on a plateau for the first 3,000 steps
            config.train.steps, config.optimizer.learning_rate = 10_000, 7e-4
        else:
            config.model.local_init, config.objective.mask_rate = True, 0.25
    else:
        config.checkpoint.every_steps = 10_000
        config.log.every_steps = 100
    return config
