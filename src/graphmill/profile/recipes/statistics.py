"""The columns of statistics that three of the summaries share."""

from typing import Any

import numpy as np

from graphmill.profile.numerics import describe
from graphmill.profile.tables import Ints, Timings

STATS = ("Count", "MeanNs", "StdNs", "MinNs", "Q1Ns", "MedianNs", "Q3Ns", "MaxNs", "SumNs")


def stats_rows(timings: Timings, *suffix: Any) -> list[tuple[Any, ...]]:
    """(*label, *STATS, *suffix) for each label, in order of label. One event has no deviation."""
    stats = describe(timings)
    deviation = np.sqrt(stats.squares / np.maximum(stats.count - 1, 1))
    columns = stats.count, stats.mean, deviation, *stats.quartiles, stats.total
    rows = sorted(zip(stats.labels, *(column.tolist() for column in columns), strict=True))
    return [
        (*label, count, mean, std if count > 1 else None, *rest, *suffix) for label, count, mean, std, *rest in rows
    ]


def extreme_ranks(timings: Timings, rank: Ints, labels: list[tuple[str, ...]]) -> list[tuple[int, int]]:
    """For each of `labels`, the first rank that has its shortest event, and the first that has its longest."""
    shortest, longest = np.full((2, len(timings.labels)), np.iinfo(np.int64).max)
    for found, ns in ((shortest, timings.ns), (longest, -timings.ns)):
        least = found.copy()
        np.minimum.at(least, timings.code, ns)
        extreme = ns == least[timings.code]
        np.minimum.at(found, timings.code[extreme], rank[extreme])
    code = {label: index for index, label in enumerate(timings.labels)}
    return [(int(shortest[code[label]]), int(longest[code[label]])) for label in labels]


def stats_by_rank(timings: Timings, rank: Ints) -> list[tuple[Any, ...]]:
    """(*label, *STATS, rank), in order of rank and then of label. `rank` is each event's."""
    size = len(timings.labels)
    pairs, code = np.unique(rank * size + timings.code, return_inverse=True)
    labels: list[Any] = [(pair // size, *timings.labels[pair % size]) for pair in pairs.tolist()]
    return [(*row, own) for own, *row in stats_rows(Timings(labels, code, timings.ns))]
