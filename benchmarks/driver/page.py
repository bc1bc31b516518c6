"""The figures that stand between markers in a Markdown page."""

import json
import re
from contextlib import suppress
from itertools import groupby


def _region(page: str, name: str) -> re.Match[str]:
    found = re.search(rf"<!-- figures: {name} -->\n(.*?)<!-- end: {name} -->", page, re.DOTALL)
    if not found:
        raise LookupError(f"the page has no markers for {name}")
    return found


def names(page: str) -> list[str]:
    return re.findall(r"<!-- figures: (\w+) -->", page)


def figures(page: str, name: str) -> str:
    return _region(page, name)[1].strip()


def with_figures(page: str, name: str, markdown: str) -> str:
    start, end = _region(page, name).span(1)
    return f"{page[:start]}\n{markdown.strip()}\n\n{page[end:]}"


def table(header, rows) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def as_markdown(printed: str) -> str:
    """Lines of JSON objects with the same keys become a table. Each table gets the blank lines that Markdown needs."""

    def kind(line):
        with suppress(ValueError):
            if isinstance(fields := json.loads(line), dict):
                return tuple(fields)
        return "table" if line.startswith("|") else bool(line.strip())

    blocks = []
    for keys, lines in groupby(printed.splitlines(), kind):
        if isinstance(keys, tuple):
            header = [key.replace("_", " ").capitalize() for key in keys]
            blocks.append(table(header, (json.loads(line).values() for line in lines)))
        elif keys:
            blocks.append("\n".join(line.strip() for line in lines))
    return "\n\n".join(blocks)


def cell(markdown: str, row: str, column: str) -> str:
    """Of the first row, and the column of its table, that begin so."""
    for block in markdown.split("\n\n"):
        header, *rows = ([one.strip().lower() for one in line.split("|")[1:-1]] for line in block.splitlines())
        at = next((at for at, title in enumerate(header) if title.startswith(column.lower())), None)
        for cells in rows:
            if at is not None and cells and cells[0].startswith(row.lower()):
                return cells[at]
    raise LookupError(f"the figures have no row {row!r} with a column {column!r}")
