"""An objective of one's own: also predict the token after the next (Gloeckle et al., 2024).

    loss = - mean log P(token t + 1 | tokens up to t) - λ mean log P(token t + 2 | tokens up to t)

jaxpt train examples/two_tokens_ahead.py --workdir runs/ahead data.train=plays.txt
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from ml_collections import ConfigDict

import jaxpt


def get_config() -> ConfigDict:
    config = jaxpt.load_config("gpt2:tiny")
    config.method = TwoTokensAhead
    with config.unlocked():
        config.objective = ConfigDict({"ahead_weight": 0.3})
    # The loss has a second term, so compare runs by the first alone.
    config.checkpoint.best_metric = "valid/next_token"
    return config


def cross_entropy(logits: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), targets)
    return losses.sum(where=mask)


class TwoTokensAhead(jaxpt.Gpt):
    def build(self, rngs: nnx.Rngs) -> Any:
        model, dim = super().build(rngs), self.config.model.dim
        model.ahead = nnx.Linear(dim, dim, dtype=self.config.precision, rngs=rngs)
        return model

    def scalars(self) -> dict[str, float]:
        return {"ahead_weight": self.config["objective.ahead_weight"]}

    def loss(self, model: Any, batch: Mapping[str, Any], context: Any) -> dict[str, jaxpt.Term]:
        states, targets, mask = (
            model(batch["inputs"], context.keys),
            batch["targets"],
            batch["mask"],
        )
        next_token = cross_entropy(model.logits(states), targets, mask)
        ahead = cross_entropy(
            model.logits(model.ahead(states[:, :-1])), targets[:, 1:], mask[:, 1:]
        )
        return {
            "next_token": jaxpt.Term(next_token, mask.sum()),
            "ahead": jaxpt.Term(ahead, mask[:, 1:].sum(), context.scalars["ahead_weight"]),
        }
