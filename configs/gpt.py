"""GPT: a post-norm Transformer language model, with BPE within lower-cased words.

    jaxpt train gpt:tiny --workdir runs/gpt data.train=books.txt
    jaxpt train glue:sst2 --workdir runs/sst2 init=runs/gpt

`paper` has the paper's sizes and settings, and its 100 epochs.
"""

from ml_collections import ConfigDict

import jaxpt

VARIANTS = ("paper", "tiny")


def get_config(variant: str = "paper") -> ConfigDict:
    config = jaxpt.load_config("gpt2:tiny" if variant == "tiny" else "gpt2:124m").unlock()
    config.tokenizer.kind = "words"
    config.model.update(pre_norm=False, dropout=0.1, attention_dropout=0.1)
    config.optimizer.update(b2=0.999, weight_decay=0.01)
    config.schedule.final_share = 0.0
    if variant == "tiny":
        config.tokenizer.vocab_size = 2048
        config.model.update(dropout=0.0, attention_dropout=0.0)
        config.optimizer.learning_rate = 5e-4  # at 2e-3, post-norm stays at the unigram loss
        config.schedule.warmup = 0.1
    else:
        config.tokenizer.vocab_size = 40478
        config.model.context = 512
        config.train.update(batch_size=64, epochs=100)
        config.optimizer.learning_rate = 2.5e-4
        config.schedule.warmup = 2000
    return config
