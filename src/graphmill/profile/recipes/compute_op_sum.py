"""`-m compute_op_sum`: the compute kernels."""

from typing import Any

from graphmill.profile.exports.tables import Table
from graphmill.profile.readers.capture import Capture
from graphmill.profile.recipes.recipe import Recipe
from graphmill.profile.recipes.statistics import STATS, stats_rows
from graphmill.profile.tables import Timings

_TYPE, _CORE, _NAME, _SHAPES = range(4)

_Rows = list[tuple[Any, ...]]


class ComputeOpSum(Recipe):
    needs = "kernels: Ascend profiles with export_type=db or with their kernel_details.csv, or torch.profiler traces"

    def read(self, capture: Capture) -> tuple[Timings, _Rows, _Rows] | None:
        kernels = capture.kernels()
        typed = kernels.by(_TYPE, _CORE)
        named = [] if self.exclude_op_name else stats_rows(kernels.by(_NAME, _TYPE, _CORE, _SHAPES), capture.rank)
        return (typed, stats_rows(typed, capture.rank), named) if kernels.labels else None

    def tables(self, ranks: dict[int, tuple[Timings, _Rows, _Rows]]) -> list[Table]:
        typed, by_type, by_name = zip(*ranks.values(), strict=True)
        overall = sorted(stats_rows(Timings.join(typed)), key=lambda row: -row[-1])
        by_types, by_names = (
            sorted((row for rows in part for row in rows), key=lambda row: -row[-2]) for part in (by_type, by_name)
        )
        kind = "OpType", "TaskType"
        tables = [
            Table("ComputeOpAllRankStats", [*kind, *STATS], overall, "all_stats.csv"),
            Table("ComputeOpPerRankStatsByOpType", [*kind, *STATS, "Rank"], by_types, "rank_stats_by_optype.csv"),
        ]
        if not self.exclude_op_name:
            columns = ["OpName", *kind, "InputShapes", *STATS, "Rank"]
            tables.append(Table("ComputeOpPerRankStatsByOpName", columns, by_names, "rank_stats_by_opname.csv"))
        return tables
