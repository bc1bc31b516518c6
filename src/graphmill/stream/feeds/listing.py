"""Which folders and files make up each slice, where they are labelled by time as in 20141101/0930/."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from graphmill.stream.clock import Interval, Span
from graphmill.stream.feeds.remote import Location, RemoteFile
from graphmill.support.errors import InputError

MAX_DEPTH, MAX_FILES = 8, 100_000  # in one slice
_UNFINISHED = (".tmp", ".partial", ".part", ".crc", ".inprogress", "._copying_", ".swp", "~")
_MARKERS = ("done", "ready", "success", "thumbs.db", "desktop.ini")

log = logging.getLogger("graphmill")


@dataclass
class Contents:
    files: list[RemoteFile] = field(default_factory=list)
    markers: list[RemoteFile] = field(default_factory=list)
    unmarked: bool = False  # Some file has no marker in its folder or in one above.
    unfinished: list[RemoteFile] = field(default_factory=list)  # named as being written

    def newest(self) -> float | None:
        times = [entry.modified for entry in self.markers or self.files]
        return None if not times or None in times else max(filter(None, times), default=0.0)


class Listing:
    def __init__(self, interval: Interval, location: Location, marker: str | None) -> None:
        self._interval, self._location, self._marker = interval, location, marker
        self._spans: dict[str, Span | None] = {}  # by folder, as of the last look
        self.older: list[tuple[RemoteFile, Span]] = []  # what that look passed over

    def slices(self, first: int | None) -> dict[int, list[RemoteFile]]:
        """From slice `first` on, what each consists of: folders that lie within it, and loose files."""
        interval, slices, spans = self._interval, dict[int, list[RemoteFile]](), dict[str, Span | None]()
        earliest, self.older = None if first is None else interval.start(first), []

        def descend(folder: str, around: Span | None) -> None:
            for entry in self._location.list(folder):
                if _is_hidden(entry) and not (around and self._is_marker(entry)):
                    continue
                known = entry.name in self._spans
                span = spans[entry.name] = self._spans[entry.name] if known else self._span(entry, around)
                if span is None:
                    continue
                if earliest is not None and span.stop <= earliest:
                    self.older.append((entry, span))
                    continue
                index = interval.index(span.start)
                if entry.is_folder and span != around and interval.index(span.stop - 1) != index:
                    descend(entry.name, span)
                elif not self._is_marker(entry):
                    slices.setdefault(index, []).append(entry)

        descend("", None)
        self._spans = spans
        return slices

    def _span(self, entry: RemoteFile, around: Span | None) -> Span | None:
        """What is not labelled itself belongs to the start of the folder around it."""
        interval = self._interval
        if entry.is_folder:
            span = interval.span(entry.name) or around
        else:  # as in 20141101.tsv
            span = around or interval.span(entry.name.partition(".")[0])
        if span is None and not self._is_marker(entry):
            example = f"{interval.label(interval.index(1_414_834_200_000_000) if interval.dated else 1)}/"
            log.warning(f"{self._location.show(entry.name)}: is left out: its name is not a time, such as {example}")
        return span

    def contents(self, entries: Sequence[RemoteFile]) -> Contents:
        contents = Contents()

        def walk(entries: Sequence[RemoteFile], marked: bool, depth: int) -> None:
            markers = [entry for entry in entries if self._is_marker(entry)]
            contents.markers += markers
            for entry in entries:
                if depth > MAX_DEPTH or len(contents.files) > MAX_FILES:
                    limits = f"{MAX_FILES:,} files or {MAX_DEPTH} levels of folders"
                    raise InputError(f"{self._location.show(entry.name)}: its slice has over {limits}, the limits.")
                contents.unfinished += [entry] * _is_unfinished(entry)
                if _is_hidden(entry) or entry in markers:
                    continue
                if entry.is_folder:
                    walk(self._location.list(entry.name), marked or bool(markers), depth + 1)
                else:
                    contents.files.append(entry)
                    contents.unmarked |= not (marked or markers)

        above: list[RemoteFile] = []  # A marker also covers the slices in the folders below it.
        for parent in {entry.name.rpartition("/")[0] for entry in entries} - {""} if self._marker else ():
            above += filter(self._is_marker, self._location.list(parent))
        walk([*entries, *above], False, 0)
        return contents

    def _is_marker(self, entry: RemoteFile) -> bool:
        return not entry.is_folder and entry.name.rpartition("/")[2] == self._marker

    def label(self, index: int, entries: list[RemoteFile]) -> str:
        """As the user wrote it, where one folder is the slice."""
        is_own = len(entries) == 1 and entries[0].is_folder and self._interval.span(entries[0].name)
        return entries[0].name if is_own else self._interval.label(index)


def _is_unfinished(entry: RemoteFile) -> bool:
    name = entry.name.rpartition("/")[2].lower()
    return name == "_temporary" or (name.endswith(_UNFINISHED) and not name.endswith(".crc"))


def _is_hidden(entry: RemoteFile) -> bool:
    name = entry.name.rpartition("/")[2].lower()
    return name.startswith((".", "_")) or name.endswith((*_UNFINISHED, ".done")) or name in _MARKERS
