"""Greedy choice, and sampling with a temperature, top-k and top-p."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxpt.core.errors import UserError


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top_k must be at least 1, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def __call__(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
        """One token for each row of (batch, vocabulary) logits, given one key for each."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits / self.temperature
        if self.top_k is not None:
            lowest = jax.lax.top_k(logits, min(self.top_k, logits.shape[-1]))[0][:, -1:]
            logits = jnp.where(logits >= lowest, logits, -jnp.inf)
        if self.top_p is not None:
            ranked = jnp.sort(logits, descending=True)
            probabilities = jax.nn.softmax(ranked)
            needed = probabilities.cumsum(-1) - probabilities < self.top_p
            lowest = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= lowest, logits, -jnp.inf)
        return jax.vmap(jax.random.categorical)(keys, logits)


def make_sampler(temperature: float | None, top_k: int | None, top_p: float | None) -> Sampler:
    """Without a temperature: greedy, unless top-k or top-p asks for sampling."""
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    return Sampler(temperature, top_k, top_p)
