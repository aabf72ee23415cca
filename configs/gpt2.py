"""GPT-2: a Transformer language model over byte-level BPE.

    jaxpt train gpt2:tiny --workdir runs/gpt2 data.train=plays.txt

`tiny` takes two to three minutes on two cores, and reaches a validation loss of 3.4 on a megabyte
of Shakespeare. The other variants have the paper's sizes, batch and context. The paper gives no
optimizer settings, so they are those of the GPT-3 model nearest in size. Their 100,000 steps are
52 billion tokens.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

# layers, dim, heads, learning rate
VARIANTS = {
    "124m": (12, 768, 12, 6e-4),
    "355m": (24, 1024, 16, 3e-4),
    "774m": (36, 1280, 20, 2.5e-4),
    "1558m": (48, 1600, 25, 2e-4),
    "tiny": (2, 128, 4, 4e-3),
}


def get_config(variant: str = "124m") -> ConfigDict:
    layers, dim, heads, learning_rate = VARIANTS[variant]
    config = base_config("gpt")
    config.model.update(layers=layers, dim=dim, heads=heads)
    config.train.update(batch_size=512, steps=100_000)
    config.optimizer.update(learning_rate=learning_rate, b2=0.95, weight_decay=0.1, clip_norm=1.0)
    config.schedule.update(name="cosine", warmup=0.007, final_share=0.1)
    if variant == "tiny":
        config.model.context = 64
        config.tokenizer.vocab_size = 1024
        config.train.update(batch_size=16, steps=1500)
        config.schedule.warmup = 0.05
        config.log.preview = ("",)
    else:
        config.checkpoint.every_steps = 1000
        config.log.every_steps = 10
    return config
