"""A new objective on BERT's network and batches: tell which tokens were replaced at random.

    loss = - mean over tokens of log P(whether it is the original | the corrupted text)

It is ELECTRA's (Clark, Luong, Le and Manning, 2020), without the network that chooses replacements.

jaxpt train examples/replaced_tokens.py --workdir runs/replaced data.train=sentences.txt
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

import jaxpt


def get_config() -> ConfigDict:
    config = jaxpt.load_config("bert:tiny-long")
    config.method = "replaced_tokens.py:ReplacedTokens"
    config.objective.update(mask_share=0.0, random_share=1.0, next_sentence=False)
    return config


class ReplacedTokens(jaxpt.Bert):
    def build(self, rngs: nnx.Rngs) -> Any:
        model: Any = super().build(rngs)
        model.detector = nnx.Linear(self.config.model.dim, 1, rngs=rngs)
        return model

    def loss(self, model: Any, batch: Mapping[str, Any], context: Any) -> dict[str, jaxpt.Term]:
        ids, lengths, positions = batch["ids"], batch["length"], batch["positions"]
        rows = jnp.arange(len(ids))[:, None]
        differs = batch["scored"] & (ids[rows, positions] != batch["targets"])
        replaced = jnp.zeros(ids.shape, bool).at[rows, positions].max(differs)

        states = model.encoder(ids, batch["segments"], lengths, context.keys)
        losses = optax.sigmoid_binary_cross_entropy(model.detector(states.top)[..., 0], replaced)
        real = jnp.arange(ids.shape[1]) < lengths[:, None]
        return {"replaced": jaxpt.Term(losses.sum(where=real), real.sum())}
