"""The slices of a config, read one ahead of the trainer on a thread of their own."""

from __future__ import annotations

import logging
import queue
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from graphmill.store import open_store
from graphmill.store.records import Records, join
from graphmill.stream.appending import as_catalogue
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.ledger import Cursor
from graphmill.stream.sources.arrivals import HISTORY, Arrival, Waiting
from graphmill.stream.sources.folders import Folders
from graphmill.stream.sources.nodes import TimedNodes
from graphmill.stream.sources.reading import Reader
from graphmill.stream.sources.remote import Location, Unreachable
from graphmill.stream.sources.table import replay
from graphmill.support.threads import run_serially

_RETRIES = 5  # after a file system's failure, each after twice as long a pause
_MOST_NOTICES = 1000

log = logging.getLogger("graphmill")


class Feed:
    def __init__(self, config: Config, cursor: Cursor, until: int | None) -> None:
        self._config, self._cursor, self._until = config, cursor, until
        data, self._reader = config.data, Reader(config.data, cursor.features, cursor.headings)
        self._location = self._locate(data.path)
        if self._location.is_local and not self._location.exists():
            raise config.file.fault(("data", "path"), f"{self._location.url} does not exist. Create it, or correct it.")
        self._is_table = self._location.is_table()
        if data.node_time is not None and not (self._is_table and data.nodes):
            raise config.file.fault(("data", "node_time"), "is for `nodes` beside one table of edges. Leave it out.")
        self._nodes = self._read_nodes() if data.nodes or data.features else None
        self.catalogue: Records | None = None
        """Nodes without a time of their own. Each joins the first slice that names it."""
        if self._nodes and self._nodes.times is None:
            self.catalogue, self._nodes = as_catalogue(self._nodes.records), None
        self._items: queue.Queue[Arrival | Waiting | BaseException | None] = queue.Queue()
        self._room, self._closed = threading.Semaphore(1), threading.Event()
        self._thread = threading.Thread(target=self._fill, name="graphmill-feed", daemon=True)
        self._once = _Once(self._thread)

    def __enter__(self) -> Feed:
        log.addFilter(self._once)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._room.release()
        self._thread.join(30)  # Arrow's threads must not be at work when Python ends.
        log.removeFilter(self._once)

    def next(self, timeout: float) -> Arrival | Waiting | None:
        """None at the end. A slice's fault is raised only in its turn, after the slices before it."""
        try:
            item = self._items.get(timeout=timeout)
        except queue.Empty:
            return Waiting("", 0)
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Arrival):
            self._room.release()
        return item

    def _fill(self) -> None:
        run_serially()
        try:
            self._room.acquire()
            reason = None
            for item in self._with_retries():
                if isinstance(item, Arrival):
                    self._cursor, reason = item.cursor, None
                    self._items.put(item)
                    del item
                    self._room.acquire()
                else:
                    if item.reason != reason:
                        self._items.put(item)
                    reason = item.reason
                    self._closed.wait(item.seconds)
                if self._closed.is_set():
                    return
            self._items.put(None)
        except BaseException as error:
            self._items.put(error)

    def _with_retries(self) -> Iterator[Arrival | Waiting]:
        failures = 0
        while True:
            try:
                for item in self._arrivals():
                    failures = 0
                    yield item
                return
            except Unreachable as error:
                failures += 1
                if failures > _RETRIES or self._location.is_local:
                    raise
                log.warning(f"{error} Trying again.")
                yield Waiting(f"{self._location.url} to answer", (self._config.poll or 1.0) * 2**failures)

    def _arrivals(self) -> Iterator[Arrival | Waiting]:
        config, cursor = self._config, self._cursor
        wants_history = cursor.index is None and config.data.history not in (None, EARLIER)
        history = (
            self._reader.read_graph(open_store(config.locate(str(config.data.history)))) if wants_history else None
        )
        items: Iterator[Arrival | Waiting]
        if self._is_table:
            items = replay(config, self._location, self._reader, self._nodes, cursor, self._until)
        else:
            items = Folders(config, self._location, self._reader).arrivals(cursor, self._until)
        for item in items:
            if history and isinstance(item, Arrival):  # It stands just before the first slice, whichever that is.
                before = msgspec.structs.replace(item.cursor, index=item.index - 1, taken={})
                yield Arrival(item.index - 1, HISTORY, before, join([history]), len(history.sources))
                history = None
            yield item

    def _locate(self, written: str) -> Location:
        return Location(self._config.locate(written), self._config.data.storage_options)

    def _read_nodes(self) -> TimedNodes:
        data = self._config.data
        with ExitStack() as stack:
            paths: list[Path | None] = [
                stack.enter_context(self._locate(name).local([""]))[0] if name else None
                for name in (data.nodes, data.features)
            ]
            return self._reader.read_nodes(*paths)


class _Once(logging.Filter):
    """The readers say how they took a file. That is said for the first slice, and not for each one after it."""

    def __init__(self, thread: threading.Thread) -> None:
        super().__init__()
        self._thread, self._said = thread, set[tuple[str, str]]()

    def filter(self, record: logging.LogRecord) -> bool:
        with suppress(ValueError):
            if record.thread == self._thread.ident and "ingest" in Path(record.pathname).parts:
                notice = record.funcName, re.sub(r"\[.*\]|\d+", "", record.getMessage().split(": ", 1)[-1])
                if notice in self._said or len(self._said) > _MOST_NOTICES:
                    return False
                self._said.add(notice)
        return True
