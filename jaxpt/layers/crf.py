"""A linear-chain conditional random field (Lafferty, McCallum and Pereira, 2001).

    score(y) = Σₜ emissions[t, yₜ] + Σₜ transitions[yₜ₋₁, yₜ]
    log P(y) = score(y) - log Σ exp score(y'), over all paths y'

Emissions are (batch, time, tags), and a row is read up to its length. Transitions are
(tags + 1, tags + 1): the last tag is the boundary, where every path starts and ends.
"""

import jax
import jax.numpy as jnp

FORBIDDEN = -1e4  # a score that leaves no probability, and keeps gradients finite


def path_scores(
    emissions: jax.Array, transitions: jax.Array, lengths: jax.Array, paths: jax.Array
) -> jax.Array:
    _, time, boundary = emissions.shape
    live = jnp.arange(time) < lengths[:, None]
    emitted = jnp.take_along_axis(emissions, paths[..., None], -1)[..., 0]
    closed = jnp.pad(jnp.where(live, paths, boundary), [(0, 0), (1, 1)], constant_values=boundary)
    moved = transitions[closed[:, :-1], closed[:, 1:]]
    return emitted.sum(1, where=live) + moved.sum(1, where=jnp.arange(time + 1) <= lengths[:, None])


def log_partition(emissions: jax.Array, transitions: jax.Array, lengths: jax.Array) -> jax.Array:
    """log Σ exp score(y) over all paths, by the forward algorithm."""

    def extend(totals: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        emitted, live = step
        extended = jax.nn.logsumexp(totals[:, :, None] + transitions, axis=1) + emitted
        return jnp.where(live, extended, totals), None

    totals, _ = jax.lax.scan(extend, *_start_and_steps(emissions, lengths))
    return jax.nn.logsumexp(totals + transitions[:, -1], axis=1)


def log_likelihoods(
    emissions: jax.Array, transitions: jax.Array, lengths: jax.Array, paths: jax.Array
) -> jax.Array:
    chain = emissions, transitions, lengths
    return path_scores(*chain, paths) - log_partition(*chain)


def viterbi(emissions: jax.Array, transitions: jax.Array, lengths: jax.Array) -> jax.Array:
    """The paths with the highest scores, as (batch, time). Past its length, a row means nothing."""

    def extend(best: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emitted, live = step
        candidates = best[:, :, None] + transitions
        origins = jnp.where(live, candidates.argmax(1), jnp.arange(len(transitions)))
        return jnp.where(live, candidates.max(1) + emitted, best), origins

    def retrace(tags: jax.Array, origins: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.take_along_axis(origins, tags[:, None], 1)[:, 0], tags

    best, origins = jax.lax.scan(extend, *_start_and_steps(emissions, lengths))
    last = (best + transitions[:, -1]).argmax(1)
    return jax.lax.scan(retrace, last, origins, reverse=True)[1].T


def _start_and_steps(
    emissions: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Paths start at the boundary, which no position emits."""
    batch, time, tags = emissions.shape
    start = jnp.full((batch, tags + 1), FORBIDDEN, emissions.dtype).at[:, -1].set(0)
    emitted = jnp.pad(emissions, [(0, 0), (0, 0), (0, 1)], constant_values=FORBIDDEN)
    live = jnp.arange(time)[:, None] < lengths
    return start, (emitted.swapaxes(0, 1), live[..., None])
