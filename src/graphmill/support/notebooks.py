"""Tables and progress bars in Jupyter. They are plain HTML, so they need no widgets, and IPython is never imported."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_REFRESH_SECONDS = 0.25
_LONGEST_CELL = 120


def kernel() -> Any:
    """IPython's shell if this is a notebook's process, else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    text = "" if value is None else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], notes: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell_text(cell))}</{tag}>" for cell in cells) + "</tr>"

    table = (
        f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )
    below = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
    # The classes keep a notebook from setting text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{below}</div>'


class _Bars:
    """A cell's bars share one output, which is empty again once they have ended. One that ends soon never shows."""

    def __init__(self) -> None:
        self._lock, self._lines = threading.Lock(), dict[object, str]()
        self._output: Any = None
        self._cell = -1

    def show(self, key: object, line: str | None) -> None:
        with self._lock:
            if line is None and key not in self._lines:
                return
            self._lines = {other: text for other, text in (self._lines | {key: line}).items() if text is not None}
            content = {"text/html": "".join(self._lines.values()), "text/plain": ""}
            if self._cell == (cell := kernel().execution_count):
                self._output.update(content, raw=True)
            else:
                self._cell, self._output = (
                    cell,
                    sys.modules["IPython.display"].display(content, raw=True, display_id=True),
                )


_bars = _Bars()


@contextmanager
def notebook_progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    done, shown, key = 0, time.monotonic(), object()

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown >= _REFRESH_SECONDS:
            share, words = f' value="{done:d}" max="{total:d}"' if total else "", html.escape(f"{description} {note}")
            _bars.show(key, f"<div><progress{share}></progress> {words}</div>")
            shown = time.monotonic()

    try:
        yield advance
    finally:
        _bars.show(key, None)
