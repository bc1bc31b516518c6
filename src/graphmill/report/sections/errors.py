"""Where each model is wrong."""

from __future__ import annotations

import math

from graphmill.ingest.label_rules import NUMBER
from graphmill.pages.blocks import Html, LegendKey, Meter, figures, folded, quiet, table
from graphmill.pages.charts import lines
from graphmill.report.experiment import ExampleGroup
from graphmill.report.groups import bucket_name
from graphmill.report.sections.common import Shown, cell, line, run_legend, union

OPEN_ROWS, MAX_ROWS, MIN_DRAWN = 12, 2000, 20

Division = dict[LegendKey, dict[str | int, ExampleGroup]]  # One way of dividing the examples, in each run that has it.


def errors(experiments: Shown) -> Html:
    found = {key: experiment.errors for key, experiment in experiments.items() if experiment.errors}
    divisions: dict[tuple[str, str], Division] = {}
    for key, one in found.items():
        for by, groups in one.by.items():
            divisions.setdefault((by, next(iter(groups[0].metrics))), {})[key] = {group.name: group for group in groups}
    charts, tables = {}, ""
    for (by, metric), division in divisions.items():
        if by.startswith("degree"):
            charts[f"{metric} by {by}"] = _by_degree(by, metric, division)
        elif by == "period":
            charts[f"{metric} by {by}"] = _by_period(metric, division)
        else:
            tables += f"<h3>By {by}, the worst first</h3>{_by_name(by, metric, division)}"
    for key, one in found.items():
        if one.confusions:
            rows = [[c.truth, c.predicted, cell(c.examples), f"{c.share:.1%}"] for c in one.confusions]
            charts[f"The commonest mistakes of {key.name}"] = table(
                [["Class", "Taken for", "Examples", "Of the class"], *rows]
            )
    notes = union([f"{one.examples:,} examples of the {one.split} split."] for one in found.values())
    if len(notes) > 1:
        notes = [f"{key.name}: {one.examples:,} examples of the {one.split} split." for key, one in found.items()]
    words = " ".join([*notes, *union([one.note] for one in found.values())])
    return quiet(words) + run_legend(found, experiments) + figures(charts) + tables if found else ""


def _by_degree(by: str, metric: str, division: Division) -> Html:
    """A few examples would swing the line, so their groups are in the table alone."""
    least = _least_examples(division)
    enough = {key: [one for one in groups.values() if one.examples >= least] for key, groups in division.items()}
    buckets = sorted(union([one.name for one in groups] for groups in enough.values()))
    drawn = [
        line(key, [buckets.index(one.name) for one in groups], [one.metrics[metric] for one in groups])
        for key, groups in enough.items()
    ]
    names = [name if len(name) < 6 else name.partition("-")[0] + "+" for name in map(bucket_name, buckets)]
    rows = _rows(by, metric, division, {bucket: bucket_name(bucket) for bucket in sorted(union(division.values()))})
    title = "As a table" + f", with the groups of under {least} examples" * (len(rows) - 1 > len(buckets))
    return lines(f"{metric} by {by}", by, drawn, names=names) + folded(title, table(rows))


def _by_period(metric: str, division: Division) -> Html:
    """Each goes by its first time."""
    names = [*map(str, union(division.values()))]
    names.sort(key=lambda name: (float(name) if NUMBER.fullmatch(name) else math.inf, name))
    drawn = [
        line(key, [names.index(str(name)) for name in groups], [one.metrics[metric] for one in groups.values()])
        for key, groups in division.items()
    ]
    rows = _rows("from", metric, division, {name: name for name in names})
    return lines(f"{metric} by period", "period", drawn, names=names) + folded("As a table", table(rows))


def _by_name(by: str, metric: str, division: Division) -> Html:
    """A rare group's low score may be chance, so those have a list of their own."""

    def score(name: str | int) -> tuple[float, int]:
        groups = [own[name] for own in division.values() if name in own]
        return sum(group.metrics[metric] or 0 for group in groups) / len(groups), -max(one.examples for one in groups)

    def listed(names: list[str | int]) -> Html:
        header, *rows = _rows(by, metric, division, {name: str(name) for name in names[:MAX_ROWS]})
        if len(division) == 1:
            ((key, groups),) = division.items()
            header.append("")
            for row, name in zip(rows, names, strict=False):
                row.append(Meter(groups[name].metrics[metric] or 0, key.css))
        more = folded(f"The next {len(rows) - OPEN_ROWS:,} of {len(names):,}", table([header, *rows[OPEN_ROWS:]]))
        return table([header, *rows[:OPEN_ROWS]]) + more * (len(rows) > OPEN_ROWS)

    names, least = sorted(union(division.values()), key=score), _least_examples(division)
    rare = dict.fromkeys(name for name in names if -score(name)[1] < least)
    others = folded(f"{len(rare):,} more, of under {least} examples each", listed([*rare])) if rare else ""
    return listed([name for name in names if name not in rare]) + others


def _least_examples(division: Division) -> int:
    return min(MIN_DRAWN, max(group.examples for groups in division.values() for group in groups.values()) // 4)


def _rows(by: str, metric: str, division: Division, names: dict[str | int, str]) -> list[list[str | Meter]]:
    """Every metric of one run, or the first metric of each of several."""
    metrics = union(group.metrics for own in division.values() for group in own.values())
    columns = [(key, name) for key in division for name in ([metric] if len(division) > 1 else metrics)]
    titles = [f"{name}, {key.name}" if len(division) > 1 else name for key, name in columns]
    rows: list[list[str | Meter]] = [[by.capitalize(), "Examples", *titles]]
    for name, label in names.items():
        groups = {key: own[name] for key, own in division.items() if name in own}
        values = [groups[key].metrics[column] if key in groups else None for key, column in columns]
        counts = " / ".join(union([cell(group.examples)] for group in groups.values()))
        rows.append([label, counts, *map(_aligned, values)])
    return rows


def _aligned(value: float | None) -> str:
    return f"{value:.3f}" if value is not None and (value == 0 or 0.01 < value < 100) else cell(value)
