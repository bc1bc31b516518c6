"""Progress bars on stderr. Notices go through `logging`, under the name "graphmill"."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphmill.support.notebooks import kernel, notebook_progress


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note="")`. The bar shows on a terminal or in a notebook, and then vanishes."""
    if total == 0 or not (sys.stderr.isatty() or kernel()) or logging.getLogger("graphmill").disabled:
        yield lambda amount=1, note="": None
        return
    if kernel():
        with notebook_progress(description, total) as advance:
            yield advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(description, total=total, note="")
        yield lambda amount=1, note="": bars.update(task, advance=amount, note=note)


@contextmanager
def quietly() -> Iterator[None]:
    """Without this thread's notices, as for a run inside another. Warnings and progress bars stay."""
    log, thread = logging.getLogger("graphmill"), threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or record.thread != thread

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)
