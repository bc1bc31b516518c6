"""Slices in folders: which comes next, when it is ready, and what came late."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from graphmill.store.records import join
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.feeds import gaps
from graphmill.stream.feeds.arrivals import HISTORY, Arrival, RejectedInput, Rewind, Waiting
from graphmill.stream.feeds.growing import WriteWatcher
from graphmill.stream.feeds.listing import Contents, Listing
from graphmill.stream.feeds.reading import ParsedSlice, SliceReader
from graphmill.stream.feeds.remote import Location, RemoteFile, Unreachable
from graphmill.stream.ledger import Cursor, FilePrefix
from graphmill.support.errors import InputError

Slices = dict[int, list[RemoteFile]]

log = logging.getLogger("graphmill")


class _Unfinished(Exception):
    """Files that seemed ready are still being written."""


@dataclass
class _Taken:
    """What has been read of a slice's files. A negative size stands for one that was set aside."""

    sizes: dict[str, int]
    prefixes: dict[str, FilePrefix]


class FolderFeed:
    def __init__(self, config: Config, location: Location, reader: SliceReader) -> None:
        self._config, self._location, self._reader, self._marker = config, location, reader, config.data.ready_marker
        self._listing = Listing(config.interval, location, self._marker)
        self._settling, self._poll = WriteWatcher(location, config.settle), location.poll(config.poll)
        self._overdue_since: float | None = None
        self._said: set[str] = set()
        self._left_out: list[str] = []  # for the next slice's line of the log
        self._listed_at = self._noted_at = 0.0

    def arrivals(self, cursor: Cursor, until: int | None) -> Iterator[Arrival | Rewind | Waiting]:
        """It ends after a `Rewind`."""
        config = self._config
        slices: Slices = {}
        while True:
            first = config.start if cursor.index is None else cursor.index + 1
            # While it catches up, one listing serves many slices. Not the last: that may have grown since.
            if first not in slices or first == max(slices):
                slices = self._list(cursor)
                filled = (
                    index for index in slices if gaps.was_skipped(cursor, index) and self._has_data(slices[index])
                )
                if cursor.before_leap and (rewind := gaps.rewind_for(config, cursor, filled, until)):
                    yield rewind
                    return
            is_done = until is not None and cursor.index is not None and cursor.index >= until
            ahead = sorted(index for index in slices if first is None or index >= first)
            chosen = "" if is_done else self._choose(ahead, slices, cursor, until)
            if isinstance(chosen, str):
                self._announce_late(slices, cursor)
                if is_done:
                    return
                slices = {}
                yield Waiting(chosen, self._poll)
                continue
            index, contents = chosen
            if until is not None and index > until:
                log.warning(f"the slice {config.interval.label(until)} is missing, and a later one exists")
                return
            settled = self._reader.settled
            try:
                wants_history = cursor.index is None and config.data.history == EARLIER
                arrival = (
                    self._history(slices, cursor) if wants_history else self._take(index, contents, slices, cursor)
                )
            except _Unfinished as unfinished:
                slices, self._reader.settled = {}, settled
                yield Waiting(f"the files of {unfinished}", max(self._poll, config.settle))
                continue
            cursor, self._overdue_since = arrival.cursor, None
            arrival.left_out, self._left_out = self._left_out, []
            seen = self._settling.seen
            self._settling.seen = {at: seen[at] for at in slices if at in seen and at > arrival.index - config.late}
            yield arrival

    def _list(self, cursor: Cursor) -> Slices:
        config, self._listed_at = self._config, time.time()
        if cursor.index is None:
            return self._listing.slices(None)
        first = cursor.index + 1 - config.late
        if cursor.before_leap:
            return self._listing.slices(
                None if cursor.before_leap.index is None else min(first, gaps.leap_start(cursor))
            )
        return self._listing.slices(first)

    def _has_data(self, entries: list[RemoteFile]) -> bool:
        return any(entry.size for entry in self._listing.contents(entries).files)

    def _say(self, message: str) -> bool:
        if is_new := message not in self._said:
            self._said.add(message)
            log.warning(message)
        return is_new

    def _leave_out(self, message: str) -> None:
        if self._say(message):
            self._left_out.append(message)

    def _announce_late(self, slices: Slices, cursor: Cursor) -> None:
        if cursor.index is not None:
            for index in slices:
                if cursor.index - self._config.late < index < cursor.index and gaps.was_skipped(cursor, index):
                    self._say(
                        f"{self._location.show(slices[index][0].name)}: came late, and is learned with the next slice"
                    )
            self._note_too_late(slices, cursor, cursor.index + 1 - self._config.late)

    def _note_too_late(self, slices: Slices, cursor: Cursor, first: int) -> None:
        """Slices before `first` that were never learned, and those that have changed since the last was read."""
        if self._noted_at == self._listed_at:
            return
        config, interval, self._noted_at = self._config, self._config.interval, self._listed_at
        older = self._listing.older + [
            (entry, interval.times(at)) for at in slices if at < first for entry in slices[at]
        ]
        skipped = [(interval.times(low).start, interval.times(high).stop) for low, high in cursor.skipped or ()]
        start, names = interval.times(gaps.EVER if config.start is None else config.start).start, []
        for entry, span in older:
            changed = self._location.is_local and cursor.read_at and (entry.modified or 0) > cursor.read_at
            if span.start >= start and (
                changed or any(low <= span.start and span.stop <= high for low, high in skipped)
            ):
                names.append(self._location.show(entry.name))
        if names := [name for name in names if name not in self._said]:
            self._said.update(names)
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            self._leave_out(
                f"{names[0]}{more}: came over {config.late:,} slices late, so what is new there is not learned. "
                "Raise `data.late`, or move it into a recent slice."
            )

    def _choose(
        self, ahead: list[int], slices: Slices, cursor: Cursor, until: int | None
    ) -> tuple[int, Contents] | str:
        """The next slice to learn, or what is awaited."""
        config, wait = self._config, self._config.wait
        first = config.start if cursor.index is None else cursor.index + 1
        awaited = (
            f"the slice {config.interval.label(first)}" if first is not None else f"a slice in {self._location.url}"
        )
        passed_unready = False
        for at, index in enumerate(ahead):
            later = ahead[at + 1 : at + gaps.LEAP]
            if reason := gaps.why_it_waits(config, cursor, index, later, until):
                self._say(gaps.notice(config, self._location.show(slices[index][0].name), index, reason))
                if until is not None and index > until and not gaps.is_ahead(config, index):
                    return index, Contents()
                return f"{awaited}; {config.interval.label(index)} {reason}"
            contents, cursor = self._listing.contents(slices[index]), replace(cursor, index=index)
            closed = index == until or bool(later and not gaps.why_it_waits(config, cursor, later[0], later[1:], until))
            if self._is_ready(index, contents, closed):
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

    def _is_ready(self, index: int, contents: Contents, closed: bool) -> bool:
        """`closed`: nothing later is to be waited for."""
        if self._marker:
            return bool(contents.markers) and not contents.unmarked
        if not closed and (contents.unfinished or not any(entry.size for entry in contents.files)):
            return False
        files = [*contents.files, *contents.unfinished]
        return not files or self._settling.is_written(index, files)

    def _take(self, index: int, contents: Contents, slices: Slices, cursor: Cursor) -> Arrival:
        config, started = self._config, time.perf_counter()
        recent = (index if cursor.index is None else cursor.index + 1) - config.late
        taken = {
            at: _Taken(dict(sizes), dict(cursor.prefixes.get(at, {})))
            for at, sizes in cursor.taken.items()
            if at >= recent
        }
        label = self._listing.label(index, slices[index])
        arrival = Arrival(index, label, cursor, ready_at=contents.newest() or time.time())
        after, parts = gaps.advance(config, cursor, index), []
        for earlier in sorted(at for at in slices if recent <= at < index):
            if earlier in taken or gaps.was_skipped(after, earlier):  # Else it was learned under a shorter `late`.
                own, name = taken.get(earlier, _Taken({}, {})), self._listing.label(earlier, slices[earlier])
                if files := self._late_files(earlier, self._listing.contents(slices[earlier]), own):
                    parts.append(self._read(earlier, name, files, arrival, taken.setdefault(earlier, own)))
                    after = replace(after, skipped=gaps.without(after.skipped or (), earlier))
                    if parts[-1].rows:
                        log.warning(f"{name}: {parts[-1].rows:,} rows came late, and are learned with {label}")
        arrival.late_examples = sum(part.rows for part in parts)
        parts.append(self._read(index, label, contents.files, arrival, taken.setdefault(index, _Taken({}, {}))))
        if cursor.index is not None and (missing := index - cursor.index - 1):
            ends = dict.fromkeys(config.interval.label(at) for at in (cursor.index + 1, index - 1))
            log.warning(f"the slice{'s' * (missing > 1)} {' to '.join(ends)}: missing or not ready, so skipped")
            arrival.missing = missing
        self._note_too_late(slices, cursor, recent)
        arrival.examples = parts[-1].rows
        arrival.records = join([part.records for part in parts]) if len(parts) > 1 else parts[0].records
        taken = {at: own for at, own in taken.items() if at >= index - config.late}
        sizes, prefixes = ({at: getattr(own, name) for at, own in taken.items()} for name in ("sizes", "prefixes"))
        arrival.cursor = self._reader.noted_in(replace(after, taken=sizes, prefixes=prefixes, read_at=self._listed_at))
        arrival.read_seconds = time.perf_counter() - started
        return arrival

    def _late_files(self, index: int, contents: Contents, taken: _Taken) -> list[RemoteFile]:
        """All that can be read, once one is new, has grown or was mended. The reader skips the rows it has had."""
        files = []
        for entry in contents.files:
            size = taken.sizes.get(entry.name, 0)
            if size <= 0 or entry.name in taken.prefixes:
                files += [entry] * bool(entry.size)
            elif size != entry.size:
                self._rewritten(entry.name)
                taken.sizes[entry.name] = entry.size
        changed = any(taken.sizes.get(entry.name) not in (entry.size, _refused(entry)) for entry in files)
        return files if changed and self._is_ready(index, contents, closed=True) else []

    def _rewritten(self, name: str) -> None:
        self._leave_out(
            f"{self._location.show(name)}: was rewritten after it was learned, and is not read again. "
            "Put new rows at its end or in a new file; `graphmill rollback` takes wrong ones out."
        )

    def _read(self, index: int, label: str, files: list[RemoteFile], arrival: Arrival, taken: _Taken) -> ParsedSlice:
        try:
            with self._location.local([entry.name for entry in files]) as paths:
                names = dict(zip(paths, (entry.name for entry in files), strict=True))
                known = {path: taken.prefixes[name] for path, name in names.items() if name in taken.prefixes}
                try:
                    parsed = self._reader.read_slice(paths, known)
                finally:
                    if self._location.is_local and any(map(_has_changed, paths, files)):
                        raise _Unfinished(self._location.show(label))
        except InputError as error:
            if not isinstance(error, Unreachable) and self._settling.may_be_cut(index, files):
                raise _Unfinished(self._location.show(label)) from None
            if isinstance(error, Unreachable) or self._config.data.on_bad_slice == "stop":
                raise
            arrival.set_aside.append(RejectedInput(label, str(error)))
            taken.sizes |= {one.name: _refused(one) for one in files if taken.sizes.get(one.name) != one.size}
            return ParsedSlice(join([]), 0, {})
        for path, prefix in parsed.prefixes.items():
            if prefix is None:
                self._rewritten(names[path])
            else:
                taken.prefixes[names[path]] = prefix
        taken.sizes |= {entry.name: entry.size for entry in files}
        return parsed

    def _history(self, slices: Slices, cursor: Cursor) -> Arrival:
        config, start = self._config, self._config.start
        assert start is not None
        arrival, parts = Arrival(start - 1, HISTORY, cursor), []
        earlier = {index: self._listing.contents(slices[index]) for index in sorted(slices) if index < start}
        files = [entry for contents in earlier.values() for entry in contents.files]
        if files and not self._marker and not self._settling.is_written(HISTORY, files):
            raise _Unfinished(f"the slices before {config.interval.label(start)}")
        for index, contents in earlier.items():
            label = self._listing.label(index, slices[index])
            parsed = self._read(index, label, contents.files, arrival, _Taken({}, {}))
            parts.append(parsed.records.within(*config.interval.times(index)))
            arrival.examples += parsed.rows
        arrival.records = join(parts)
        after = replace(gaps.advance(config, cursor, start - 1), first=start, read_at=self._listed_at)
        arrival.cursor = self._reader.noted_in(after)
        return arrival


def _has_changed(path: Path, listed: RemoteFile) -> bool:
    try:
        return not path.is_symlink() and path.stat().st_size != listed.size
    except OSError:
        return True


def _refused(entry: RemoteFile) -> int:
    return -1 - hash((entry.size, entry.modified or 0.0)) % 2**62
