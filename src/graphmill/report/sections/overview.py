"""Results and settings, with a column for each experiment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphmill.pages.blocks import Html, beside, folded, quiet, table
from graphmill.report.sections.common import Shown, cell, union
from graphmill.report.sections.verdicts import set_letters


def results(experiments: Shown) -> Html:
    notes = [f"{key.name}: {note}" for key, experiment in experiments.items() for note in experiment.notes]
    sets = set_letters([*experiments.values()])
    parts = (
        [{"held-out set": sets.get(one.name)} | one.scores for one in experiments.values()],
        [experiment.summary for experiment in experiments.values()],
    )
    header = ["", *(key.name for key in experiments)]
    tables = [table([header, *rows]) for rows in map(_rows, parts) if rows]
    return "".join(map(quiet, notes)) + beside(*tables)


def settings(experiments: Shown) -> Html:
    header, rows = (
        ["", *(key.name for key in experiments)],
        _rows([experiment.settings for experiment in experiments.values()]),
    )
    differing = [row for row in rows if len(set(row[1:])) > 1]
    content = quiet("Those that differ:") + table([header, *differing]) if differing else ""
    return content + folded("All settings", table([header, *rows])) if rows else ""


def _rows(columns: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    values = {name: [column.get(name) for column in columns] for name in union(columns)}
    return [[name, *map(cell, row)] for name, row in values.items() if any(value is not None for value in row)]
