"""The config keys that every translator has."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from jaxpt.core.config import base_config, require_range
from jaxpt.core.errors import UserError, require_choice


def translation_config(method: str) -> ConfigDict:
    config = base_config(method)
    config.data.update(
        source=placeholder(str),
        target=placeholder(str),
        max_length=256,
        buckets=6,
        valid_share=0.01,
        valid_limit=3000,
    )
    config.tokenizer = ConfigDict({"kind": "bpe", "vocab_size": 37_000, "source": placeholder(str)})
    config.train.update(batch_tokens=25_000, label_smoothing=0.1)
    return config


def check_keys(config: ConfigDict) -> None:
    data, tokenizer = config.data, config.tokenizer
    if not data.train:
        raise UserError(
            "Say what to train on: data.train=PREFIX data.source=en data.target=de reads "
            "PREFIX.en and PREFIX.de. A two-column TSV, tfds:NAME and multi30k also work."
        )
    if data.source and data.source == data.target:
        raise UserError(f"data.source and data.target are both {data.source}. Change one.")
    counts = ("data.buckets", "data.valid_limit", "train.batch_tokens", "model.layers")
    require_range(config, *counts, at_least=1)
    require_range(config, "data.max_length", at_least=2)
    shares = ("data.valid_share", "train.label_smoothing", "model.dropout")
    require_range(config, *shares, at_least=0, below=1)
    require_choice("tokenizer.kind", tokenizer.kind, ("bpe", "words"))
    require_range(config, "tokenizer.vocab_size", at_least=257 if tokenizer.kind == "bpe" else 3)
    if config.train.batch_size is None and config.train.batch_tokens is None:
        raise UserError("Set train.batch_tokens or train.batch_size.")
