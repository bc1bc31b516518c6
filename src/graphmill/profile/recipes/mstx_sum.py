"""`-m mstx_sum`: the ranges that the user marked, on the framework's, the runtime's and the device's clock."""

from collections import Counter
from typing import Any

from graphmill.profile.exports.tables import Table
from graphmill.profile.numerics import ratio
from graphmill.profile.readers.capture import Capture
from graphmill.profile.recipes.recipe import Recipe
from graphmill.profile.recipes.statistics import extreme_ranks, stats_rows
from graphmill.profile.tables import Annotation, Timings, ints

# The table's name for a clock -> its CSV file's, and the field of Annotation.
_CLOCKS = {"Framework": ("fwk", "framework_ns"), "Cann": ("cann", "runtime_ns"), "Device": ("device", "device_ns")}
_COLUMNS = "Name Count MeanNs StdNs MinNs MinRank Q1Ns MedianNs Q3Ns MaxNs MaxRank SumNs Dispersion(%) StepId"


class MstxSum(Recipe):
    needs = (
        "marked ranges: Ascend profiles with mstx=True and export_type=db, or torch.profiler traces with "
        "record_function"
    )

    def read(self, capture: Capture) -> list[Annotation] | None:
        marks = capture.annotations()
        counts = Counter((mark.step, mark.name) for mark in marks)
        seen: Counter[tuple[int, str]] = Counter()
        for mark in marks:
            if counts[key := (mark.step, mark.name)] > 1:
                mark.name = f"{mark.name}_{seen[key]}"
                seen[key] += 1
        return marks or None

    def tables(self, ranks: dict[int, list[Annotation]]) -> list[Table]:
        rows: list[tuple[Any, ...]] = []
        for rank, marks in ranks.items():
            totals = {field: sum(getattr(mark, field) for mark in marks) for _, field in _CLOCKS.values()}
            for mark in marks:
                times = [(float(getattr(mark, field)), total) for field, total in totals.items()]
                rows.append(
                    (mark.name, *(v for ns, total in times for v in (ns, 100 * ratio(ns, total))), rank, mark.step)
                )
        rows.sort(key=lambda row: -row[4])
        columns = [
            "Name",
            *(f"{clock}Duration{end}" for clock in _CLOCKS for end in ("Ns", "Ratio(%)")),
            "Rank",
            "StepId",
        ]
        stats = {
            clock: Table(f"MSTXAll{clock}Stats", _COLUMNS.split(), _stats(ranks, field), f"all_{short}_stats.csv", "Ms")
            for clock, (short, field) in _CLOCKS.items()
        }
        return [stats.pop("Cann"), *stats.values(), Table("MSTXMarkStats", columns, rows, "mark_stats.csv", "Ms", True)]


def _stats(ranks: dict[int, list[Annotation]], field: str) -> list[tuple[Any, ...]]:
    marks = [mark for own in ranks.values() for mark in own]
    timings = Timings.of(((mark.name, str(mark.step)) for mark in marks), [getattr(mark, field) for mark in marks])
    described = stats_rows(timings)
    extremes = extreme_ranks(
        timings, ints([r for r, own in ranks.items() for _ in own]), [row[:2] for row in described]
    )
    rows = [
        (
            name,
            float(count),
            mean,
            std,
            least,
            fast,
            q1,
            middle,
            q3,
            most,
            slow,
            total,
            100 * ratio(most - q3, total),
            int(step),
        )
        for (name, step, count, mean, std, least, q1, middle, q3, most, total), (fast, slow) in zip(
            described, extremes, strict=True
        )
    ]
    return sorted(rows, key=lambda row: (row[-1], -row[-2]))
