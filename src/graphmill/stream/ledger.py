"""stream.json: what a stream has learned and published. docs/formats.md describes it.

It is the one point of commit. Files are written first, and count only once a ledger that names them is in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from graphmill.ingest.encoding import Encoding
from graphmill.store.manifest import StreamSegments, TableFormats
from graphmill.stream.clock import Interval
from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError
from graphmill.support.files import is_plain_name

LEDGER, STORE, BASES, DELTAS, CHECKPOINTS = "stream.json", "store", "bases", "deltas", "checkpoints"
FORMAT, VERSION = "graphmill-stream", 2
RESTORE = "Restore the folder from a copy."


class LedgerFile(Struct, frozen=True):
    name: str  # from the stream's folder
    bytes: int
    checksum: str

    def path(self, folder: Path) -> Path:
        if not all(map(is_plain_name, self.name.split("/"))):
            raise InputError(f"{folder / LEDGER}: names {self.name!r}, outside its folder. {RESTORE}")
        return folder / self.name


class Version(Struct, omit_defaults=True):
    """A published model. It is its `base`, and also the version before it with its `delta`."""

    number: int
    label: str | None  # of its slice
    published_at: float  # Unix time
    checkpoint: int  # the number of the one that holds the same weights
    base: LedgerFile | None = None
    delta: LedgerFile | None = None
    restores: int | None = None  # the version that a rollback returned to
    earlier_store: StreamSegments | None = None  # from just before it, if it took rows out that earlier versions had


class CheckpointEntry(Struct):
    number: int
    file: LedgerFile
    full: bool  # or only what changed since the one before


class FeatureSchema(Struct, frozen=True):
    width: int
    names: list[str] | None
    encoding: Encoding | None = None  # if the features are a table's columns


class InputSchema(Struct, frozen=True):
    """What the slices so far have shown of how to read labels and ids. A stream that began in format 1 has none, and
    takes both as they are written."""

    labels: list[str] = []  # the first different ones
    label_rows: int = 0
    unlabelled: list[str] = []  # what has been taken to mean no label
    numeric_labels: bool = False
    ids: Literal["whole", "float", "mixed"] | None = None  # whether the first numbers among them were 3 or 3.0
    formats: TableFormats | None = None  # where the stream keeps rows by table


class FilePrefix(Struct, frozen=True, array_like=True):
    """The rows that have been taken from a file, by which one that has grown is told from one that was rewritten."""

    rows: int
    checksum: int  # of all but the last, which may have been cut short
    last: int


class Cursor(Struct, frozen=True):
    """How far the source has been read."""

    index: int | None = None  # of the last slice
    first: int | None = None
    taken: dict[int, dict[str, int]] = {}  # for each recent slice, the sizes of its files, to tell which came late
    features: FeatureSchema | None = None
    headings: dict[str, str] = {}  # what the first header called `src`, `dst` and `id`
    prefixes: dict[int, dict[str, FilePrefix]] = {}  # of the same files
    skipped: list[tuple[int, int]] | None = None  # the first and last slice of each gap
    widest_gap: int = 0
    read_at: float | None = None  # Unix time
    older_rows: tuple[int, int] | None = None  # of a table: the first recent slice, and how many rows lie before it
    before_leap: Cursor | None = None  # while the slices after a long gap may yet prove to be misdated
    since_leap: list[int] = []  # those slices
    misdated: list[int] = []  # the ones that did
    reading: InputSchema | None = None


class LogEntry(Struct, kw_only=True):
    """A line of the log."""

    label: str
    index: int
    examples: int
    late_examples: int = 0
    missing_before: int = 0
    metrics: dict[str, float] = {}
    published: bool = False
    versions: list[int] = []
    delta_bytes: int = 0
    held_back: str | None = None  # why
    set_aside: list[str] = []  # why
    left_out: list[str] = []  # data that came too late to be learned
    admitted: int = 0
    evicted: int = 0
    rows: int = 0  # of the embedding tables
    edges: int = 0  # in the store
    seconds: dict[str, float] = {}
    ready_at: float | None = None
    finished_at: float | None = None
    lag_seconds: float | None = None  # from ready to finished
    event_lag_seconds: float | None = None  # from the end of its interval


class GateState(Struct):
    recent: list[float] = []  # the metric of the last versions that passed
    held: int = 0  # slices in a row


class Fallback(Struct, frozen=True):
    """The model and the store without the slices that the trainer is learning behind a shut gate."""

    checkpoint: int
    store: StreamSegments


class Ledger(Struct, kw_only=True):
    version: int = VERSION  # of the format
    identity: str  # random, so that a subscriber notices when a new stream takes the folder
    fixed: dict[str, Any]  # what the config may no longer change
    store: StreamSegments
    cursor: Cursor = field(default_factory=Cursor)
    versions: list[Version] = []
    checkpoints: list[CheckpointEntry] = []
    gate: GateState = field(default_factory=GateState)
    fallback: Fallback | None = None
    base_index: int | None = None  # the slice after which the last base was written
    checkpoint_index: int | None = None  # and the last full checkpoint
    current: LogEntry | None = None  # the slice that is partly done
    segment: str | None = None  # that holds it, unless it is empty
    executors_done: int = 0  # of that slice
    last: LogEntry | None = None  # The log may lack it, if the trainer was killed just after this commit.
    log_bytes: int = 0  # before `last`
    totals: dict[str, int] = {}
    task: str | None = None  # of a searched model, so that a command need not read a version to know it

    @property
    def interval(self) -> Interval:
        size, unit = self.fixed["interval"]
        return Interval(unit, size)

    @property
    def published_store(self) -> StreamSegments:
        return self.fallback.store if self.fallback else self.store

    def stores(self) -> Iterator[StreamSegments]:
        yield from (self.store, self.published_store)
        yield from (version.earlier_store for version in self.versions if version.earlier_store)

    def files(self) -> Iterator[LedgerFile]:
        yield from (file for version in self.versions for file in (version.base, version.delta) if file)
        yield from (checkpoint.file for checkpoint in self.checkpoints)


def is_stream(folder: Path) -> bool:
    return (folder / LEDGER).is_file()


def write_ledger(folder: Path, ledger: Ledger) -> None:
    remedy = "It lists the files of recent slices, and the versions: lower `data.late` or `publish.base_every`."
    write_document(folder / LEDGER, ledger, FORMAT, ledger.version, remedy=remedy)


def read_ledger(folder: Path) -> Ledger:
    if not is_stream(folder):
        cause = f"has no {LEDGER}" if folder.exists() else "does not exist"
        raise InputError(f"{folder}: {cause}. Give the `out` folder of a stream that has started.")
    return read_document(folder / LEDGER, Ledger, FORMAT, VERSION, remedy=RESTORE)
