"""Finding a node's row in a table that holds only some of the nodes, and moving rows between tables."""

from collections.abc import Callable

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, inline, kernel
from graphmill.kernels.cpu.simd import CACHE_LINE, LANES, load_first, prefetch, store_first
from graphmill.kernels.cpu.sparse import layout
from graphmill.support.threads import parallel_ranges

_GRAIN_FLOATS = 1 << 19
_LOOK_AHEAD = 12


class NodeIndex:
    """A set of node numbers, which gives each member its place among them in ascending order.

    A bit for each node and a running count for each 64 take a sixteenth of an array of places, and so stay in cache.
    """

    def __init__(self, count: int, *members: Array) -> None:
        """`members` are numbers below `count`, in any order and with any repeats. IndexError if one is not."""
        self._words = np.zeros((count // 64 + 1, 2), np.uint64)  # the bits, and how many are set before them
        if not all(_insert(frozen(np.ascontiguousarray(some)), count, self._words) for some in members):
            raise IndexError("a member is not the number of a node")
        self.size = int(_count(self._words))

    def merge(self, add_up: Callable[[Array], None]) -> None:
        """With sets that share no member. `add_up` replaces an array with the sum of each set's."""
        add_up(bits := self._words[:, 0].view(np.int64).copy())
        self._words[:, 0] = bits.view(np.uint64)
        self.size = int(_count(self._words))

    def members(self, dtype: np.dtype) -> Array:
        out = np.empty(self.size, dtype)
        _list(frozen(self._words), out)
        return out

    def find(self, nodes: Array) -> Array:
        """Each node's place, or -1 if it is no member."""
        out = buffers.empty(nodes.shape, nodes.dtype)
        _find(frozen(self._words), frozen(nodes), out)
        return out


def copy_rows(source: Array, source_rows: Array, target: Array, target_rows: Array) -> None:
    """target[target_rows] = source[source_rows], for float32 tables and rows that the caller has checked."""
    width, tables = source.shape[1], (layout(source), layout(target))
    rows = frozen(source_rows), frozen(target_rows)
    grain = max(1, _GRAIN_FLOATS // max(1, width))
    parallel_ranges(lambda start, stop: _copy_rows(rows, tables, width, start, stop), len(source_rows), grain)


def interleave_lists(offsets: Array, values: Array, peers: Array, counts: Array) -> Array:
    """`values` has the lists of one peer after another's, and `counts` how many values each gave. They come back in
    the order of `offsets`, whose list i is the next of `peers[i]`. The caller has checked that those agree."""
    as_integers = values.view(f"i{values.itemsize}")  # One compiled kernel serves floats too.
    out = buffers.empty(values.shape, as_integers.dtype)
    _interleave(frozen(offsets), frozen(as_integers), frozen(peers), np.cumsum(counts) - counts, out)
    return out.view(values.dtype)


@inline
def _ones(bits: np.uint64) -> np.uint64:
    """The compiler knows this sum for the processor's own instruction."""
    bits -= (bits >> np.uint64(1)) & np.uint64(0x5555555555555555)
    bits = (bits & np.uint64(0x3333333333333333)) + ((bits >> np.uint64(2)) & np.uint64(0x3333333333333333))
    bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (bits * np.uint64(0x0101010101010101)) >> np.uint64(56)


@kernel
def _insert(nodes: Array, count: int, words: Array) -> bool:
    for node in nodes:
        if not 0 <= node < count:
            return False
        words[np.uint64(node >> 6), 0] |= np.uint64(1) << np.uint64(node & 63)
    return True


@kernel
def _count(words: Array) -> np.uint64:
    total = np.uint64(0)
    for word in range(len(words)):
        words[word, 1] = total
        total += _ones(words[word, 0])
    return total


@kernel
def _list(words: Array, out: Array) -> None:
    for word in range(len(words)):
        bits, place = words[word, 0], np.int64(words[word, 1])
        while bits:
            rest = bits & (bits - np.uint64(1))
            out[place] = 64 * word + np.int64(_ones((bits ^ rest) - np.uint64(1)))
            bits, place = rest, place + 1


@kernel
def _find(words: Array, nodes: Array, out: Array) -> None:
    words_at, last = np.int64(words.ctypes.data), np.uint64(len(words) - 1)
    for at in range(len(nodes)):  # Without a branch, since whether a node is a member cannot be predicted.
        prefetch(words_at + 16 * (nodes[min(at + 4 * _LOOK_AHEAD, len(nodes) - 1)] >> 6))
        word, bit = np.uint64(nodes[at] >> 6), np.uint64(1) << np.uint64(nodes[at] & 63)
        bits, before = words[min(word, last), 0], words[min(word, last), 1]
        is_member = np.int64((word <= last) & ((bits & bit) != 0))
        out[at] = np.int64(before + _ones(bits & (bit - np.uint64(1)))) | (is_member - 1)


@kernel
def _interleave(offsets: Array, values: Array, peers: Array, next_places: Array, out: Array) -> None:
    row = 0
    while row < len(peers):  # A run of one peer's lists is one copy.
        first, peer = row, peers[row]
        while row < len(peers) and peers[row] == peer:
            row += 1
        start, place = offsets[first], next_places[peer]
        for at in range(offsets[row] - start):
            out[np.uint64(start + at)] = values[np.uint64(place + at)]
        next_places[peer] += offsets[row] - start


@kernel
def _copy_rows(
    rows: tuple[Array, Array], tables: tuple[tuple[int, int], tuple[int, int]], width: int, start: int, stop: int
) -> None:
    (source_rows, target_rows), ((source_at, source_row), (target_at, target_row)) = rows, tables
    for at in range(start, stop):
        soon = min(at + _LOOK_AHEAD, stop - 1)
        for line in range(0, min(4 * width, 3 * CACHE_LINE), CACHE_LINE):
            prefetch(source_at + source_rows[soon] * source_row + line)
            prefetch(target_at + target_rows[soon] * target_row + line)
        source, target = source_at + source_rows[at] * source_row, target_at + target_rows[at] * target_row
        for column in range(0, width, LANES):
            store_first(target + 4 * column, load_first(source + 4 * column, width - column), width - column)
