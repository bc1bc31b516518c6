"""What a block of queries keeps of the tiles that it meets."""

import numpy as np

from graphmill.kernels.cpu.embedding.selection import Lists, Selection, select
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.ranking.candidates import Tile
from graphmill.ranking.decoder import QueryBlock, not_finite
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.top_k import TopK


def new_selection(
    excluded: Lists, not_competing: Lists, k: int, owners: Array, answers: Array, scores: Array
) -> Selection:
    """`owners` are the queries of the answers, in ascending order, and `scores` theirs."""
    count = len(excluded[0])
    best, starts = TopK.empty(count, k), owners.searchsorted(np.arange(count + 1))
    counted = starts, as_ids(answers), scores, np.zeros(len(answers), np.int64)
    return Selection(excluded, not_competing, best.scores, best.numbers, *counted)


def take_tile(block: QueryBlock, tile: Tile, selection: Selection, scratch: Scratch) -> None:
    scores = scratch.scores("scores", len(selection.best_scores), len(tile.ids))
    block.scores(tile, scores, scratch)
    if not select(scores, as_ids(tile.ids), True, selection):
        raise not_finite()


def as_ids(numbers: Array) -> Array:
    """Of one type, whoever made them."""
    return frozen(np.ascontiguousarray(numbers, np.int64))


def as_lists(lists: CandidateLists) -> Lists:
    return as_ids(lists.starts), as_ids(lists.stops), as_ids(lists.ids)
