"""A page in one file, with no script and nothing to fetch. Arguments are text, and escaped, unless they are `Html`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from graphmill.pages.svg import CHARACTER
from graphmill.support.files import starts_with

Html: TypeAlias = str

COLOURS = 10  # The classes c0, c1 and so on. `rest` is grey.

_TABLE_WIDTHS = 320, 420, 510, 700, 900, 1100  # The style sheet has a class for each.
_UNBROKEN, _LONGEST = 12, 200  # characters: of a word that stays on one line, and of a cell

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1>{body}</body></html>
"""


def is_page(path: Path) -> bool:
    """Whether `page` made this file."""
    return starts_with(path, re.escape(_PAGE.partition("{title}")[0].encode()))


class LegendKey(NamedTuple):
    """What a colour stands for."""

    name: str
    css: str


class Meter(NamedTuple):
    """A table's cell that is a bar."""

    share: float
    css: str


def page(title: str, top: Html, sections: Mapping[str, Html]) -> Html:
    """A section without content is left out."""
    body = "".join(
        f"<section><h2>{escape(name)}</h2>{content}</section>\n" for name, content in sections.items() if content
    )
    return _PAGE.format(
        title=escape(title), style=Path(__file__).with_name("page.css").read_text("utf-8"), body=top + body
    )


def table(cells: Sequence[Sequence[str | Meter]]) -> Html:
    """The first row is the header. Where the table has no room, each row is a card that names its columns."""
    header, *rows = cells
    titles = [cell if isinstance(cell, str) else "" for cell in header]
    words = (
        [len(word) for cell in column if isinstance(cell, str) for word in cell.split()]
        for column in zip(*cells, strict=True)
    )
    needed = sum(CHARACTER * min(max(lengths, default=5), _UNBROKEN) + 18 for lengths in words)
    room = next((width for width in _TABLE_WIDTHS if needed <= width), "all")
    body = "".join(f"<tr>{''.join(map(_cell, row, titles))}" for row in rows)
    head = "".join(f"<th{_css(title)}>{escape(title)}" for title in titles)
    return f'<div class="table"><table class="needs-{room}"><thead><tr>{head}<tbody>{body}</table></div>'


def beside(*parts: Html) -> Html:
    """In a row, where there is room."""
    return f'<div class="beside">{"".join(parts)}</div>'


def card(kind: Literal["good", "bad", "note"], text: str, detail: str = "") -> Html:
    return f'<div class="card {kind}">{paragraph(text)}{detail and quiet(detail)}</div>'


def legend(keys: Iterable[LegendKey]) -> Html:
    shown = (f'<span><span class="key {key.css}"></span>{escape(key.name)}</span>' for key in keys)
    return f'<p class="legend">{"".join(shown)}</p>'


def figures(titled: Mapping[str, Html]) -> Html:
    """Two in a row, where there is room. An empty one is left out."""
    shown = [f"<figure><h3>{escape(title)}</h3>{content}</figure>" for title, content in titled.items() if content]
    return f'<div class="figures">{"".join(shown)}</div>' if shown else ""


def folded(title: str, content: Html) -> Html:
    return f"<details><summary>{escape(title)}</summary>{content}</details>"


def paragraph(text: str) -> Html:
    return f"<p>{escape(text)}</p>"


def quiet(text: str) -> Html:
    return f'<p class="quiet">{escape(text)}</p>'


def _cell(cell: str | Meter, title: str) -> Html:
    if isinstance(cell, Meter):
        return f'<td><span class="meter {cell.css}" style="width:{100 * min(max(cell.share, 0), 1):.1f}%"></span>'
    shown = escape(cell) if len(cell) <= _LONGEST else f'<span title="{escape(cell)}">{escape(cell[:_LONGEST])}…</span>'
    return f'<td data-name="{escape(title)}"{_css(cell)}>{shown}'


def _css(cell: str) -> Html:
    """A card that a mere number heads gets the column's name before it."""
    if cell.isdigit() and len(cell) <= _UNBROKEN:
        return ' class="numbered"'
    return ' class="long"' * any(len(word) > _UNBROKEN for word in cell.split())
