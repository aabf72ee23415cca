"""The cross-entropy of an output layer, fused with the layer so that whole logits never exist.

    loss = Σ weight x (log Z - logits[target]),  Z = Σ exp(logits),  logits = table · state + bias
    z-loss = Σ weight x (log Z)²   (Chowdhery et al., 2022)

Positions are taken a block at a time. While a block's logits exist, weight x (softmax - one-hot)
gives the gradients of its states and of the table. So this takes the plain formula's three matrix
products, and keeps nothing for the backward pass but those gradients.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpt.layers import cpu_kernels
from jaxpt.layers.basic import TokenEmbedding
from jaxpt.layers.cpu_product import product, summed_outer
from jaxpt.optimizers.mup import times
from jaxpt.sharding import constrain, current_shard_count, platform

# The logits of one block on one device. Every block adds to the whole table's gradient, so it needs
# enough positions to pay for that.
_CPU_LOGITS, _ACCELERATOR_LOGITS, _MIN_POSITIONS = 2**21, 2**28, 512
_SAFE_EXPONENT = 50  # float32 holds any vocabulary's sum of such powers of e


class OutputLayer(NamedTuple):
    """A linear map to logits. Rows past `vocab_size` are padding, and get no probability."""

    table: jax.Array  # (rows, dim)
    bias: jax.Array | None = None
    vocab_size: int | None = None
    soft_cap: float | None = None  # logits become cap x tanh(logits / cap)


Head = tuple[OutputLayer, jax.Array]  # an output layer, and the states that it reads


def tied_head(tokens: Any, states: jax.Array, bias: jax.Array | None = None) -> Head | None:
    """An embedding's `logits` as an output layer. None if it computes them in a way of its own."""
    if getattr(tokens.logits, "__func__", None) is not TokenEmbedding.logits:
        return None
    layer = OutputLayer(tokens.embedding[...], bias, tokens.vocab_size)
    return layer, times(states, tokens.logit_scale)


class _Layout(NamedTuple):
    vocab_size: int
    soft_cap: float | None
    examples: str  # the logical axes that shard the positions and the logits
    tokens: str


