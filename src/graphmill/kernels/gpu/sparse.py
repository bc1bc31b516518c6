"""Gathering rows and summing them in one pass. The gradient is the same kernel on the transposed matrix, so no row
is written twice, and no float is added atomically."""

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import inline, kernel, lanes, launch, pieces, rows_a_program, tl
from graphmill.kernels.gpu.tables import Matrix, PlacedTable, Sample

_TILE_FLOATS = 4096  # 32 for each thread of a program
_BLOCK = 512
RUN = tl.constexpr(64)  # entries of a long row that one program adds up ahead of the row's own


@checked()
def gather(table: PlacedTable, rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    width = table.rows.shape[1]
    out, columns = rows.new_empty((len(rows), width), dtype=dtype), lanes(width, 512)
    count = rows_a_program(max(1, 1024 // columns))
    sizes = {"WIDTH": width, "STRIDE": table.rows.stride(0), "ROWS": count, "COLUMNS": columns}
    launch(
        _gather, (pieces(len(rows), count), pieces(width, columns)), out.device, *table, rows, out, len(rows), **sizes
    )
    return out


@checked()
def pool(matrix: Matrix, table: PlacedTable, own_rows: Tensor | None, beside: bool, dtype: torch.dtype) -> Tensor:
    """matrix @ table; with `beside`, [table[own_rows] | matrix @ table]. Without `own_rows`, they are the first."""
    count, width = len(matrix.starts), table.rows.shape[1]
    out = matrix.starts.new_empty((count, width * (1 + beside)), dtype=dtype)
    own = table.rows if beside or matrix.own_weights is not None else None
    _launch_pool(matrix, table, own, own_rows, count, out, beside, together=16)
    return out


@checked("count")
def pool_backward(matrix: Matrix, gradient: Tensor, beside: bool, count: int) -> Tensor:
    """The gradient of a table of `count` rows, from that of `pool` without `own_rows`.

    Most of its rows are read once, and a hub by thousands. So a long row's runs are first added up side by side.
    """
    width = gradient.shape[1] // (1 + beside)
    out, own = gradient.new_empty((count, width)), gradient if beside or matrix.own_weights is not None else None
    table, (transposed, runs) = PlacedTable(gradient[:, -width:]), transpose(matrix, count)
    run_sums = gradient.new_empty((len(runs.starts), width), dtype=torch.float32)
    _launch_pool(runs, table, None, None, 0, run_sums, False, together=16)
    _launch_pool(transposed, table, own, None, len(gradient), out, False, together=2, run_sums=run_sums)
    return out


def transpose(matrix: Matrix, columns: int) -> tuple[Matrix, Matrix]:
    """A counting sort. The order within a row varies from run to run, and so does the rounding of its sum.

    The second matrix has a row for each `RUN` entries of the first, which is empty unless they lie in one row.
    """
    starts, stops, indices, weights, own_weights = matrix
    counts, ranks = starts.new_zeros(columns + 1, dtype=torch.int32), torch.empty_like(indices, dtype=torch.int32)
    rows, values = torch.empty_like(ranks), torch.empty_like(indices, dtype=torch.float32)
    runs = starts.new_zeros((2, len(indices) // RUN.value + 1)).unbind()
    grid, device = (pieces(len(indices), _BLOCK),), indices.device
    launch(_rank_entries, grid, device, indices, counts, ranks, len(indices), BLOCK=_BLOCK)
    offsets = counts.cumsum(0, dtype=torch.int64)
    arguments = starts, stops, indices, weights, ranks, offsets, rows, values, *runs, len(indices), len(starts)
    launch(_place_entries, grid, device, *arguments, BLOCK=_BLOCK)
    return Matrix(offsets[:-1], offsets[1:], rows, values, own_weights), Matrix(runs[0], runs[1], rows, values)


@checked()
def entry_weights(
    drawn: Sample, targets: Tensor, offsets: Tensor, fanout: int, symmetric: bool
) -> tuple[Tensor, Tensor | None]:
    """Those that scale a sample's sum up to all that it was drawn from; or if `symmetric` a GCN's, with its own.

    `offsets` are the whole graph's, and `fanout` is 0 where the rows have no fixed number of places.
    """
    count, device = len(drawn.neighbors), targets.device
    weights = torch.empty(count, dtype=torch.float32, device=device)
    own = torch.empty(len(targets), dtype=torch.float32, device=device) if symmetric else None
    arguments = *drawn, targets, offsets, weights, own, count, len(targets)
    launch(_weigh, (pieces(max(count, len(targets)), _BLOCK),), device, *arguments, FANOUT=fanout, BLOCK=_BLOCK)
    return weights, own


def _launch_pool(
    matrix: Matrix,
    table: PlacedTable,
    own: Tensor | None,
    own_rows: Tensor | None,
    own_count: int,
    out: Tensor,
    beside: bool,
    together: int,
    run_sums: Tensor | None = None,
) -> None:
    """`together` rows of the table are on their way from memory at once, for each row of `out`."""
    width = table.rows.shape[1]
    columns = lanes(width, 256)
    rows = rows_a_program(max(1, min(16, _TILE_FLOATS // (columns * together))))
    sizes = {"WIDTH": width, "STRIDE": table.rows.stride(0), "ROWS": rows, "TOGETHER": together, "COLUMNS": columns}
    arguments = *matrix, *table, own, own_rows, run_sums, out, len(out), own_count
    launch(_pool, (pieces(len(out), rows), pieces(width, columns)), out.device, *arguments, BESIDE=beside, **sizes)


@inline
def read_rows(table, cache, slots, row, column, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    wanted = (row >= 0) & (column < WIDTH)
    if slots is None:
        values = tl.load(table + row * STRIDE + column, wanted, 0.0).to(tl.float32)
    else:
        slot = tl.load(slots + row, row >= 0, -1).to(tl.int64)
        near = tl.load(cache + slot * WIDTH + column, wanted & (slot >= 0), 0.0).to(tl.float32)
        values = near + tl.load(table + row * STRIDE + column, wanted & (slot < 0), 0.0).to(tl.float32)
    return values


@kernel
def _gather(
    table,
    cache,
    slots,
    rows,
    out,
    count,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    at = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    values = read_rows(table, cache, slots, tl.load(rows + at, at < count, -1).to(tl.int64), column, WIDTH, STRIDE)
    tl.store(out + at * WIDTH + column, values.to(out.dtype.element_ty), (at < count) & (column < WIDTH))


@kernel
def _pool(
    starts,
    stops,
    indices,
    weights,
    own_weights,
    table,
    cache,
    slots,
    own_table,
    own_rows,
    run_sums,
    out,
    count,
    own_count,
    BESIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    TOGETHER: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(starts + row, row < count, 0), tl.load(stops + row, row < count, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    first_run, runs = (start + RUN - 1) // RUN, tl.zeros((ROWS,), tl.int64)
    if run_sums is not None:
        runs = tl.maximum(stop // RUN - first_run, 0)
        most, added = tl.max(runs, 0), tl.full((), 0, tl.int64)
        while added < most:
            run = added + tl.arange(0, TOGETHER)[None, :]
            run = tl.where(run < runs[:, None], first_run[:, None] + run, -1)
            total += tl.sum(read_rows(run_sums, None, None, run[:, :, None], column[None, None, :], WIDTH, WIDTH), 1)
            added += TOGETHER
    longest, done = tl.max(stop - start - runs * RUN, 0), tl.full((), 0, tl.int64)
    while done < longest:
        entry = start[:, None] + done + tl.arange(0, TOGETHER)[None, :]
        if run_sums is not None:
            entry += tl.where(entry >= first_run[:, None] * RUN, runs[:, None] * RUN, 0)
        source = tl.load(indices + entry, entry < stop[:, None], -1).to(tl.int64)
        values = read_rows(table, cache, slots, source[:, :, None], column[None, None, :], WIDTH, STRIDE)
        if weights is not None:
            values *= tl.load(weights + entry, entry < stop[:, None], 0.0)[:, :, None]
        total += tl.sum(values, 1)
        done += TOGETHER
    if weights is None:
        total /= tl.maximum(stop - start, 1).to(tl.float32)[:, None]
    inside = (row[:, None] < count) & (column[None, :] < WIDTH)
    target = out + row[:, None] * (2 * WIDTH if BESIDE else WIDTH) + column[None, :]
    if own_table is not None:
        if own_rows is None:
            own_row = tl.where(row < own_count, row, -1)
        else:
            own_row = tl.load(own_rows + row, row < own_count, -1).to(tl.int64)
        own = read_rows(own_table, cache, slots, own_row[:, None], column[None, :], WIDTH, STRIDE)
        if BESIDE:
            tl.store(target, own.to(out.dtype.element_ty), inside)
            target += WIDTH
        elif own_weights is None:
            total += own
        else:
            total += own * tl.load(own_weights + row, row < own_count, 0.0)[:, None]
    tl.store(target, total.to(out.dtype.element_ty), inside)


@kernel
def _rank_entries(indices, counts, ranks, count, BLOCK: tl.constexpr):
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(indices + entry, entry < count, -1)
    tl.store(ranks + entry, tl.atomic_add(counts + column + 1, 1, column >= 0, sem="relaxed"), column >= 0)


@inline
def _row_of(starts, entry, row_count):
    """The last row that starts at or before the entry."""
    row, span = tl.zeros_like(entry), row_count.to(tl.int64)
    while span > 1:
        half = span // 2
        row = tl.where(tl.load(starts + row + half) <= entry, row + half, row)
        span -= half
    return row


@inline
def _degree(offsets, node):
    return (tl.load(offsets + node + 1, node >= 0, 0) - tl.load(offsets + node, node >= 0, 0)).to(tl.float32)


@kernel
def _weigh(
    starts,
    stops,
    neighbors,
    available,
    targets,
    offsets,
    weights,
    own_weights,
    count,
    row_count,
    FANOUT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    neighbor = tl.load(neighbors + entry, entry < count, -1).to(tl.int64)
    if FANOUT:  # noqa: SIM108
        row = entry // FANOUT
    else:
        row = _row_of(starts, entry, row_count)
    drawn = (tl.load(stops + row, neighbor >= 0, 1) - tl.load(starts + row, neighbor >= 0, 0)).to(tl.float32)
    if own_weights is None:
        weight = tl.load(available + row, neighbor >= 0, 0).to(tl.float32) / drawn
    else:
        degree = _degree(offsets, tl.load(targets + row, neighbor >= 0, -1).to(tl.int64))
        weight = degree / drawn / tl.sqrt((1 + degree) * (1 + _degree(offsets, neighbor)))
        own = tl.load(targets + entry, entry < row_count, -1).to(tl.int64)
        tl.store(own_weights + entry, 1 / (1 + _degree(offsets, own)), entry < row_count)
    tl.store(weights + entry, weight, entry < count)


@kernel
def _place_entries(
    starts,
    stops,
    indices,
    weights,
    ranks,
    offsets,
    rows,
    values,
    run_starts,
    run_stops,
    count,
    row_count,
    BLOCK: tl.constexpr,
):
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(indices + entry, entry < count, -1)
    real, row = column >= 0, _row_of(starts, entry, row_count)
    if weights is None:
        value = 1.0 / (tl.load(stops + row, real, 1) - tl.load(starts + row, real, 0)).to(tl.float32)
    else:
        value = tl.load(weights + entry, real, 0.0)
    place = tl.load(offsets + column, real, 0) + tl.load(ranks + entry, real, 0)
    tl.store(rows + place, row.to(tl.int32), real)
    tl.store(values + place, value, real)
    opens_run = real & (place % RUN == 0) & (place + RUN <= tl.load(offsets + column + 1, real, 0))
    tl.store(run_starts + place // RUN, place, opens_run)
    tl.store(run_stops + place // RUN, place + RUN, opens_run)
