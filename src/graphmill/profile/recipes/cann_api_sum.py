"""`-m cann_api_sum`: the host's calls into the runtime."""

from collections import defaultdict
from typing import Any

import numpy as np

from graphmill.profile.exports.tables import Table
from graphmill.profile.numerics import describe, median, ratio
from graphmill.profile.readers.capture import Capture
from graphmill.profile.recipes.recipe import Recipe
from graphmill.profile.tables import floats

_RANK_COLUMNS = "name durationRatio totalTimeNs totalCount averageNs minNs Q1Ns medNs Q3Ns maxNs stdev rank"
_ALL_COLUMNS = "name timeRatio totalTimeNs totalCount averageNs Q1Ns medNs Q3Ns minNs maxNs stdev minRank maxRank"

_Rows = list[tuple[Any, ...]]


class CannApiSum(Recipe):
    needs = "runtime calls: Ascend profiles with export_type=db, or torch.profiler traces with ProfilerActivity.CUDA"

    def read(self, capture: Capture) -> _Rows | None:
        stats = describe(capture.runtime_calls())
        share = np.round(100 * stats.total / (stats.total.sum() or 1), 2)
        times = np.round([stats.mean, *stats.quartiles, np.sqrt(stats.squares / stats.count)], 1)
        columns: tuple[Any, ...] = share, stats.total.astype(np.int64), stats.count, *times
        rows = zip(stats.labels, *(column.tolist() for column in columns), strict=True)
        return sorted(((*name, *row, capture.rank) for name, *row in rows), key=lambda row: -row[2]) or None

    def tables(self, ranks: dict[int, _Rows]) -> list[Table]:
        per_rank = [row for rows in ranks.values() for row in rows]
        by_name = defaultdict(list)
        for row in per_rank:
            by_name[row[0]].append(row[2:])
        whole = sum(row[2] for row in per_rank)
        overall = sorted((_pooled(name, rows, whole) for name, rows in by_name.items()), key=lambda row: -row[2])
        return [
            Table("CannApiSum", _ALL_COLUMNS.split(), overall, "all_stats.csv"),
            Table("CannApiSumRank", _RANK_COLUMNS.split(), per_rank, "rank_stats.csv"),
        ]


def _pooled(name: str, rows: _Rows, whole: int) -> tuple[Any, ...]:
    """msprof-analyze's figures, which come from the ranks' own: its quartiles are their envelope."""
    total, count, mean, least, q1, middle, q3, most, deviation, rank = floats(rows).T
    average = total.sum() / count.sum()
    squares = (count - 1) @ deviation**2 + count @ (mean - average) ** 2
    pooled = np.sqrt(squares / (count.sum() - 1)) if len(rows) > 1 else deviation[0]
    times = np.round([average, q1.min(), median(middle[None])[0], q3.max(), least.min(), most.max(), pooled], 1)
    extremes = (", ".join(f"{r:.0f}" for r in rank[found]) for found in (least == least.min(), most == most.max()))
    share = round(100 * ratio(float(total.sum()), whole), 1)
    return name, share, sum(row[0] for row in rows), int(count.sum()), *times.tolist(), *extremes