def loss_and_hits(
    layer: OutputLayer, states: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Weighted sums over (batch, ..., dim) states: of the losses, and of the argmax's hits."""
    return fused_sums(layer, states, targets, weights, None)[:2]


def fused_sums(
    layer: OutputLayer,
    states: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    z_weight: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """`loss_and_hits` and, given its weight, the z-loss.

    A gradient of its own would double the products. So the z-loss has none, and the loss has that
    of `loss + z_weight x z-loss`: the objective must give the loss a weight of 1.
    """
    rows, dim = layer.table.shape
    examples, tokens = "batch", "vocab"
    if current_shard_count("embed") > 1 and rows % current_shard_count("outputs") == 0:
        # This avoids all-gathering the table under FSDP: each device scores its own rows.
        examples, tokens = "replica", "outputs"
    shards = current_shard_count(examples)
    groups = shards if len(states) % shards == 0 else 1
    logits = _CPU_LOGITS if platform() == "cpu" else _ACCELERATOR_LOGITS
    positions = targets.size // groups
    per_block = max(logits * current_shard_count(tokens) // rows, _MIN_POSITIONS)
    blocks = max(-(-positions // per_block), 1)
    # A count that leaves no remainder spares a padded copy of the states.
    blocks = next((n for n in range(blocks, 2 * blocks) if positions % n == 0), blocks)

    def in_blocks(array: jax.Array, *tail: int) -> jax.Array:
        """(blocks, groups, positions, ...), where a group is one device's examples."""
        spare = [(0, 0), (0, -positions % blocks), *[(0, 0)] * len(tail)]
        padded = jnp.pad(array.reshape(groups, positions, *tail), spare)
        size = padded.shape[1] // blocks
        return constrain(padded.reshape(groups, blocks, size, *tail).swapaxes(0, 1), None, examples)

    layout = _Layout(layer.vocab_size or rows, layer.soft_cap, examples, tokens)
    arrays = in_blocks(states, dim), in_blocks(targets), in_blocks(weights.astype(jnp.float32))
    return _fused(layout, layer.table, layer.bias, z_weight, *arrays)


def z_loss(logits: jax.Array, weights: jax.Array) -> jax.Array:
    """The z-loss of whole logits, with its own gradient."""
    squares = jnp.square(jax.nn.logsumexp(logits.astype(jnp.float32), -1))
    return (squares * weights).sum(where=weights != 0)


def _capped(scores: jax.Array, cap: float | None) -> tuple[jax.Array, Any]:
    """The logits, and their slope by the scores."""
    if not cap:
        return scores, 1.0
    squashed = jnp.tanh(scores / cap)
    return cap * squashed, 1 - jnp.square(squashed)


def _block(
    layout: _Layout,
    table_VD: jax.Array,
    bias_V: jax.Array | None,
    z_weight: jax.Array | None,
    states_GND: jax.Array,
    targets_GN: jax.Array,
    weights_GN: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array]:
    """Each position's loss, hit and z-loss, and the gradient of the weighted losses by the scores.

    A `where` on a whole block would have its constant moved out of the loop, as a whole block.
    """
    cap, ids_V, targets_GN1 = layout.soft_cap, jnp.arange(len(table_VD)), targets_GN[..., None]
    products_GNV = cpu_kernels.scores(states_GND, table_VD)
    products_GNV = constrain(products_GNV, layout.examples, None, layout.tokens)

    def biased(products_GNV: jax.Array) -> jax.Array:
        return products_GNV.astype(jnp.float32) + (0 if bias_V is None else bias_V)

    def masked(x_GNV: jax.Array) -> jax.Array:
        is_padded = layout.vocab_size < len(ids_V)
        return x_GNV + (jnp.where(ids_V < layout.vocab_size, 0, -jnp.inf) if is_padded else 0)

    scores_GNV = biased(products_GNV)
    # A mask, unlike a gather, fuses with the sums and works on a sharded vocabulary.
    own_GN1 = ((ids_V == targets_GN1) * products_GNV).sum(-1, jnp.float32, keepdims=True)
    own_GN1 += 0 if bias_V is None else bias_V[targets_GN1]
    is_tied_GNV = (scores_GNV == own_GN1) & (ids_V < targets_GN1)  # argmax takes the first
    hits_GN = ~((masked(scores_GNV) > own_GN1) | is_tied_GNV).any(-1)
    logits_GNV, slope_GNV = _capped(scores_GNV, cap)
    if cap and cap <= _SAFE_EXPONENT:  # spares a pass for the maximum
        normaliser_GN = jnp.log(jnp.exp(masked(logits_GNV)).sum(-1))
    else:
        normaliser_GN = jax.nn.logsumexp(masked(logits_GNV), -1)
    if cap and platform() == "gpu":  # or XLA would store the tanh, in float32
        logits_GNV, slope_GNV = _capped(biased(jax.lax.optimization_barrier(products_GNV)), cap)
    softmax_GNV, z_GN = jnp.exp(masked(logits_GNV) - normaliser_GN[..., None]), None
    if z_weight is not None:  # the gradient of (log Z)² is 2 log Z x softmax
        softmax_GNV *= 1 + 2 * z_weight * normaliser_GN[..., None]
        z_GN = jnp.square(normaliser_GN)
    errors_GNV = softmax_GNV - (ids_V == targets_GN1)
    gradient_GNV = (errors_GNV * slope_GNV * weights_GN[..., None]).astype(states_GND.dtype)
    return normaliser_GN - _capped(own_GN1[..., 0], cap)[0], hits_GN, z_GN, gradient_GNV


def _through_the_product(
    gradient_GNV: jax.Array, states_GND: jax.Array, table_VD: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From the gradient by the logits, each group's by the table, and that by the states."""
    if cpu_kernels.applies(states_GND) and states_GND.dtype == jnp.float32:
        by_table_VD = summed_outer(gradient_GNV[0], states_GND[0])
        return by_table_VD[None], product(gradient_GNV[0], table_VD)[None]
    by_table_GVD = jnp.einsum(
        "gnv,gnd->gvd", gradient_GNV, states_GND, preferred_element_type=jnp.float32
    )
    return by_table_GVD, jnp.einsum("gnv,vd->gnd", gradient_GNV, table_VD)


def _scan(
    layout: _Layout, table: jax.Array, bias: jax.Array | None, z_weight: Any, *blocks: jax.Array
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The three sums, and the loss's gradients by the table, bias, states and weights."""
    states, _, weights = blocks
    table_VD = constrain(table.astype(states.dtype), layout.tokens)

    def add_block(sums: Any, block: tuple[jax.Array, ...]) -> tuple[Any, Any]:
        losses, hits, z, gradient_GNV = _block(layout, table_VD, bias, z_weight, *block)
        by_table_GVD, by_states_GND = _through_the_product(gradient_GNV, block[0], table_VD)
        # Each group keeps its own sums, so that devices exchange them once and not in every block.
        more = by_table_GVD, gradient_GNV.sum(1, dtype=jnp.float32)
        sums = tuple(
            constrain(total + one, layout.examples, layout.tokens)
            for total, one in zip(sums, more, strict=True)
        )
        return sums, (losses, hits, z, by_states_GND)

    shape = (states.shape[1], *table.shape)
    sums, (losses, hits, z, by_states) = jax.lax.scan(
        add_block, (jnp.zeros(shape), jnp.zeros(shape[:2])), blocks, unroll=len(states) == 1
    )
    losses = jnp.where(weights != 0, losses, 0)
    totals = (losses * weights).sum(), (hits * weights).sum()
    if z is not None:
        z = jnp.where(weights != 0, z, 0)
        losses, z = losses + z_weight * z, (z * weights).sum()
    return (*totals, z), (sums[0].sum(0), sums[1].sum(0), by_states, losses)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(layout: _Layout, *arrays: Any) -> Any:
    return _scan(layout, *arrays)[0]  # the compiler drops the gradients


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(layout: _Layout, arrays: Any, tangents: Any) -> Any:
    """A rule for forward mode, unlike one for reverse mode, serves both."""
    totals, gradients = _scan(layout, *arrays)
    table, bias, _, states, _, weights = tangents
    change = jnp.zeros(())
    for gradient, tangent in zip(gradients, (table, bias, states, weights), strict=True):
        if tangent is not None and not isinstance(tangent, jax.custom_derivatives.SymbolicZero):
            change += (gradient.astype(jnp.float32) * tangent).sum()
    return totals, (change, *jax.tree.map(jnp.zeros_like, totals[1:]))
