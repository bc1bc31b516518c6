"""A published version with the store that it was trained on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.manifest import StreamSegments
from graphmill.store.records import UNDATED
from graphmill.stream.ledger import STORE, Ledger, Version, read_ledger
from graphmill.stream.subscriber import PublishedModel, Subscriber
from graphmill.support.errors import InputError


@dataclass(frozen=True)
class OpenVersion:
    folder: Path
    ledger: Ledger
    model: PublishedModel

    @classmethod
    def read(cls, folder: Path, number: int | None = None) -> OpenVersion:
        """By default the latest."""
        if isinstance(number, bool) or not isinstance(number, int | None):
            raise InputError(f"version {number!r} is no number of a version. `graphmill info {folder}` lists them.")
        ledger = read_ledger(folder)
        model = Subscriber(folder, version=ledger.versions[-1].number if number is None else number).model
        # The trainer may have published it just now.
        return cls(folder, ledger if model.version <= ledger.versions[-1].number else read_ledger(folder), model)

    @property
    def entry(self) -> Version:
        return next(one for one in self.ledger.versions if one.number == self.model.version)

    @property
    def task(self) -> str | None:
        """Of a searched model, as a run's record names it."""
        return self.ledger.task

    def segments(self, later_too: bool = False) -> SegmentReader:
        """The rows up to its slice, but for those that have expired since."""
        reader = SegmentReader(self.folder / STORE)
        reader.show(store_after(self.ledger, self.entry))
        if not later_too and self.entry != self.ledger.versions[-1]:
            reader.segments = [segment.before(slice_end(self.ledger, self.entry)) for segment in reader.segments]
        return reader


def store_after(ledger: Ledger, version: Version) -> StreamSegments:
    """With all the rows that it had, and later ones. Until the next version that took rows out, the store only grew."""
    later = (one.earlier_store for one in ledger.versions if one.number > version.number and one.earlier_store)
    return next(later, ledger.published_store)


def slice_end(ledger: Ledger, version: Version) -> int:
    """The time before which its data lies."""
    interval = ledger.interval
    if version.label is None:
        return UNDATED
    if span := interval.span(version.label):
        return interval.start(interval.index(span.start) + 1)
    # It is the history, which ends where the slices begin.
    spans = (interval.span(one.label) for one in ledger.versions if one.label)
    starts = [interval.index(span.start) for span in spans if span]
    return interval.start(min([*starts, (ledger.cursor.first or 0) + 1]))
