"""The order of examples, as a function of the seed and the step, in constant memory."""

import numpy as np

_ROUNDS = 6


def permute(indices: np.ndarray, size: int, *seed: int) -> np.ndarray:
    """Where a seeded permutation of `range(size)` sends each index.

    A Feistel network permutes the next power of four, and is applied again to what lands outside.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 1)
    mask = (1 << half) - 1
    round_keys = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64)
    result = np.array(indices, np.uint64, ndmin=1)
    outside = np.ones(result.shape, bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        for key in round_keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> 32) & mask
        result[outside] = left << half | right
        outside = result >= size
    return result.astype(np.int64)


def shuffled_examples(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The examples at some positions of an endless stream of epochs, each in a new order."""
    epochs, places = np.divmod(positions, size)
    examples = np.empty_like(places)
    for epoch in np.unique(epochs):
        examples[epochs == epoch] = permute(places[epochs == epoch], size, seed, 1 + int(epoch))
    return examples
