"""Tables of bfloat16, the upper half of a float32. They have its range, so no value needs a scale.

NumPy has no such type, so the tables are of uint16.
"""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, kernel

STORED = np.uint16


def round_in_place(rows: Array) -> None:
    """Each float32 to the nearest number that bfloat16 has."""
    bits = rows.view(np.uint32)
    bits += np.uint32(1 << 15)
    bits &= np.uint32(0xFFFF0000)


def round_into(out: Array, rows: Array) -> None:
    """`out[...] = rows`, for a table of either type."""
    if out.dtype == rows.dtype:
        out[...] = rows
    elif out.flags.c_contiguous:
        _round(np.ascontiguousarray(rows).reshape(-1).view(np.uint32), out.reshape(-1))
    else:
        out[...] = narrowed(rows)


def narrowed(rows: Array) -> Array:
    round_into(out := buffers.empty(rows.shape, STORED), rows)
    return out


def widened(rows: Array) -> Array:
    """As float32, which they may be already."""
    if rows.dtype != STORED:
        return rows
    wide = buffers.empty(rows.shape)
    np.left_shift(rows, 16, out=wide.view(np.uint32), dtype=np.uint32)
    return wide


@kernel
def _round(bits: Array, out: Array) -> None:
    for at in range(len(out)):
        out[at] = np.uint32(bits[at] + np.uint32(1 << 15)) >> np.uint32(16)
