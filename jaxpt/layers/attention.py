"""Scaled dot-product attention: softmax(q kᵀ / √d) v (Vaswani et al., 2017).

Queries, keys and values are (batch, length, heads, head size).
"""

import jax
import jax.numpy as jnp

from jaxpt.layers.dropout import Keys, dropout


def _cudnn_can_run(query: jax.Array) -> bool:
    _, length, _, head_size = query.shape
    return (
        jax.default_backend() == "gpu"
        and float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8
        and query.dtype == jnp.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and length % 2 == 0
    )


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    dropout_rate: float = 0.0,
    keys: Keys = None,
) -> jax.Array:
    """`lengths` gives the real keys of each example; the rest are padding."""
    dropping = keys is not None and dropout_rate > 0  # JAX's public cuDNN call has no dropout
    if not dropping and _cudnn_can_run(query):
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            is_causal=causal,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )

    scores = jnp.einsum(
        "bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key, preferred_element_type=jnp.float32
    )
    hidden = jnp.finfo(jnp.float32).min
    if causal:
        scores = jnp.where(jnp.tri(query.shape[1], key.shape[1], dtype=bool), scores, hidden)
    if lengths is not None:
        scores = jnp.where(jnp.arange(key.shape[1]) < lengths[:, None, None, None], scores, hidden)
    weights = dropout(jax.nn.softmax(scores).astype(value.dtype), dropout_rate, keys)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)
