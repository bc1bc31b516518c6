"""Randomness as a function: a draw is a hash of its coordinates, so no generator has state to share or save."""

import numpy as np

from graphmill.kernels.cpu.jit import inline

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BITS = (1 << 64) - 1


def derive_key(*coordinates: int) -> np.uint64:
    """The key of a stream of draws, such as (seed, step, hop, edge type). It equals nested calls of `mix`."""
    key = 0
    for coordinate in coordinates:
        key = (key + (int(coordinate) + 1) * _GOLDEN) & _BITS
        key = ((key ^ key >> 30) * _FIRST) & _BITS
        key = ((key ^ key >> 27) * _SECOND) & _BITS
        key ^= key >> 31
    return np.uint64(key)


@inline
def mix(key: np.uint64, counter: int) -> np.uint64:
    """Draw number `counter` of the stream `key`: 64 bits, by SplitMix64."""
    bits = key + (np.uint64(counter) + np.uint64(1)) * np.uint64(_GOLDEN)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(_FIRST)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(_SECOND)
    return bits ^ (bits >> np.uint64(31))


@inline
def unit(bits: np.uint64) -> np.float64:
    """Uniform in [0, 1)."""
    return np.float64(np.int64(bits >> np.uint64(11))) * 2.0**-53


@inline
def below(bits: np.uint64, bound: int) -> np.int64:
    """Uniform in `range(bound)`."""
    return np.int64(unit(bits) * bound)
