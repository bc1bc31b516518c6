"""Making a tile of narrow scores as good as float32's: those that could lie on the wrong side of a threshold are
scored again, to the very bits that the measure's exact kernel gives.

A narrow score is within a bound of that float32 score, which holds however the errors of both line up. With W columns,
u = 2⁻²⁴, and h and k how far rounding has moved the two rows, in units of their scales:

- The dot product of rows of N units: N (h + k) + h k by the Cauchy-Schwarz inequality, and W u N² for float32's sum.
- The Euclidean distance: h and k by the triangle inequality, and the root's share of the expansion's rounding.
- L1: a unit for each column. Moduli: √10 units each, as the real parts are kept apart, and the rough root's 4e-4.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from graphmill.kernels.cpu.arithmetic import (
    absolute,
    at_least,
    if_less,
    largest,
    load_part,
    row_at,
    sqrt,
    stack_buffer,
    total,
)
from graphmill.kernels.cpu.embedding.euclidean import square_norm
from graphmill.kernels.cpu.embedding.linking import call
from graphmill.kernels.cpu.embedding.measures import DOT, EUCLIDEAN, L1, MODULUS
from graphmill.kernels.cpu.embedding.panels import pack_listed
from graphmill.kernels.cpu.embedding.rows import ROWS_AHEAD, prefetch_row
from graphmill.kernels.cpu.embedding.selection import Selection
from graphmill.kernels.cpu.embedding.triple import compare
from graphmill.kernels.cpu.embedding.workspace import sides, store_float
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.narrow import ROW_NORM
from graphmill.kernels.cpu.simd import (
    LANES,
    VECTOR_BYTES,
    fma,
    load,
    lowest_bit,
    splat,
    splat_at,
    store,
    vector_type,
)

_ROUNDOFF, _MARGIN = 2.0**-24, 1.01  # The margin is for the rounding of the scales, and of the bound itself.
_LARGEST_SCALE = 1e10  # Below it nothing overflows.
_UNDERFLOW = 1e-15  # More than any score can lose to that.
_WORD = 64  # scores that are checked before a branch, which cannot be predicted
_COLUMNS = 8  # that are transposed at one time: so few that the sums of the last ones are added meanwhile


@intrinsic
def _lanes_at_most(_: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which a <= b."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = builder.fcmp_ordered("<=", *args)
        return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), ir.IntType(64))

    return types.uint64(vector_type, vector_type), emit


@inline
def _all_below(scales: int, count: int) -> bool:
    others = splat(0)
    for at in range(0, count, LANES):
        others += if_less(load_part(scales + 4 * at, count - at), splat(_LARGEST_SCALE), splat(0), splat(1))
    return bool(total(others) == 0)


class _Errors(NamedTuple):
    """The terms of a bound."""

    moved: float  # times how far the rows were moved
    rounding: float  # of a float32 sum, relative to its terms
    relative: float  # times the score
    fixed: float


@inline
def _errors(measure: int, width: int, scale: float, narrow: bool) -> _Errors:
    """Of a narrow score; or else of one that float32 adds up in another order. `scale` is the common one."""
    rounding, rough = (1.1 * width + 64) * _ROUNDOFF, 4e-4 if narrow and measure == MODULUS else 0.0
    units = narrow * (_MARGIN * width if measure == L1 else 1.6 * width if measure == MODULUS else 0.0)
    return _Errors(narrow * _MARGIN, rounding, 2 * rounding + rough, units * scale + _UNDERFLOW)


@inline
def _bound(measure: int, errors: _Errors, score: Any, query: tuple[Any, Any], candidates: tuple[Any, Any]) -> Any:
    """Each side is its scales, and how far it was moved. The margin covers h k, as both are below 0.2% of N."""
    (scale, moved), (scales, others_moved) = query, candidates
    if measure == DOT:
        units = fma(moved + others_moved, splat(errors.moved * ROW_NORM), splat(errors.rounding * ROW_NORM**2))
        return fma(scale * scales, units, splat(_UNDERFLOW))
    bound = fma(absolute(score), splat(errors.relative), splat(errors.fixed))
    if measure == EUCLIDEAN:
        # A scale's inverse is rounded too, which stretches its row by up to 2 u N units.
        shift = fma(scale, moved + splat(0.01), scales * (others_moved + splat(0.01))) * splat(errors.moved)
        root = fma(scale + scales, splat(np.sqrt(errors.rounding) * ROW_NORM), splat(_UNDERFLOW))
        bound += shift + root * root / at_least(absolute(score) - shift - root, splat(0.5) * root)
    return bound


@inline
def _close_in_word(values: int, threshold: float, is_floor: bool) -> Any:
    """Of `_WORD` scores and then their bounds, a bit for each that may equal the threshold, or reach a floor."""
    close = np.uint64(0)
    for lane in range(0, _WORD, LANES):
        gap, bound = splat(threshold) - load(values + 4 * lane), load(values + 4 * (_WORD + lane))
        close |= _lanes_at_most(gap if is_floor else absolute(gap), bound) << np.uint64(lane)
    return close


@kernel
def find_close(
    measure: int, queries: Array, rows: Array, scores: Array, work: Array, selection: Selection, pairs: Array
) -> int:
    """After a narrow forward kernel on `work`: list in `pairs`, for `score_pairs`, each score that may equal that of
    one of its query's answers, or reach the worst of its best.

    Returns their number; or -1 if `pairs` has no room for them, or if a row is too large or not finite. A quick sum in
    float32 settles most of those that were close, and takes their place in `scores`.
    """
    (count, width), columns, common = queries.shape, len(rows), measure >= L1  # One scale then serves all rows.
    own, theirs, _ = sides(row_at(work, 0), count, columns, width)
    if not (_all_below(own.scales, 1 if common else count) and (common or _all_below(theirs.scales, columns))):
        return -1
    scale, values, found, kept = largest(splat_at(own.scales)), stack_buffer(), 0, 0
    errors, best = _errors(measure, width, scale, True), selection.best_scores
    starts, answer_scores = selection.starts, selection.answer_scores
    for query in range(count):
        side, row = (splat_at(own.scales + 4 * query), splat_at(own.moved + 4 * query)), row_at(scores, query)
        for word in range(0, columns, _WORD):
            for lane in range(0, _WORD, LANES):
                at = 4 * (word + lane if word + lane < columns else word)
                score, others = load(row + at), (load(theirs.scales + at), load(theirs.moved + at))
                store(values + 4 * lane, score)
                store(values + 4 * (_WORD + lane), _bound(measure, errors, score, side, others))
            close = _close_in_word(values, best[query, 0], True) if best.shape[1] else np.uint64(0)
            for answer in range(starts[query], starts[query + 1]):
                close |= _close_in_word(values, answer_scores[answer], False)
            while close and word + lowest_bit(close) < columns:
                if found == len(pairs):
                    return -1
                pairs[found, 0], pairs[found, 1] = query, word + lowest_bit(close)
                found, close = found + 1, close & (close - np.uint64(1))
    errors = _errors(measure, width, scale, False)
    for at in range(found):
        query, column, later = pairs[at, 0], pairs[at, 1], min(at + ROWS_AHEAD, found - 1)
        prefetch_row(row_at(rows, pairs[later, 1]), width)
        prefetch_row(row_at(queries, pairs[later, 0]), width if pairs[later, 0] != pairs[max(at, later - 1), 0] else 0)
        scores[query, column] = compare(measure, row_at(queries, query), row_at(rows, column), width)
        quick, side = scores[query, column], (splat_at(own.scales + 4 * query), splat(0))
        bound = largest(_bound(measure, errors, splat(quick), side, (splat_at(theirs.scales + 4 * column), splat(0))))
        gap = best[query, 0] - quick if best.shape[1] else np.inf
        for answer in range(starts[query], starts[query + 1]):
            gap = min(gap, abs(quick - answer_scores[answer]))
        if gap <= bound:
            pairs[kept, 0], pairs[kept, 1], pairs[kept, 2], pairs[kept, 3] = query, column, query, column
            kept += 1
    return kept


@kernel
def score_pairs(measure: int, queries: Array, rows: Array, pairs: Array, addresses: Array, out: Array) -> None:
    """For each of `pairs`, (query, row, i, j), write its score to out[i, j]. `addresses` is [2, LANES].

    The exact kernels add a score's terms column by column, so here a pair has a lane.
    """
    floats, panel = queries.shape[1], stack_buffer()
    width, size = floats // 2 if measure == MODULUS else floats, _COLUMNS * VECTOR_BYTES
    for first in range(0, len(pairs), LANES):
        for lane in range(LANES):
            at = min(first + lane, len(pairs) - 1)
            addresses[0, lane], addresses[1, lane] = row_at(queries, pairs[at, 0]), row_at(rows, pairs[at, 1])
        sums = splat(0)
        for column in range(0, width, _COLUMNS):
            deep = min(_COLUMNS, width - column)
            for part in range(4 if measure == MODULUS else 2):
                pack_listed(row_at(addresses, part & 1), 4 * (column + (part >> 1) * width), deep, panel + part * size)
            for at in range(panel, panel + deep * VECTOR_BYTES, VECTOR_BYTES):
                q, c = load(at), load(at + size)
                if measure == MODULUS:
                    x, y = q - c, load(at + 2 * size) - load(at + 3 * size)
                    sums -= sqrt(fma(x, x, y * y))
                else:
                    sums = fma(splat(-1), absolute(q - c), sums) if measure == L1 else fma(q, c, sums)
        if measure == EUCLIDEAN:
            for at in range(2 * LANES):
                store_float(panel + 4 * at, square_norm(addresses[at // LANES, at % LANES], floats))
            sums = splat(0) - sqrt(at_least(fma(splat(-2), sums, load(panel) + load(panel + VECTOR_BYTES)), splat(0)))
        store(panel, sums)
        for at in range(first, min(first + LANES, len(pairs))):
            out[pairs[at, 2], pairs[at, 3]] = largest(splat_at(panel + 4 * (at - first)))


class Stages(NamedTuple):
    forward: Any
    find_close: Any
    score_pairs: Any
    select: Any


@kernel
def screen_tiles(
    stages: Stages,
    measure: int,
    queries: Array,
    rows: Array,
    ids: Array,
    size: int,
    room: tuple[Array, Array, Array, Array],
    selection: Selection,
) -> int:
    """Take in the candidates, `size` at a time, as far as they can be screened. Returns how many that is."""
    scores, work, pairs, addresses = room
    for start in range(0, len(ids), size):
        operands = measure, queries, rows[start : start + size]
        call(stages.forward, (*operands, scores, work, start > 0))
        found = call(stages.find_close, (*operands, scores, work, selection, pairs))
        if found < 0:
            return start
        call(stages.score_pairs, (*operands, pairs[:found], addresses, scores))
        call(stages.select, (scores, ids[start : start + size], False, selection))
    return len(ids)
