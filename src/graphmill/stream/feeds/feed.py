"""The slices of a config, read one ahead of the trainer on a thread of their own."""

from __future__ import annotations

import logging
import queue
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from graphmill.store import open_store
from graphmill.store.records import UNDATED, Records, join
from graphmill.store.row_tables import ARRIVAL, SOURCE, between, numbers
from graphmill.stream.appending import as_catalogue
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.feeds.arrivals import HISTORY, Arrival, Rewind, Waiting
from graphmill.stream.feeds.folders import FolderFeed
from graphmill.stream.feeds.gaps import advance
from graphmill.stream.feeds.growing import until_written
from graphmill.stream.feeds.reading import SliceReader, with_held_out
from graphmill.stream.feeds.remote import Location, Unreachable
from graphmill.stream.feeds.rows import RowReader
from graphmill.stream.feeds.standing import read_standing, with_examples
from graphmill.stream.feeds.table import replay
from graphmill.stream.feeds.whole_graphs import row_reader
from graphmill.stream.ledger import Cursor, InputSchema
from graphmill.support.threads import run_serially

_RETRIES = 5  # after a file system's failure, each after twice as long a pause
_MOST_NOTICES = 1000
_Item = Arrival | Rewind | Waiting

log = logging.getLogger("graphmill")


class Feed:
    def __init__(self, config: Config, cursor: Cursor, until: int | None) -> None:
        self._config, self._cursor, self._until = config, cursor, until
        data, self._reader = config.data, SliceReader(config.data, cursor.features, cursor.headings, config.interval)
        self._reader.keeps_times = config.searches
        if config.by_table:
            self._reader = row_reader(config)
        self._reader.reading = InputSchema() if cursor.index is None else cursor.reading
        self._location = self._locate(data.path)
        if self._location.is_local and not self._location.exists():
            raise config.file.fault(("data", "path"), f"{self._location.url} does not exist. Create it, or correct it.")
        self._is_table = self._location.is_table()
        if data.graph_id is not None and self._is_table:
            raise config.file.fault(
                ("data", "path"), "is one table, and whole graphs have several. Give a folder of slices."
            )
        if data.node_time is not None and self._is_table and not data.nodes:
            raise config.file.fault(("data", "node_time"), "is a column of `nodes`, and there are none. Give them.")
        self._history = self._read_history()  # First, since its encoding holds for all that follows.
        self._nodes: Records | None = None  # those that come at their own times
        self.catalogue: Records | None = None  # Each of these joins the first slice that names it.
        if isinstance(self._reader, RowReader):
            self._nodes, self.catalogue = read_standing(config, self._reader, self._is_table)
        elif data.nodes or data.features:
            self._nodes, self.catalogue = _by_time(self._read_nodes(), config)
            if cursor.reading and self._reader.reading:  # An earlier start has counted and judged these labels.
                judged = {name: getattr(cursor.reading, name) for name in ("label_rows", "numeric_labels")}
                self._reader.reading = replace(self._reader.reading, **judged)
        self._items: queue.Queue[_Item | BaseException | None] = queue.Queue()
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

    def next(self, timeout: float) -> _Item | None:
        """None at the end. A slice's fault is raised only in its turn, after the slices before it."""
        try:
            item = self._items.get(timeout=timeout)
        except queue.Empty:
            return Waiting("", 0)
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Arrival | Rewind):
            self._room.release()
        return item

    def _fill(self) -> None:
        run_serially()
        try:
            self._room.acquire()
            reason = None
            for item in self._with_retries():
                if isinstance(item, Arrival | Rewind):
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

    def _with_retries(self) -> Iterator[_Item]:
        failures = 0
        while True:
            try:
                rewound = False
                for item in self._arrivals():
                    failures, rewound = 0, isinstance(item, Rewind)
                    yield item
                if not rewound:
                    return
                if self._cursor.index is not None:
                    self._reader.settled = self._cursor.features, self._cursor.headings, self._cursor.reading
            except Unreachable as error:
                failures += 1
                if failures > _RETRIES or self._location.is_local:
                    raise
                log.warning(f"{error} Trying again.")
                yield Waiting(f"{self._location.url} to answer", (self._config.poll or 1.0) * 2**failures)

    def _arrivals(self) -> Iterator[_Item]:
        config, cursor = self._config, self._cursor
        self._history = self._history or self._read_history()
        items: Iterator[_Item]
        if self._is_table:
            items = replay(config, self._location, self._reader, self._nodes, cursor, self._until)
        else:
            items = FolderFeed(config, self._location, self._reader).arrivals(cursor, self._until)
            items = _with_nodes(items, self._nodes, config, cursor.index) if self._nodes else items
        for item in items:
            if self._history and isinstance(item, Arrival):  # It stands just before the first slice, whichever that is.
                latest = _latest(self._history)
                if config.interval.dated and latest >= config.interval.start(item.index + 1):
                    after = config.interval.label(config.interval.index(latest))
                    what = "rows" if config.by_table else "edges"
                    raise config.file.fault(
                        ("data", "history"),
                        f"has {what} of {after}, which would tell the future of the first slice, {item.label}. "
                        "Give a `start` after it, or a store of earlier data.",
                    )
                before = self._reader.noted_in(replace(advance(config, cursor, item.index), index=item.index - 1))
                history, self._history = join([self._history]), None
                yield Arrival(item.index - 1, HISTORY, before, history, len(history.sources) + history.table_rows)
                del history
            yield item

    @property
    def may_have_labels(self) -> bool:
        """Folders may bring them at any time. Beside a table, all that there are have been read."""
        sources = self._nodes, self.catalogue, self._history
        return not self._is_table or self._cursor.index is not None or any(len(one.labels) for one in sources if one)

    def _read_history(self) -> Records | None:
        if self._cursor.index is not None or self._config.data.history in (None, EARLIER):
            return None
        graph = open_store(self._config.locate(str(self._config.data.history)))
        if isinstance(self._reader, RowReader):
            return with_examples(self._config, self._reader, self._reader.read_graph(graph))
        return self._reader.read_graph(with_held_out(graph) if self._config.searches else graph)

    def _locate(self, written: str) -> Location:
        return Location(self._config.locate(written), self._config.data.storage_options)

    def _read_nodes(self) -> Records:
        data = self._config.data
        for location in map(self._locate, filter(None, (data.nodes, data.features))):
            for waiting in until_written(location, self._config.settle, location.poll(self._config.poll)):
                time.sleep(waiting.seconds)
        with ExitStack() as stack:
            paths: list[Path | None] = [
                stack.enter_context(self._locate(name).local([""]))[0] if name else None
                for name in (data.nodes, data.features)
            ]
            return self._reader.read_nodes(paths[0], paths[1], ahead=True)


