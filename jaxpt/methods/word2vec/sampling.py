"""Random draws, and the two structures that word2vec derives from word counts."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpt.core.hashing import scramble


def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """32 bits per element: two rounds of MurmurHash3's mixer on its index, keyed by two uint32s.

    Every word of the corpus needs a draw, and on a CPU `jax.random` would take a tenth of a run.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for part in key:
        bits = scramble(bits ^ part)
    return bits


def uniform(bits: jax.Array) -> jax.Array:
    """Random bits as numbers in [0, 1)."""
    return (bits >> 8).astype(jnp.int32) * 2.0**-24


class AliasTable(NamedTuple):
    """Walker's alias method: pick a slot i; give i with chance `stay[i]`, or else `other[i]`."""

    stay: np.ndarray
    other: np.ndarray


def alias_table(weights: np.ndarray) -> AliasTable:
    stay = (weights * (len(weights) / weights.sum())).tolist()
    other = list(range(len(stay)))
    light = [i for i, share in enumerate(stay) if share < 1]
    heavy = [i for i, share in enumerate(stay) if share >= 1]
    while light and heavy:
        slot, giver = light.pop(), heavy[-1]
        other[slot] = giver
        stay[giver] -= 1 - stay[slot]
        if stay[giver] < 1:
            light.append(heavy.pop())
    return AliasTable(np.array(stay, np.float32), np.array(other, np.int32))


class HuffmanPaths(NamedTuple):
    """Each word's way up to the root. A turn is 2 * inner node + the bit of the word's code."""

    turns: np.ndarray  # (words, longest path)
    lengths: np.ndarray  # (words,)


def huffman_paths(counts: np.ndarray) -> HuffmanPaths:
    """Builds the tree. Its inner nodes are numbered from the root, 0, to len(counts) - 2."""
    words = len(counts)
    order = np.argsort(counts, kind="stable")
    # Leaves and inner nodes each form a queue of rising weight.
    weights = counts[order].tolist() + [np.inf] * words
    parents = np.full(2 * words - 1, -1)
    bits = np.zeros(2 * words - 1, np.int64)
    leaf, inner = 0, words
    for node in range(words, 2 * words - 1):
        total = 0
        for bit in (0, 1):
            if leaf < words and weights[leaf] <= weights[inner]:
                child, leaf = leaf, leaf + 1
            else:
                child, inner = inner, inner + 1
            parents[child], bits[child] = node, bit
            total += weights[child]
        weights[node] = total

    root = 2 * words - 2
    nodes, levels = np.argsort(order), []
    while (below := nodes != root).any():
        levels.append(np.where(below, 2 * (root - parents[nodes]) + bits[nodes], -1))
        nodes = np.where(below, parents[nodes], root)
    turns = np.stack(levels, axis=1, dtype=np.int32)
    return HuffmanPaths(turns, (turns >= 0).sum(axis=1, dtype=np.int32))
