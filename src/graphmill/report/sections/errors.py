"""Where each model is wrong."""

from __future__ import annotations

from graphmill.pages.blocks import Html, Key, Meter, figures, folded, quiet, table
from graphmill.pages.charts import lines
from graphmill.report.groups import bucket_name
from graphmill.report.sections.common import Shown, cell, line, run_legend, union
from graphmill.report.study import Group

OPEN_ROWS, MOST_ROWS = 12, 2000

Division = dict[Key, dict[str | int, Group]]  # One way of dividing the examples, in each run that has it.


def errors(studies: Shown) -> Html:
    found = {key: study.errors for key, study in studies.items() if study.errors}
    notes = [f"{key.name}: {one.examples:,} examples of the {one.split} split." for key, one in found.items()]
    divisions: dict[tuple[str, str], Division] = {}
    for key, one in found.items():
        for by, groups in one.by.items():
            divisions.setdefault((by, next(iter(groups[0].metrics))), {})[key] = {group.name: group for group in groups}
    charts, tables = {}, ""
    for (by, metric), division in divisions.items():
        if by.startswith("degree"):
            charts[f"{metric} by {by}"] = _by_degree(by, metric, division)
        else:
            tables += f"<h3>By {by}, those that lose most first</h3>{_by_name(by, metric, division)}"
    for key, one in found.items():
        if one.confusions:
            rows = [[c.truth, c.predicted, cell(c.examples), f"{c.share:.1%}"] for c in one.confusions]
            charts[f"The commonest mistakes of {key.name}"] = table(
                [["Class", "Taken for", "Examples", "Of the class"], *rows]
            )
    words = " ".join([*notes, *union([one.note] for one in found.values())])
    return quiet(words) + run_legend(found, studies) + figures(charts) + tables if found else ""


def _by_degree(by: str, metric: str, division: Division) -> Html:
    buckets = sorted(union(division.values()))
    drawn = [
        line(key, [*map(buckets.index, groups)], [group.metrics[metric] for group in groups.values()])
        for key, groups in division.items()
    ]
    names = [*map(bucket_name, buckets)]
    rows = _rows(by, metric, division, dict(zip(buckets, names, strict=True)))
    short = [name.partition("-")[0] + "+" * ("-" in name) for name in names]
    return lines(f"{metric} by {by}", by, drawn, names=short) + folded("As a table, with counts", table(rows))


def _by_name(by: str, metric: str, division: Division) -> Html:
    """By the examples that are lost, since a rare group's low score may be chance."""

    def lost(name: str | int) -> float:
        groups = [own[name] for own in division.values() if name in own]
        return sum(group.examples * (1 - (group.metrics[metric] or 0)) for group in groups)

    names = sorted(union(division.values()), key=lost, reverse=True)
    header, *rows = _rows(by, metric, division, {name: str(name) for name in names[:MOST_ROWS]})
    if len(division) == 1:
        ((key, groups),) = division.items()
        header.append(metric)
        for row, name in zip(rows, names, strict=False):
            row.append(Meter(groups[name].metrics[metric] or 0, key.css))
    more = f"The next {len(rows) - OPEN_ROWS:,} of {len(names):,}"
    return table([header, *rows[:OPEN_ROWS]]) + folded(more, table([header, *rows[OPEN_ROWS:]])) * (
        len(rows) > OPEN_ROWS
    )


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
        rows.append(
            [
                label,
                counts,
                *("-" if value is None else f"{value:.3f}" if 1e-3 < value < 100 else cell(value) for value in values),
            ]
        )
    return rows
