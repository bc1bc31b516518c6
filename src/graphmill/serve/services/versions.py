"""What a run's version is called."""

from collections.abc import Mapping

import numpy as np
import xxhash

from graphmill.kernels.cpu.jit import Array


def run_version(weights: Mapping[str, Array], store_digest: str = "") -> str:
    """A digest of all that decides the answers, so that servers of the same model agree on it."""
    digest = xxhash.xxh3_64(store_digest.encode())
    for name, array in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
