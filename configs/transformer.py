"""The Transformer, for translation.

    jaxpt train transformer:tiny --workdir runs/en-de data.train=multi30k data.source=en \\
        data.target=de

`base` and `big` are the paper's models, for millions of pairs. `tiny` suits tens of thousands and a
CPU. `multi30k` is the small, heavily regularised model that is usual for that set, and brings its
data.
"""

from ml_collections import ConfigDict

from jaxpt import base_config

# layers, dim, heads, dropout
VARIANTS = {
    "base": (6, 512, 8, 0.1),
    "big": (6, 1024, 16, 0.3),
    "tiny": (2, 192, 4, 0.1),
    "multi30k": (4, 128, 4, 0.3),
}


def get_config(variant: str = "base") -> ConfigDict:
    layers, dim, heads, dropout = VARIANTS[variant]
    config = base_config("transformer")
    config.model.update(layers=layers, dim=dim, heads=heads, dropout=dropout)
    config.model.pre_norm = variant in ("tiny", "multi30k")  # for their higher learning rates
    config.optimizer.update(name="adam", b2=0.98, eps=1e-9)
    config.schedule.update(name="inverse_sqrt", warmup=4000)
    if variant == "tiny":
        config.model.mlp_dim = 512
        config.tokenizer.vocab_size = 4096
        config.data.update(max_length=128, buckets=5)
        config.train.update(batch_tokens=1024, epochs=8)
        config.optimizer.update(learning_rate=2e-3, clip_norm=1.0)
        config.schedule.update(name="linear", warmup=0.1)
    elif variant == "multi30k":
        config.model.mlp_dim = 256
        config.tokenizer.vocab_size = 8192
        config.data.update(train="multi30k", valid="multi30k", source="en", target="de")
        config.train.update(batch_tokens=4096, steps=8000)
        config.optimizer.update(learning_rate=5e-3, clip_norm=1.0)
        config.schedule.warmup = 0.25
        config.checkpoint.update(every_steps=100, keep=10, average=10)
        config.eval.every_steps = 500
    else:
        steps, average = (100_000, 5) if variant == "base" else (300_000, 20)
        # The paper saves every ten minutes, at 0.4 and 1 seconds a step.
        every_steps = 1500 if variant == "base" else 600
        config.train.steps = steps
        config.checkpoint.update(every_steps=every_steps, keep=average, average=average)
        config.log.every_steps = 100
    return config
