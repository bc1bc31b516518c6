"""Results and settings, with a column for each study."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphmill.pages.blocks import Html, folded, quiet, table
from graphmill.report.sections.common import Shown, cell, union


def results(studies: Shown) -> Html:
    notes = [f"{key.name}: {note}" for key, study in studies.items() for note in study.notes]
    rows, names = _rows([study.summary for study in studies.values()]), [key.name for key in studies]
    half = (len(rows) + 1) // 2
    parts = [rows[:half], rows[half:]] if len(studies) <= 2 and half > 5 else [rows]
    tables = "".join(table([["", *names], *part]) for part in parts)
    return "".join(map(quiet, notes)) + f'<div class="beside">{tables}</div>'


def settings(studies: Shown) -> Html:
    header, rows = ["", *(key.name for key in studies)], _rows([study.settings for study in studies.values()])
    differing = [row for row in rows if len(set(row[1:])) > 1]
    content = quiet("Those that differ:") + table([header, *differing]) if differing else ""
    return content + folded("All settings", table([header, *rows])) if rows else ""


def _rows(columns: list[Mapping[str, Any]]) -> list[list[str]]:
    values = {name: [column.get(name) for column in columns] for name in union(columns)}
    return [[name, *map(cell, row)] for name, row in values.items() if any(value is not None for value in row)]