def _latest(history: Records) -> int:
    """But for the few rows of a database that are dated ahead, as deliveries are."""
    if not history.tables:
        return int(history.edge_times.max(initial=UNDATED))
    times = np.sort(np.concatenate([numbers(table, ARRIVAL) for table in history.tables.values()]))
    is_database = not any(SOURCE in table.column_names for table in history.tables.values())
    return int(times[-1 - is_database * len(times) // 100])


def _by_time(nodes: Records, config: Config) -> tuple[Records | None, Records | None]:
    """The rows that come at their own times, in that order, and the catalogue. Features from before the start count."""
    skips = config.start is not None and config.data.history != EARLIER
    dated = nodes.feature_times >= (config.interval.start(config.start or 0) if skips else UNDATED + 1)
    features, labels = np.flatnonzero(dated), np.flatnonzero(nodes.label_times != UNDATED)
    timed = nodes.select(
        features=features[np.argsort(nodes.feature_times[features], kind="stable")],
        labels=labels[np.argsort(nodes.label_times[labels], kind="stable")],
    )
    timeless = nodes.select(features=np.flatnonzero(~dated), labels=np.flatnonzero(nodes.label_times == UNDATED))
    return timed if timed.row_bytes else None, as_catalogue(timeless.at(UNDATED)) if timeless.row_bytes else None


def _with_nodes(items: Iterator[_Item], nodes: Records, config: Config, last: int | None) -> Iterator[_Item]:
    """Each slice of folders gets the nodes that are dated since the one before."""
    for item in items:
        if isinstance(item, Arrival):
            first = last + 1 if last is not None else None if item.label == HISTORY else config.start
            bounds = UNDATED if first is None else config.interval.start(first), config.interval.start(item.index + 1)
            features, labels = (
                slice(*times.searchsorted(bounds)) for times in (nodes.feature_times, nodes.label_times)
            )
            tables = {name: between(table, *bounds) for name, table in nodes.tables.items()}
            own, last = (
                join([Records(tables=tables) if tables else nodes.select(features=features, labels=labels)]),
                item.index,
            )
            item.records, item.examples = join([own, item.records]), item.examples + len(own.ids) + own.table_rows
        yield item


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
