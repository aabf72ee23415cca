"""Cheap random bits, for masks and draws that are needed once per element."""

import jax
import numpy as np


def scramble(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser on uint32: every input bit affects every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
