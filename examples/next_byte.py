"""A method in one file: predict each byte from the few before it (Bengio et al., 2003).

jaxpt train examples/next_byte.py --workdir runs/bytes data.train=book.txt
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

import jaxpt


def get_config() -> ConfigDict:
    config = jaxpt.base_config("next_byte.py:NextByte")
    config.model.update(dim=32, context=4)
    config.train.update(batch_size=256, steps=2000)
    config.optimizer.learning_rate = 3e-3
    return config


class Network(nnx.Module):
    def __init__(self, dim: int, context: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(256, dim, rngs=rngs)
        self.hidden = nnx.Linear(context * dim, 4 * dim, rngs=rngs)
        self.output = nnx.Linear(4 * dim, 256, rngs=rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """From (..., context) bytes, the state that predicts the next."""
        return jax.nn.tanh(self.hidden(self.embed(ids).reshape(*ids.shape[:-1], -1)))


class Snippets(jaxpt.Dataset):
    def __init__(self, config: ConfigDict, corpus: jaxpt.Corpus) -> None:
        super().__init__(config)
        text = "".join(corpus.texts())
        data = np.frombuffer(text.encode(), np.uint8)
        self.snippets = np.lib.stride_tricks.sliding_window_view(data, config.model.context + 1)
        self.examples = len(self.snippets)

    def batch(self, step: int, rows: range) -> dict[str, np.ndarray]:
        random = np.random.default_rng([self.config.seed, step])
        chosen = random.integers(self.examples, size=self.batch_size(step))[rows]
        return {"bytes": self.snippets[chosen].astype(np.int32)}


class NextByte(jaxpt.EncoderMethod):
    def dataset(self) -> Snippets:
        return Snippets(self.config, self.corpora.train)

    def build(self, rngs: nnx.Rngs) -> Network:
        return Network(self.config.model.dim, self.config.model.context, rngs)

    def loss(self, model: Network, batch: Mapping[str, Any], context: Any) -> dict[str, jaxpt.Term]:
        logits, targets = model.output(model(batch["bytes"][:, :-1])), batch["bytes"][:, -1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return {
            "next_byte": jaxpt.Term(losses.sum(), len(targets)),
            "accuracy": jaxpt.Term((logits.argmax(-1) == targets).sum(), len(targets), weight=0),
        }

    # These two make it an encoder, for the tasks and the tables.

    def word_ids(self, word: str) -> bytes:
        return f" {word}".encode(errors="replace")

    def states(self, model: Network, ids: jax.Array, lengths: Any, keys: Any) -> list[jax.Array]:
        context, positions = self.config.model.context, ids.shape[1]
        padded = jnp.pad(ids, [(0, 0), (context - 1, 0)], constant_values=ord(" "))
        return [model(jnp.stack([padded[:, i : i + positions] for i in range(context)], -1))]
