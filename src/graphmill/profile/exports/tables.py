"""A result table, and its forms: SQLite, CSV and a notebook. Names from traces stay text in each."""

import csv
import json
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from graphmill.support.spreadsheets import Escaper

_SQL_TYPES = {int: "INTEGER", float: "REAL", str: "TEXT"}
_NS_PER = {"Us": 1e3, "Ms": 1e6}


class Table(Struct):
    """Cells are int, float, str or None. In a CSV file, columns whose names end in Ns are given in `unit`."""

    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    file: str = ""  # the CSV file's name, if it is not `name`.csv
    unit: str = "Us"
    numbered: bool = False  # In the database, rows lead with an `index` column.


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def write_to_database(db: sqlite3.Connection, table: Table) -> None:
    columns, rows = list(table.columns), table.rows
    if table.numbered:
        columns, rows = ["index", *columns], [(number, *row) for number, row in enumerate(rows)]
    first = [next((row[index] for row in rows if row[index] is not None), 0.0) for index in range(len(columns))]
    typed = (f"{quoted(name)} {_SQL_TYPES.get(type(cell), '')}" for name, cell in zip(columns, first, strict=True))
    db.execute("BEGIN")
    db.execute(f"CREATE TABLE {quoted(table.name)} ({', '.join(typed)})")
    db.executemany(f"INSERT INTO {quoted(table.name)} VALUES ({', '.join('?' * len(columns))})", rows)
    db.execute("COMMIT")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]], escaper: Escaper) -> None:
    def text(cell: Any) -> Any:
        return escaper.cell(cell.replace("\0", "\ufffd")) if isinstance(cell, str) else cell

    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(text, columns))
        writer.writerows(map(text, row) for row in rows)


def write_table_csv(path: Path, table: Table, escaper: Escaper) -> None:
    timed, size = [name.endswith("Ns") for name in table.columns], _NS_PER[table.unit]
    columns = [f"{name[:-2]}({table.unit})" if name.endswith("Ns") else name for name in table.columns]
    rows = (
        [cell / size if ns and cell is not None else cell for cell, ns in zip(row, timed, strict=True)]
        for row in table.rows
    )
    write_csv(path, columns, rows, escaper)


def notebook(title: str, files: dict[str, str]) -> str:
    """A notebook that loads each table's CSV file with pandas, shows it, and charts its largest totals."""
    helper = """import pandas as pd


def show(file):
    table = pd.read_csv(file)
    display(table)
    total = next((name for name in table if name.startswith(("Sum", "totalTime", "CannDuration("))), None)
    if total:
        largest = table.groupby(table.columns[0])[total].sum().nlargest(15).to_frame()
        display(largest.style.format_index(escape="html").bar(color="lightsteelblue"))"""
    sources = [("markdown", f"# {title}"), ("code", helper)]
    for name, file in files.items():
        sources += [("markdown", f"## {name}"), ("code", f"show({file!r})")]
    unrun: dict[str, Any] = {"execution_count": None, "outputs": []}
    cells = [
        {"cell_type": kind, "metadata": {}, "source": text} | (unrun if kind == "code" else {})
        for kind, text in sources
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return json.dumps(
        {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 4}, indent=1
    )
