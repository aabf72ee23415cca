"""Beam search over any model that can take one step from a cache.

    score(y) = log P(y) / ((5 + |y|) / 6) ^ length_penalty

The penalty is that of Wu et al. (2016), "Google's Neural Machine Translation System". The length
|y| counts the end token.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxpt.utils.errors import UserError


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


# (cache, each row's last token, the number of steps so far) to (next-token logits, cache)
Step = Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, Any]]


class Best(NamedTuple):
    """The best sequence of each example."""

    tokens: jax.Array  # (batch, steps); the end token, if it came, follows the first `lengths`
    lengths: jax.Array
    scores: jax.Array


class _Search(NamedTuple):
    position: jax.Array
    cache: Any
    last: jax.Array  # (batch, beams)
    tokens: jax.Array  # (batch, beams, steps)
    totals: jax.Array  # (batch, beams) log-probabilities; -inf where a beam is closed
    best: Best


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """A search's settings, which can be a static argument of `jax.jit`. One beam is greedy."""

    beams: int = 4
    length_penalty: float = 0.6

    def __post_init__(self) -> None:
        if self.beams < 1:
            raise UserError(f"beams must be at least 1, not {self.beams}.")
        if not 0 <= self.length_penalty < math.inf:
            raise UserError(f"length_penalty must be 0 or more, not {self.length_penalty}.")

    def spread(self, tree: Any) -> Any:
        """Arrays with one entry per example, as the rows that a step sees: one per beam."""
        return jax.tree.map(lambda array: jnp.repeat(array, self.beams, 0), tree)

    def __call__(
        self,
        step: Step,
        cache: Any,
        first: jax.Array,
        *,
        end: ArrayLike,
        steps: int,
        limits: ArrayLike | None = None,
    ) -> Best:
        """Continues each of the (batch,) tokens `first`, until a token in `end` or its limit.

        Every array of `cache` has one row per example; the search spreads and reorders them. What
        never changes, such as an encoder's states, belongs in the closure of `step`, through
        `spread`. `limits` gives each example's most tokens, `steps` at most.
        """
        batch, beams = len(first), self.beams
        limit = jnp.broadcast_to(jnp.minimum(steps, steps if limits is None else limits), batch)
        examples = jnp.arange(batch)

        def advance(search: _Search) -> _Search:
            position = search.position
            logits, cache = step(search.cache, search.last.reshape(-1), position)
            following = jax.nn.log_softmax(logits.astype(jnp.float32)).reshape(batch, beams, -1)
            candidates = search.totals[..., None] + following
            totals, chosen = jax.lax.top_k(candidates.reshape(batch, -1), beams)
            parents, last = jnp.divmod(chosen, logits.shape[-1])
            tokens = search.tokens[examples[:, None], parents].at[:, :, position].set(last)
            if beams > 1:
                rows = (examples[:, None] * beams + parents).reshape(-1)
                cache = jax.tree.map(lambda x: jnp.take(x, rows, 0, mode="clip"), cache)

            ended = (last[..., None] == jnp.ravel(jnp.asarray(end))).any(-1)
            closed = ended | (position + 1 >= limit[:, None])
            scores = jnp.where(closed, totals / self._penalty(position + 1), -jnp.inf)
            winner = examples, scores.argmax(-1)
            better = scores[winner] > search.best.scores
            best = Best(
                jnp.where(better[:, None], tokens[winner], search.best.tokens),
                jnp.where(better, position + 1 - ended[winner], search.best.lengths),
                jnp.where(better, scores[winner], search.best.scores),
            )
            # A total only falls, so a beam can at best keep it until the limit.
            hopeless = totals / self._penalty(limit)[:, None] <= best.scores[:, None]
            totals = jnp.where(closed | hopeless, -jnp.inf, totals)
            return _Search(position + 1, cache, last, tokens, totals, best)

        start = _Search(
            position=jnp.int32(0),
            cache=self.spread(cache),
            last=jnp.repeat(jnp.asarray(first, jnp.int32)[:, None], beams, 1),
            tokens=jnp.zeros((batch, beams, max(steps, 1)), jnp.int32),
            totals=jnp.where((jnp.arange(beams) == 0) & (limit[:, None] > 0), 0.0, -jnp.inf),
            best=Best(
                jnp.zeros((batch, max(steps, 1)), jnp.int32),
                jnp.zeros(batch, jnp.int32),
                jnp.full(batch, -jnp.inf),
            ),
        )
        return jax.lax.while_loop(lambda s: (s.totals > -jnp.inf).any(), advance, start).best

    def _penalty(self, length: jax.Array) -> jax.Array:
        return ((5 + length) / 6) ** self.length_penalty


def check_generation(max_new_tokens: int, sampler: Sampler, search: BeamSearch) -> None:
    if max_new_tokens < 0:
        raise UserError(f"max_new_tokens cannot be negative, as {max_new_tokens} is.")
    if search.beams > 1 and sampler.temperature:
        raise UserError("Beam search does not sample. Leave out temperature, top_k and top_p.")
