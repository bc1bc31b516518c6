"""Plain means over neighbours, for the sampling and control-variate models: their weights, and the history's share."""

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.jit import Array, frozen, kernel
from graphmill.kernels.cpu.simd import prefetch
from graphmill.kernels.cpu.sparse import NO_WEIGHTS, Csr, multiply
from graphmill.support.threads import parallel_ranges

_GRAIN_ENTRIES = 1 << 16
_LOOK_AHEAD = 8


def mean_matrix(
    sample: Csr, own_rows: Array, targets: Array, neighbors: Array, graph_offsets: Array, loop: bool, without_own: bool
) -> Csr:
    """Weights under which a sample of each target's neighbours estimates the mean over all of them.

    `sample` and `own_rows` index the table; `neighbors` and `targets` are the same nodes by number. `loop` makes each
    target one more neighbour of itself. `without_own` leaves its own row out of the sum, but not out of the count.
    """
    own = int(loop and not without_own)
    entries = len(sample.indices) + own * sample.rows
    indices, weights = buffers.empty((entries,), sample.indices.dtype), buffers.empty((entries,))
    inputs = tuple(map(frozen, (sample.offsets, sample.indices, own_rows, targets, neighbors, graph_offsets)))
    grain = max(1, _GRAIN_ENTRIES * sample.rows // max(1, entries))
    parallel_ranges(lambda a, b: _weigh(inputs, loop, without_own, indices, weights, a, b), sample.rows, grain)
    return Csr(sample.offsets + own * np.arange(sample.rows + 1), indices, weights)


def history_term(
    graph: Csr, targets: Array, sample: Csr, history: Array, loop: bool, without_own: bool, out: Array
) -> None:
    """The history's mean over all of a target's neighbours, less its estimate from the sample, into `out`.

    It is one weighted sum, straight from the table by node number. A target whose sample is all of its neighbours
    reads nothing. IndexError if the graph names a node that `history` has no row for.
    """
    rows = len(targets)
    sampled = np.diff(sample.offsets)
    degrees = graph.offsets[1:][targets] - graph.offsets[targets]
    offsets = np.zeros(rows + 1, np.int64)
    np.cumsum(np.where(sampled < degrees, degrees + sampled, 0), out=offsets[1:])
    inputs = tuple(map(frozen, (graph.offsets, graph.indices, targets, sample.offsets, sample.indices, offsets)))

    def piece(start: int, stop: int) -> None:
        entries = int(offsets[stop] - offsets[start])
        indices, weights = buffers.empty((entries,), graph.indices.dtype), buffers.empty((entries,))
        if not _weigh_history(inputs, len(history), loop, without_own, indices, weights, start, stop):
            raise IndexError("an edge comes from a node that does not exist")
        multiply(Csr(offsets[start : stop + 1] - offsets[start], indices, weights), history, out[start:stop])

    parallel_ranges(piece, rows, max(1, _GRAIN_ENTRIES * rows // max(1, int(offsets[-1]))))


def count_product(left: Csr, right: Csr, width: int) -> Array:
    """How many entries each row of the sparse `left @ right` has. `right` has `width` columns."""
    counts = np.empty(left.rows, np.int64)
    _count_product(*map(frozen, (left.offsets, left.indices, right.offsets, right.indices)), width, counts)  # type: ignore[call-arg, arg-type]
    return counts


def fill_product(left: Csr, right: Csr, width: int, indices: Array, values: Array) -> None:
    """The entries that `count_product` counted, row after row. Within a row they stand in order of appearance."""
    assert right.weights is not None
    weights = NO_WEIGHTS if left.weights is None else left.weights
    inputs = tuple(map(frozen, (left.offsets, left.indices, weights, right.offsets, right.indices, right.weights)))
    _fill_product(inputs, width, indices, values)


@kernel
def _weigh(
    inputs: tuple[Array, ...], loop: bool, without_own: bool, out: Array, out_weights: Array, start: int, stop: int
) -> None:
    offsets, indices, own_rows, targets, neighbors, graph_offsets = inputs
    own = np.int64(loop and not without_own)
    for row in range(start, stop):
        node = targets[row]
        degree = graph_offsets[node + 1] - graph_offsets[node]
        share = 1 / max(1, degree + loop)
        if own:
            out[offsets[row] + row], out_weights[offsets[row] + row] = own_rows[row], share
        weight, shift = share * degree / max(1, offsets[row + 1] - offsets[row]), own * (row + 1)
        for entry in range(offsets[row], offsets[row + 1]):
            out[entry + shift] = indices[entry]
            out_weights[entry + shift] = 0 if without_own and neighbors[entry] == node else weight


@kernel
def _weigh_history(
    inputs: tuple[Array, ...],
    nodes: int,
    loop: bool,
    without_own: bool,
    out: Array,
    out_weights: Array,
    start: int,
    stop: int,
) -> bool:
    graph_offsets, sources, targets, sample_offsets, neighbors, offsets = inputs
    sources_at, at, sound = np.int64(sources.ctypes.data), np.uint64(0), True
    for row in range(start, stop):
        prefetch(sources_at + sources.itemsize * graph_offsets[targets[min(row + _LOOK_AHEAD, stop - 1)]])
        if offsets[row] == offsets[row + 1]:
            continue
        node = targets[row]
        first, degree = graph_offsets[node], graph_offsets[node + 1] - graph_offsets[node]
        left_out, share = node if without_own else -1, np.float32(1 / (degree + loop))
        for edge in range(np.uint64(degree)):
            source = sources[np.uint64(first) + edge]
            sound &= (source >= 0) & (source < nodes)
            out[at + edge], out_weights[at + edge] = source, share * np.float32(source != left_out)
        at += np.uint64(degree)
        weight = -degree / (degree + loop) / max(1, sample_offsets[row + 1] - sample_offsets[row])
        for entry in range(sample_offsets[row], sample_offsets[row + 1]):
            out[at], out_weights[at] = neighbors[entry], weight * (neighbors[entry] != left_out)
            at += np.uint64(1)
    return sound


@kernel
def _count_product(offsets: Array, rows: Array, right_offsets: Array, columns: Array, width: int, out: Array) -> None:
    last_row = np.full(width, -1, np.int64)  # in which each column was seen
    for row in range(len(out)):
        count = 0
        for entry in range(offsets[row], offsets[row + 1]):
            for at in range(right_offsets[rows[entry]], right_offsets[rows[entry] + 1]):
                count += last_row[columns[at]] != row
                last_row[columns[at]] = row
        out[row] = count


@kernel
def _fill_product(inputs: tuple[Array, ...], width: int, out: Array, out_values: Array) -> None:
    offsets, rows, weights, right_offsets, columns, values = inputs
    places, end = np.full(width, -1, np.int64), 0  # A place before the row's first belongs to an earlier row.
    for row in range(len(offsets) - 1):
        first, mean = end, np.float32(1 / max(1, offsets[row + 1] - offsets[row]))
        for entry in range(offsets[row], offsets[row + 1]):
            weight = weights[entry] if len(weights) else mean
            for at in range(right_offsets[rows[entry]], right_offsets[rows[entry] + 1]):
                column = columns[at]
                if places[column] < first:
                    places[column], out[end], out_values[end] = end, column, 0
                    end += 1
                out_values[places[column]] += weight * values[at]
