"""Scaled dot-product attention: softmax(q kᵀ / √d) v (Vaswani et al., 2017).

Queries, keys and values are (batch, length, heads, head size).
"""

import jax
import jax.numpy as jnp

from jaxpt.layers.attention_kernels import (
    cudnn_attend,
    cudnn_can_run,
    splash_attend,
    splash_can_run,
)
from jaxpt.layers.basic import Keys, dropout


def masked_softmax(scores: jax.Array, visible: jax.Array) -> jax.Array:
    """A query that sees nothing, as one in the padding may, still gets finite weights."""
    return jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))


def causal_mask(distances: jax.Array, window: int | None) -> jax.Array:
    """Whether a causal query sees a key so many places before it. A window counts the query."""
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)


def attention_weights(
    query: jax.Array,
    key: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    """(batch, heads, queries, keys), in float32."""
    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key, preferred_element_type=jnp.float32
    )
    places, visible = jnp.arange(key.shape[1]), jnp.array(True)
    if causal:
        visible = causal_mask(jnp.arange(query.shape[1])[:, None] - places, window)
    if lengths is not None:
        visible &= places < lengths[:, None, None, None]
    return masked_softmax(scores, visible)


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    window: int | None = None,
    dropout_rate: float = 0.0,
    keys: Keys = None,
) -> jax.Array:
    """`lengths` gives the real keys of each example. `window` narrows causal attention."""
    dropping = keys is not None and dropout_rate > 0  # neither kernel has dropout
    may_fuse = not dropping and query.shape == value.shape
    if may_fuse and splash_can_run(query):
        return splash_attend(query, key, value, causal=causal, lengths=lengths, window=window)
    if may_fuse and cudnn_can_run(query):
        return cudnn_attend(query, key, value, causal=causal, lengths=lengths, window=window)
    weights = attention_weights(query, key, causal=causal, lengths=lengths, window=window)
    weights = dropout(weights.astype(value.dtype), dropout_rate, keys)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)
