"""The best combinations of one id from each of several lists, found without holding their cross product.

One list gives the candidates. The combinations of the others are queries, which pass through the tiled search of
`ranking` a slab at a time, and only the best so far are kept.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.kge.predictor import MAX_ANSWERS
from graphmill.ranking.top_k import TopK
from graphmill.support.errors import InputError
from graphmill.support.progress import progress

SLAB_ANSWERS = 1 << 18

Search: TypeAlias = Callable[[dict[int, Array], Array, int], TopK]
"""Takes each query's ids by their list's place, the ascending candidates, and k."""


class TopCombinations(NamedTuple):
    ids: Array  # [rows, lists]
    scores: Array


def best_of_lines(lists: list[Array], scores: Array, k: int) -> TopCombinations:
    """Of the combinations that stand on the same line of each list."""
    order = np.argsort(-scores, kind="stable")[:k]
    return TopCombinations(np.stack([ids[order] for ids in lists], 1), scores[order])


def best_of_product(
    lists: list[Array], asked: int, each: int | None, k: int, search: Search
) -> Iterator[TopCombinations]:
    """The k best, or the k best for each item of list `each`, in its order. List `asked` gives the candidates.

    An id that is listed twice makes its combinations stand twice, as in DGL-KE.
    """
    k = min(k, math.prod(len(ids) for at, ids in enumerate(lists) if at != each))
    if k > MAX_ANSWERS:
        raise InputError(f"the {k:,} best exceed the limit of {MAX_ANSWERS:,}. Give a smaller --topK.")
    counted = {at: np.unique(ids, return_counts=True) for at, ids in enumerate(lists) if at != each}
    axes = {} if each is None else {each: lists[each]}
    axes |= {at: ids for at, (ids, _) in counted.items() if at != asked}
    candidates, shape = counted[asked][0], [len(ids) for ids in axes.values()]
    total, depth = math.prod(shape), min(k, len(candidates))
    per_group, slab = total if each is None else total // shape[0], max(1, max(SLAB_ANSWERS, k) // depth)

    groups: Array
    groups, ids, scores = np.empty(0, np.int64), np.empty((0, len(lists)), np.int64), np.empty(0, np.float32)
    with progress("scoring", total) as advance:
        for start in range(0, total, slab):
            queries = np.arange(start, stop := min(start + slab, total))
            places = np.unravel_index(queries, shape)
            given = {at: listed[place] for (at, listed), place in zip(axes.items(), places, strict=True)}
            best = search(given, candidates, depth)
            floor = scores[-1] if len(scores) == k else -np.inf  # of the group that the last slab left open
            is_open = queries // per_group == start // per_group
            query, rank = np.nonzero((best.scores > floor) | ~is_open[:, None])
            new = [best.numbers[query, rank] if at == asked else given[at][query] for at in range(len(lists))]
            groups, ids = np.concatenate([groups, queries[query] // per_group]), np.vstack([ids, np.stack(new, 1)])
            scores = np.concatenate([scores, best.scores[query, rank]])

            order = np.lexsort((-scores, groups))
            kept = order[_places_in_group(groups[order]) < k]
            done, rest = np.split(kept, [groups[kept].searchsorted(stop // per_group)])
            if len(done):
                rows = done[_with_repeats(groups[done], ids[done], counted, k)]
                yield TopCombinations(ids[rows], scores[rows])
            groups, ids, scores = groups[rest], ids[rest], scores[rest]
            advance(len(queries))


def _places_in_group(groups: Array) -> Array:
    places: Array = np.arange(len(groups)) - groups.searchsorted(groups)
    return places


def _with_repeats(groups: Array, ids: Array, counted: dict[int, tuple[Array, Array]], k: int) -> Array:
    """Each row's number, as often as the lists make it, until its group has k."""
    times = np.ones(len(ids), np.int64)
    for at, (distinct, counts) in counted.items():
        times = np.minimum(k, times * counts[distinct.searchsorted(ids[:, at])])
    before = np.cumsum(times) - times
    return np.repeat(np.arange(len(ids)), np.clip(k - (before - before[groups.searchsorted(groups)]), 0, times))
