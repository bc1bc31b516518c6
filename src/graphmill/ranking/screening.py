"""Scores that decide as float32's do, at the cost of narrow ones: only those near a threshold are exact."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeGuard

import numpy as np

from graphmill.kernels.cpu.embedding import measures
from graphmill.kernels.cpu.embedding.linking import link
from graphmill.kernels.cpu.embedding.screening import Stages, find_close, score_pairs, screen_tiles
from graphmill.kernels.cpu.embedding.selection import Selection, select
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.simd import LANES
from graphmill.ranking import candidates
from graphmill.ranking.candidates import Candidates
from graphmill.ranking.decoder import QueryBlock
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.measures import Measure
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.selection import as_ids, as_lists, new_selection, take_tile
from graphmill.ranking.vectors import QueryVectors

LEAST_QUERIES, LEAST_WIDTH = 48, 64  # With fewer, quantising and checking cost more than they save.
LEAST_PRODUCTS = 1 << 33  # of a sweep. A smaller one is over before the kernels would have been compiled.
_TILES_A_CALL = 64  # where they are read in place
_PAIRS_FOR_ONE = {measures.DOT: 16, measures.EUCLIDEAN: 16, measures.L1: 8, measures.MODULUS: 4}
"""Scoring a pair by itself costs about as much as screening saves on so many."""


def can_screen(block: QueryBlock) -> TypeGuard[QueryVectors]:
    if not (isinstance(block, QueryVectors) and block.narrow):
        return False
    count, width = block.vectors.shape
    return bool(count >= LEAST_QUERIES and width >= LEAST_WIDTH)


def exact_scores(block: QueryVectors, queries: Array, rows: Array, columns: Array, scratch: Scratch) -> Array:
    """Of queries[i] with rows[columns[i]], as a tile in float32 has them."""
    pairs, out = np.zeros((len(queries), 4), np.int64), np.empty((1, len(queries)), np.float32)
    pairs[:, 0], pairs[:, 1], pairs[:, 3] = queries, columns, np.arange(len(queries))
    if block.projection is not None:
        rows, pairs[:, 1] = block.projected(rows[columns], scratch), pairs[:, 3]
    score_pairs(block.measure.code, block.vectors, frozen(rows), pairs, np.empty((2, LANES), np.int64), out)
    return out.reshape(-1)


def screen(block: QueryVectors, part: Candidates, selection: Selection, scratch: Scratch) -> None:
    """Take in all its tiles. Where too many scores are close, such as among ties or before a list of the best has
    filled, a tile is scored in float32, and so are ever more of the next ones."""
    vectors, measure, size = np.ascontiguousarray(block.vectors, np.float32), block.measure, candidates.TILE
    room = _room(measure, vectors, size, len(selection.answers), scratch)
    pause = waiting = int(selection.best_scores.size > 0)  # tiles
    copied = part.on_disk or part.places is not None or block.projection is not None
    for read in part.reads(scratch, None if copied else _TILES_A_CALL):
        done = 0
        while done < len(read.ids):
            if waiting:
                take_tile(block, read.part(done, size), selection, scratch)
                done, waiting = done + size, waiting - 1
                continue
            ids, rows = read.part(done, len(read.ids))
            rows = block.projected(np.ascontiguousarray(rows, np.float32), scratch)
            taken = _linked(measure)(measure.code, vectors, rows, as_ids(ids), size, room, selection)
            done, pause = done + taken, 0 if taken else pause
            if taken < len(ids):
                pause = waiting = 4 * pause + 4


def _room(measure: Measure, vectors: Array, size: int, answers: int, scratch: Scratch) -> tuple[Array, ...]:
    pairs = scratch.array("close pairs", len(vectors) * size // _PAIRS_FOR_ONE[measure.code] + answers + 1, 8)
    scores, addresses = scratch.scores("scores", len(vectors), size), np.empty((2, LANES), np.int64)
    return scores, scratch.work(vectors, size), pairs.view(np.int64), addresses


@cache
def _linked(measure: Measure) -> Callable[..., int]:
    vectors, none, ids = np.ones((2, 2), np.float32), as_lists(CandidateLists.empty(2)), as_ids(np.arange(2))
    selection = new_selection(none, none, 0, ids[:0], ids[:0], np.empty(0, np.float32))
    example = measure.code, vectors, frozen(vectors), ids, 2, _room(measure, vectors, 2, 0, Scratch()), selection
    return link(screen_tiles, [Stages(measure.screen, find_close, score_pairs, select)], *example)
