"""Fused attention, which never holds a whole matrix of scores: cuDNN on GPUs, splash on TPUs.

Splash skips the blocks that a causal or banded mask hides. The compiler cannot partition it, so
each device runs it on its own examples and heads, under `shard_map`.
"""

import jax
import jax.numpy as jnp

from jaxpt.sharding import partition, platform

_BLOCKS = (512, 256, 128)  # positions; the largest that divides the length is used
_HEAD_SIZE_MULTIPLE = 8


def cudnn_can_run(query: jax.Array) -> bool:
    _, length, _, head_size = query.shape
    return (
        platform() == "gpu"
        and float(getattr(jax.devices()[0], "compute_capability", 0)) >= 8
        and query.dtype == jnp.bfloat16
        and head_size % 8 == 0
        and head_size <= 128
        and length % 2 == 0
    )


def cudnn_attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        is_causal=causal,
        key_value_seq_lengths=lengths,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )


def splash_can_run(query: jax.Array) -> bool:
    _, length, _, head_size = query.shape
    return (
        platform() == "tpu"
        and query.dtype == jnp.bfloat16
        and length % _BLOCKS[-1] == 0
        and head_size % _HEAD_SIZE_MULTIPLE == 0
    )


def splash_attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    causal: bool,
    lengths: jax.Array | None = None,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """As `attend`, for arrays of one shape. `interpret` runs the kernel's code on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    length = query.shape[1]
    mask: splash.Mask = splash.FullMask((length, length))
    if causal:
        mask = splash.LocalMask((length, length), (window and window - 1, 0), offset=0)
    block = next(size for size in _BLOCKS if length % size == 0)
    blocks = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )

    def on_one_device(arrays: tuple[jax.Array, ...], lengths: jax.Array | None) -> jax.Array:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * arrays[0].shape[2]),
            block_sizes=blocks,
            interpret=interpret,
        )
        segments = None
        if lengths is not None:
            # Every query, one in the padding too, sees the real keys, and only those.
            is_padding = (jnp.arange(length) >= lengths[:, None]).astype(jnp.int32)
            segments = splash.SegmentIds(jnp.zeros_like(is_padding), is_padding)
        heads_first = (array.swapaxes(1, 2) for array in arrays)
        return jax.vmap(kernel)(*heads_first, segments).swapaxes(1, 2)

    arrays = (query * query.shape[-1] ** -0.5, key, value)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return on_one_device(arrays, lengths)
    spec = partition(mesh, query.shape, ("batch", None, "heads", None))
    in_specs = (spec, partition(mesh, query.shape, ("batch",)))
    return jax.shard_map(on_one_device, in_specs=in_specs, out_specs=spec, check_vma=False)(
        arrays, lengths
    )
