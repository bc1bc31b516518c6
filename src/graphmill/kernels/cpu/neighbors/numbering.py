"""Numbering rows that are a node and a *tag*, such as a time. Rows of different tags never merge."""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, kernel


def relabel_tagged(
    targets: Array, target_tags: Array, offsets: Array, row_tags: Array, neighbors: Array, tags: int
) -> tuple[Array, Array, Array]:
    """(sources, their tags, positions), as `sampling.relabel`. `neighbors[offsets[i]:offsets[i + 1]]` have the tag
    `row_tags[i]`. Tags are int32 below `tags`. After the targets, the sources come in the order of their tags."""
    room = len(targets) + len(neighbors)
    sources, source_tags = buffers.empty((room,), neighbors.dtype), buffers.empty((room,), np.int32)
    positions = buffers.empty(neighbors.shape, neighbors.dtype)
    sources[: len(targets)], source_tags[: len(targets)] = targets, target_tags
    groups = *_group(frozen(target_tags), tags), *_group(frozen(row_tags), tags)
    count = _relabel(*groups, frozen(offsets), frozen(neighbors), sources, source_tags, positions)
    return sources[:count], source_tags[:count], positions


@kernel
def _group(tags: Array, count: int) -> tuple[Array, Array]:
    """The rows of tag t are `rows[starts[t]:starts[t + 1]]`."""
    starts, rows = np.zeros(count + 2, np.int64), np.empty(len(tags), np.int64)
    for tag in tags:
        starts[tag + 2] += 1
    for tag in range(2, len(starts)):
        starts[tag] += starts[tag - 1]
    for row in range(len(tags)):
        rows[starts[tags[row] + 1]] = row
        starts[tags[row] + 1] += 1
    return starts, rows


@kernel
def _relabel(
    target_starts: Array,
    target_rows: Array,
    starts: Array,
    rows: Array,
    offsets: Array,
    neighbors: Array,
    sources: Array,
    source_tags: Array,
    positions: Array,
) -> int:
    """One tag at a time, so that its hash table is small and stays in the cache."""
    count, slots, multiplier = len(target_rows), np.empty(0, np.int64), np.uint64(0x9E3779B97F4A7C15)
    for tag in range(len(starts) - 2):
        size = target_starts[tag + 1] - target_starts[tag]
        for at in range(starts[tag], starts[tag + 1]):
            size += offsets[rows[at] + 1] - offsets[rows[at]]
        bits = 2
        while 1 << bits < (8 if size < 1 << 13 else 2) * size:
            bits += 1
        if len(slots) < 1 << bits:
            slots = np.empty(1 << bits, np.int64)
        slots[: 1 << bits] = -1
        shift, mask, one = np.uint64(64 - bits), np.uint64((1 << bits) - 1), np.uint64(1)
        for at in range(target_starts[tag + 1] - 1, target_starts[tag] - 1, -1):  # A repeat is known by its first row.
            node = sources[target_rows[at]]
            slot = np.uint64(node) * multiplier >> shift
            while slots[slot] >= 0 and sources[slots[slot]] != node:
                slot = slot + one & mask
            slots[slot] = target_rows[at]
        for at in range(starts[tag], starts[tag + 1]):
            for entry in range(np.uint64(offsets[rows[at]]), np.uint64(offsets[rows[at] + 1])):
                node = neighbors[entry]
                slot = np.uint64(node) * multiplier >> shift
                while slots[slot] >= 0 and sources[np.uint64(slots[slot])] != node:
                    slot = slot + one & mask
                if slots[slot] < 0:
                    slots[slot], sources[np.uint64(count)], source_tags[np.uint64(count)] = count, node, tag
                    count += 1
                positions[entry] = slots[slot]
    return count
