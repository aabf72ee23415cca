"""A GPT as an encoder: [start] text [end], or [start] text [delimiter] text [end].

    loss = the task's loss + λ · the language model's loss on the task's text

The three markers are new embeddings, and the state at the end stands for the whole. Radford,
Narasimhan, Salimans and Sutskever (2018), "Improving Language Understanding by Generative
Pre-Training".
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpt.core.featurizer import Featurizer, Packed, States, Text, Units, joined_spans
from jaxpt.core.method import Assets, Batch
from jaxpt.layers.basic import normal_param
from jaxpt.layers.transformer import TransformerSpec
from jaxpt.methods.gpt.network import GptNetwork
from jaxpt.text.bpe import Bpe
from jaxpt.text.stored import store_fields, stored_fields

_FORMAT = 1
_START, _DELIMITER, _END = -1, -2, -3  # negative ids count from the end of `markers`
_DROPOUT = 0.1
_PAPERS_TASKS = ("classify", "multiple_choice")


class MarkedGptNetwork(GptNetwork):
    def __init__(
        self, spec: TransformerSpec, vocab_size: int, context: int, dtype: str, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec, vocab_size, context, dtype, rngs)
        self.markers = normal_param(rngs, (3, spec.dim), spec.init_deviation, (None, "embed"))


def first_markers(network: GptNetwork, tokenizer: Bpe) -> jax.Array:
    """Embeddings that the model can read untrained, as a frozen one must; the paper draws them.

    The start is the end-of-text token, which opens every document in pre-training. The other two
    are the mean token, which leaves their states to the context.
    """
    table = network.tokens.embedding[: tokenizer.vocab_size]
    return jnp.stack([table.mean(0), table.mean(0), table[tokenizer.end_of_text]])


class GptFeaturizer(Featurizer):
    name = "gpt"
    max_positions: int

    def __init__(self, spec: TransformerSpec, context: int, tokenizer: Bpe) -> None:
        self.spec = dataclasses.replace(spec, dropout=_DROPOUT, attention_dropout=_DROPOUT)
        self.tokenizer = tokenizer
        self.dim, self.layer_count, self.max_positions = spec.dim, spec.layers + 1, context

    def recipe(self, task: str) -> Mapping[str, Any]:
        return {
            "encoder.frozen": False,
            "encoder.max_length": min(self.max_positions, 512),
            "encoder.auxiliary_weight": 0.5 if task in _PAPERS_TASKS else 0.0,
            "encoder.both_orders": True,
            "head.kind": "linear",
            "head.dropout": _DROPOUT,
            "train.batch_size": 32,
            "train.epochs": 3,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 6.25e-5,
            "optimizer.weight_decay": 0.01,
            "optimizer.clip_norm": 1.0,
            "schedule.name": "linear",
            "schedule.warmup": 0.002,
        }

    def tokenize(self, texts: Sequence[Text]) -> list[Units]:
        return [self._running(t) if isinstance(t, str) else self._word_by_word(t) for t in texts]

    def _running(self, text: str) -> Units:
        encoding = self.tokenizer.aligned(text)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        return Units(np.array(encoding.ids, np.int32), spans, np.array(encoding.word_ids, np.int32))

    def _word_by_word(self, words: Sequence[str]) -> Units:
        # A word takes the space before it. An empty one is that space, even at the start.
        pieces = [word if word and not index else f" {word}" for index, word in enumerate(words)]
        encoding = self.tokenizer.aligned(pieces)
        owners = np.array(encoding.word_ids, np.int32)
        stops = np.array(joined_spans(words), np.int32).reshape(-1, 2)[:, 1]
        starts = stops - np.array([len(piece) for piece in pieces], np.int32)
        spans = np.array(encoding.offsets, np.int32).reshape(-1, 2) + starts[owners, None]
        # GPT's tokenizer drops a word of only spaces or controls, but every word needs a unit.
        dropped = np.setdiff1d(np.arange(len(words)), owners)
        places = np.searchsorted(owners, dropped)
        ids = np.insert(np.array(encoding.ids, np.int32), places, self.tokenizer.end_of_text)
        spans = np.insert(spans, places, np.stack([starts, stops], 1)[dropped], axis=0)
        return Units(ids, np.maximum(spans, 0), np.insert(owners, places, dropped))

    def word_units(self, text: Units) -> np.ndarray:
        """Only a word's last unit has read all of it."""
        return np.flatnonzero(np.diff(text.words, append=-1))

    def pack(self, first: Units, second: Units | None = None) -> Packed:
        rest: list[Any] = [] if second is None else [[_DELIMITER], second.values]
        ids = np.concatenate([[_START], first.values, *rest, [_END]], dtype=np.int32)
        return Packed({"ids": ids}, len(ids), (1,) if second is None else (1, len(first) + 2))

    def build(self, rngs: nnx.Rngs, precision: str) -> MarkedGptNetwork:
        vocab_size = self.tokenizer.vocab_size
        return MarkedGptNetwork(self.spec, vocab_size, self.max_positions, precision, rngs)

    def apply(self, network: MarkedGptNetwork, batch: Batch, keys: jax.Array | None) -> States:
        ids = batch["ids"]
        marked = network.markers[...][jnp.minimum(ids, _START)]
        tokens = jnp.where(ids[..., None] < 0, marked, network.tokens(ids))
        top, layers = network.states(tokens, keys)
        # The markers are not in the output vocabulary, so they are read but never predicted.
        targets = ids[:, 1:]
        scored = (targets >= 0) & (jnp.arange(1, ids.shape[1]) < batch["length"][:, None])
        language_model = network.loss(top[:, :-1], targets, scored)
        pooled = top[jnp.arange(len(ids)), batch["length"] - 1]
        return States(top, layers, pooled, {"next_token": language_model})

    def to_assets(self) -> Assets:
        spec, context = dataclasses.asdict(self.spec), self.max_positions
        return {
            "gpt.json": store_fields(_FORMAT, spec=spec, context=context),
            "tokenizer.json": self.tokenizer.to_bytes(),
        }

    @classmethod
    def from_assets(cls, assets: Assets) -> Self:
        with stored_fields(assets.get("gpt.json", b""), "GPT's description", _FORMAT) as fields:
            tokenizer = Bpe.from_bytes(assets["tokenizer.json"])
            return cls(TransformerSpec(**fields["spec"]), fields["context"], tokenizer)
