"""GPT-3: GPT-2 with a longer context, and sliding-window attention in every second layer.

    jaxpt train gpt3:tiny --workdir runs/gpt3 data.train=[web.jsonl,books.txt] data.weights=[3,1]

The sizes are the paper's, and each trains on its 300 billion tokens. Two rows of its table are
inconsistent: `1.3b` has 16 heads here, not 24, and `13b` is 5,120 wide, not 5,140. The paper gives
no window size, and only a range, 4 to 12 billion tokens, for the batch size warm-up.
"""

from ml_collections import ConfigDict

import jaxpt
from jaxpt.data.datasets import BatchRamp

# layers, dim, heads, sequences in a batch, tokens of the ramp, learning rate
SIZES = {
    "125m": (12, 768, 12, 256, 4e9, 6e-4),
    "350m": (24, 1024, 16, 256, 4e9, 3e-4),
    "760m": (24, 1536, 16, 256, 4e9, 2.5e-4),
    "1.3b": (24, 2048, 16, 512, 6e9, 2e-4),
    "2.7b": (32, 2560, 32, 512, 6e9, 1.6e-4),
    "6.7b": (32, 4096, 32, 1024, 8e9, 1.2e-4),
    "13b": (40, 5120, 40, 1024, 8e9, 1e-4),
    "175b": (96, 12288, 96, 1536, 12e9, 6e-5),
}
VARIANTS = (*SIZES, "tiny")

CONTEXT, FIRST_BATCH = 2048, 16
WARMUP_TOKENS, DECAY_TOKENS, TOKENS = 375e6, 260e9, 300e9


def get_config(variant: str = "125m") -> ConfigDict:
    config = jaxpt.load_config("gpt2:tiny" if variant == "tiny" else "gpt2:124m").unlock()
    if variant == "tiny":
        config.model.window = 16
        config.train.update(first_batch_size=8, ramp_steps=50)
        config.schedule.decay_end = DECAY_TOKENS / TOKENS
        return config

    layers, dim, heads, batch, ramp_tokens, learning_rate = SIZES[variant]
    config.model.update(layers=layers, dim=dim, heads=heads, context=CONTEXT, window=256)
    config.model.update(scan=dim > 2048, remat=dim > 1024)
    config.optimizer.learning_rate = learning_rate

    mean_size = BatchRamp(FIRST_BATCH, batch, 1000).examples_before(1000) / 1000
    ramp = BatchRamp(FIRST_BATCH, batch, round(ramp_tokens / CONTEXT / mean_size))
    warmup, decay, steps = (
        ramp.steps_for(tokens / CONTEXT) for tokens in (WARMUP_TOKENS, DECAY_TOKENS, TOKENS)
    )
    config.train.update(
        batch_size=batch, first_batch_size=FIRST_BATCH, ramp_steps=ramp.steps, steps=steps
    )
    config.schedule.update(warmup=warmup, decay_end=round(decay / steps, 4))
    return config
