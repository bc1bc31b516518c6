"""Slices in folders that are labelled by time, as in 20141101/0930/."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphmill.store.records import join
from graphmill.stream.clock import Span
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.ledger import Cursor
from graphmill.stream.sources.arrivals import HISTORY, Arrival, Fault, Waiting
from graphmill.stream.sources.reading import Parsed, Reader
from graphmill.stream.sources.remote import Entry, Location, Unreachable
from graphmill.support.errors import InputError

MAX_DEPTH, MAX_FILES = 8, 100_000  # in one slice
_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 10.0
_UNFINISHED = (".tmp", ".partial", ".part", ".crc", ".inprogress", "._copying_", ".swp", "~")
_MARKERS = ("done", "ready", "success", "thumbs.db", "desktop.ini")

log = logging.getLogger("graphmill")


@dataclass
class _Contents:
    files: list[Entry] = field(default_factory=list)
    markers: list[Entry] = field(default_factory=list)
    unmarked: bool = False  # Some file has no marker in its folder or in one above.
    unfinished: bool = False  # Some file is named as one that is being written.

    def newest(self) -> float | None:
        times = [entry.modified for entry in self.markers or self.files]
        return None if not times or None in times else max(filter(None, times), default=0.0)


class Folders:
    def __init__(self, config: Config, location: Location, reader: Reader) -> None:
        self._config, self._location, self._reader, self._marker = config, location, reader, config.data.ready_marker
        self._poll = max(0.01, config.poll or (_POLL_SECONDS if location.is_local else _REMOTE_POLL_SECONDS))
        self._spans: dict[str, Span | None] = {}  # by folder, as of the last look
        self._unchanged: dict[int, tuple[list[Entry], float]] = {}  # by slice: its files, and since when
        self._overdue_since: float | None = None

    def arrivals(self, cursor: Cursor, until: int | None) -> Iterator[Arrival | Waiting]:
        config = self._config
        slices: dict[int, list[Entry]] = {}
        while until is None or cursor.index is None or cursor.index < until:
            first = config.start if cursor.index is None else cursor.index + 1
            # While it catches up, one listing serves many slices. Not the last: that may have grown since.
            if first not in slices or first == max(slices):
                slices = self._slices(None if cursor.index is None else cursor.index + 1 - config.late)
            ahead = [index for index in slices if first is None or index >= first]
            chosen = self._choose(sorted(ahead), slices, first, until)
            if isinstance(chosen, str):
                slices = {}
                yield Waiting(chosen, self._poll)
                continue
            index, contents = chosen
            if until is not None and index > until:
                log.warning(f"the slice {config.interval.label(until)} is missing, and a later one exists")
                return
            if cursor.index is None and config.data.history == EARLIER:
                arrival = self._history(slices, cursor)
            else:
                arrival = self._take(index, contents, slices, cursor)
            cursor, self._overdue_since = arrival.cursor, None
            self._unchanged = {
                key: value for key, value in self._unchanged.items() if key > arrival.index - config.late
            }
            yield arrival

    def _slices(self, first: int | None) -> dict[int, list[Entry]]:
        """From slice `first` on, what each consists of: folders that lie within it, and loose files."""
        interval, slices, spans = self._config.interval, dict[int, list[Entry]](), dict[str, Span | None]()
        earliest = None if first is None else interval.start(first)

        def descend(folder: str, around: Span | None) -> None:
            for entry in self._location.list(folder):
                if _is_hidden(entry) and not (around and self._is_marker(entry)):
                    continue
                known = entry.name in self._spans
                span = spans[entry.name] = self._spans[entry.name] if known else self._span(entry, around)
                if span is None or (earliest is not None and span.stop <= earliest):
                    continue
                index = interval.index(span.start)
                if entry.is_folder and span != around and interval.index(span.stop - 1) != index:
                    descend(entry.name, span)
                elif not self._is_marker(entry):
                    slices.setdefault(index, []).append(entry)

        descend("", None)
        self._spans = spans
        return slices

    def _span(self, entry: Entry, around: Span | None) -> Span | None:
        """What is not labelled itself belongs to the start of the folder around it."""
        interval = self._config.interval
        if entry.is_folder:
            span = interval.span(entry.name) or around
        else:  # as in 20141101.tsv
            span = around or interval.span(entry.name.partition(".")[0])
        if span is None and not self._is_marker(entry):
            example = f"{interval.label(interval.index(1_414_834_200_000_000) if interval.dated else 1)}/"
            log.warning(f"{self._location.show(entry.name)}: is left out: its name is not a time, such as {example}")
        return span

    def _choose(
        self, ahead: list[int], slices: dict[int, list[Entry]], first: int | None, until: int | None
    ) -> tuple[int, _Contents] | str:
        """The next slice to learn, or what is awaited."""
        interval, wait = self._config.interval, self._config.wait
        awaited = f"the slice {interval.label(first)}" if first is not None else f"a slice in {self._location.url}"
        passed_unready = False
        for index in ahead:
            contents = self._contents(slices[index])
            if self._is_ready(index, contents, closed=index != ahead[-1] or index == until):
                if passed_unready or (first is not None and index != first):
                    self._overdue_since = self._overdue_since or time.monotonic()
                    if time.monotonic() - self._overdue_since < (wait or 0):
                        return awaited
                return index, contents
            if not passed_unready:
                what = f"{self._marker} in" if self._marker else "the files of"
                awaited = f"{what} {self._location.show(slices[index][0].name)}"
            if wait is None:  # Its data is coming, and skipping it was not asked for.
                break
            passed_unready = True
        return awaited

    def _is_ready(self, index: int, contents: _Contents, closed: bool) -> bool:
        """`closed`: nothing later is to be waited for."""
        if self._marker:
            return bool(contents.markers) and not contents.unmarked
        if not closed and (contents.unfinished or not any(entry.size for entry in contents.files)):
            return False
        files, since = self._unchanged.get(index, (None, 0.0))
        if files != contents.files:
            _, since = self._unchanged[index] = contents.files, time.monotonic()
        newest = contents.newest() if self._location.is_local else None  # Another machine's clock may differ.
        quiet = max(time.monotonic() - since, 0 if newest is None else time.time() - newest)
        return quiet >= self._config.settle or not (contents.files or contents.unfinished)

    def _contents(self, entries: Sequence[Entry]) -> _Contents:
        contents = _Contents()

        def walk(entries: Sequence[Entry], marked: bool, depth: int) -> None:
            markers = [entry for entry in entries if self._is_marker(entry)]
            contents.markers += markers
            for entry in entries:
                if depth > MAX_DEPTH or len(contents.files) > MAX_FILES:
                    limits = f"{MAX_FILES:,} files or {MAX_DEPTH} levels of folders"
                    raise InputError(f"{self._location.show(entry.name)}: its slice has over {limits}, the limits.")
                contents.unfinished |= _is_unfinished(entry)
                if _is_hidden(entry) or entry in markers:
                    continue
                if entry.is_folder:
                    walk(self._location.list(entry.name), marked or bool(markers), depth + 1)
                else:
                    contents.files.append(entry)
                    contents.unmarked |= not (marked or markers)

        above: list[Entry] = []  # A marker also covers the slices in the folders below it.
        for parent in {entry.name.rpartition("/")[0] for entry in entries} - {""} if self._marker else ():
            above += filter(self._is_marker, self._location.list(parent))
        walk([*entries, *above], False, 0)
        return contents

    def _is_marker(self, entry: Entry) -> bool:
        return not entry.is_folder and entry.name.rpartition("/")[2] == self._marker

    def _take(self, index: int, contents: _Contents, slices: dict[int, list[Entry]], cursor: Cursor) -> Arrival:
        started, interval = time.perf_counter(), self._config.interval
        first = index if cursor.first is None else cursor.first
        taken = {at: dict(files) for at, files in cursor.taken.items() if at >= index - self._config.late}
        arrival = Arrival(index, self._label(index, slices[index]), cursor, ready_at=contents.newest() or time.time())
        if cursor.index is not None and (missing := index - cursor.index - 1):
            ends = dict.fromkeys(interval.label(at) for at in (cursor.index + 1, index - 1))
            log.warning(f"the slice{'s' * (missing > 1)} {' to '.join(ends)}: missing or not ready, so skipped")
            arrival.missing = missing
        parts = []
        for earlier in sorted(at for at in slices if max(first, index - self._config.late) <= at < index):
            label = self._label(earlier, slices[earlier])
            if files := self._late_files(earlier, self._contents(slices[earlier]), taken):
                log.warning(f"{label}: {len(files):,} of its files came late, and are learned with {arrival.label}")
                parts.append(self._read(label, files, arrival, taken.setdefault(earlier, {})))
        arrival.late_examples = sum(part.rows for part in parts)
        parts.append(self._read(arrival.label, contents.files, arrival, taken.setdefault(index, {})))
        arrival.examples = parts[-1].rows
        arrival.records = join([part.records for part in parts]) if len(parts) > 1 else parts[0].records
        arrival.cursor = Cursor(index, first, taken, self._reader.schema, self._reader.headings)
        arrival.read_seconds = time.perf_counter() - started
        return arrival

    def _late_files(self, index: int, contents: _Contents, taken: dict[int, dict[str, int]]) -> list[Entry]:
        """A negative size stands for a file of a slice that was set aside. Once one is mended, all are tried again."""
        sizes = taken.get(index, {})
        for entry in contents.files:
            if 0 < sizes.get(entry.name, 0) != entry.size:
                log.warning(
                    f"{self._location.show(entry.name)}: changed after it was learned, and is not read again. "
                    "Put new rows in a new file, or use a `ready_marker`."
                )
                sizes[entry.name] = entry.size
        unread = [entry for entry in contents.files if sizes.get(entry.name, 0) <= 0 and entry.size]
        changed = any(sizes.get(entry.name) != _refused(entry) for entry in unread)
        return unread if changed and self._is_ready(index, contents, closed=True) else []

    def _read(self, label: str, files: list[Entry], arrival: Arrival, sizes: dict[str, int]) -> Parsed:
        try:
            with self._location.local([entry.name for entry in files]) as paths:
                parsed = self._reader.read_slice(paths)
        except InputError as error:
            if isinstance(error, Unreachable) or self._config.data.on_bad_slice == "stop":
                raise
            arrival.set_aside.append(Fault(label, str(error)))
            sizes |= {entry.name: _refused(entry) for entry in files}
            return Parsed(join([]), 0)
        sizes |= {entry.name: entry.size for entry in files}
        return parsed

    def _history(self, slices: dict[int, list[Entry]], cursor: Cursor) -> Arrival:
        start = self._config.start
        assert start is not None
        arrival, parts = Arrival(start - 1, HISTORY, cursor), []
        for index in sorted(index for index in slices if index < start):
            parts.append(
                self._read(self._label(index, slices[index]), self._contents(slices[index]).files, arrival, {})
            )
        arrival.records, arrival.examples = join([part.records for part in parts]), sum(part.rows for part in parts)
        arrival.cursor = Cursor(start - 1, start, cursor.taken, self._reader.schema, self._reader.headings)
        return arrival

    def _label(self, index: int, entries: list[Entry]) -> str:
        """As the user wrote it, where one folder is the slice."""
        is_own = len(entries) == 1 and entries[0].is_folder and self._config.interval.span(entries[0].name)
        return entries[0].name if is_own else self._config.interval.label(index)


def _refused(entry: Entry) -> int:
    return -1 - hash((entry.size, entry.modified or 0.0)) % 2**62


def _is_unfinished(entry: Entry) -> bool:
    name = entry.name.rpartition("/")[2].lower()
    return name == "_temporary" or (name.endswith(_UNFINISHED) and not name.endswith(".crc"))


def _is_hidden(entry: Entry) -> bool:
    name = entry.name.rpartition("/")[2].lower()
    return name.startswith((".", "_")) or name.endswith((*_UNFINISHED, ".done")) or name in _MARKERS
