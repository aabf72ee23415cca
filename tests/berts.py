"""A tiny vocabulary and tiny random BERTs, for tests."""

import string

import jax
import numpy as np

from jaxpt.methods.bert import BertEncoder, BertModel, BertNetwork, BertSpec
from jaxpt.sharding import AbstractModel
from jaxpt.text.wordpiece import SPECIAL_TOKENS, WordPiece

PIECES = [
    *SPECIAL_TOKENS,
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
    *"[].,'中文",
    *["the", "cafe", "café", "Café", "un", "##aff", "##able", "##ab", "mask", "sep"],
]
TOKENIZER = WordPiece.from_pieces(PIECES, lowercase=True)
SIZES = {"layers": 2, "dim": 16, "heads": 2, "mlp_dim": 24, "context": 16}


def random_bert(head=None, words=True, next_sentence=True, **settings):
    """Its weights are large, and no bias is zero, so that every one of them shows."""

    def build(rngs):
        encoder = BertEncoder(BertSpec(**SIZES | settings), TOKENIZER.vocab_size, "float32", rngs)
        return BertNetwork(encoder, rngs, words=words, next_sentence=next_sentence)

    abstract_model, rng = AbstractModel(build), np.random.default_rng(0)
    weights = {
        name: np.float32(rng.normal(name.endswith("scale"), 0.3, wanted.shape))
        for name, wanted in abstract_model.abstract().items()
    }
    for name in weights.keys() & {"encoder.tokens.embedding", "word_head.bias"}:
        weights[name][TOKENIZER.vocab_size :] = 0
    return BertModel(abstract_model.merge(jax.device_put(weights)), TOKENIZER, head)
