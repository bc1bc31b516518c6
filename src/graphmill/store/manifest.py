"""manifest.json: what a store holds and in which files. docs/formats.md describes it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
import xxhash
from msgspec import Struct

from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError

MANIFEST = "manifest.json"
FORMAT, VERSION = "graphmill-store", 1
APPENDED_VERSION = 2  # Only a store that grows is written in it, so that earlier releases still read the others.
PACKED_VERSION = 3  # Likewise only a store with narrow features.
DATABASE_VERSION = 4  # And only a database, whose encoding has kinds of field that earlier releases lack.
ROWS_VERSION = 5  # And only a stream whose segments hold rows by table.
TABLES = "tables"  # In the report of a database: a `TableSchema` for each node type.
ENCODING = "encoding"  # Its key in a store's report, and in a run's model.
DIGEST_COVERS = "digest_covers"  # In a report: those of its keys that say what the arrays mean. Release 0.1 has none.
LEFT_OUT = "columns_left_out"  # In a report: the tables' columns that are no features, and why.
REIMPORT = "Restore the store from a copy, or import it again."


class ArrayEntry(Struct, frozen=True):
    file: str
    dtype: str
    shape: tuple[int, ...]
    checksum: str  # XXH3-128 of the bytes after the header


class ColumnEntry(Struct, omit_defaults=True):
    kind: Literal["dense", "text", "sparse", "categories", "packed"]
    arrays: dict[str, ArrayEntry]
    width: int | None = None  # sparse
    names: ColumnEntry | None = None  # categories
    element: Literal["float16", "bfloat16", "int8"] | None = None  # packed

    def files(self) -> Iterator[ArrayEntry]:
        yield from self.arrays.values()
        if self.names:
            yield from self.names.files()


class NodesEntry(Struct):
    count: int
    ids: ColumnEntry | None
    columns: dict[str, ColumnEntry]
    splits: dict[str, ArrayEntry]


class EdgeListEntry(Struct):
    sources: ArrayEntry
    targets: ArrayEntry
    columns: dict[str, ColumnEntry]

    def files(self) -> Iterator[ArrayEntry]:
        yield from (self.sources, self.targets)
        for column in self.columns.values():
            yield from column.files()


class EdgesEntry(Struct, omit_defaults=True):
    offsets: ArrayEntry
    sources: ArrayEntry
    columns: dict[str, ColumnEntry]
    held_out: dict[str, EdgeListEntry] = {}  # Omitted when empty, or the digests that runs record would change.


class EdgeType(Struct):
    source_type: str
    target_type: str
    undirected: bool


class SegmentEntry(Struct):
    """The nodes and edges that one write added, by type, in a folder of their own."""

    folder: str
    nodes: dict[str, NodesEntry]
    edges: dict[str, EdgesEntry]

    def files(self) -> Iterator[ArrayEntry]:
        for nodes in self.nodes.values():
            yield from nodes.splits.values()
            for column in filter(None, [nodes.ids, *nodes.columns.values()]):
                yield from column.files()
        for edges in self.edges.values():
            yield from (edges.offsets, edges.sources)
            for column in edges.columns.values():
                yield from column.files()
            for held in edges.held_out.values():
                yield from held.files()


class SegmentFile(Struct, frozen=True):
    """What some consecutive slices of a stream added."""

    name: str
    bytes: int
    checksum: str


def lineage_after(lineage: str, file: SegmentFile) -> str:
    """Of a store that has had one more slice."""
    return xxhash.xxh3_128_hexdigest((lineage + file.checksum).encode())


class TableFormat(Struct, frozen=True, omit_defaults=True):
    """What the rows of one of a stream's tables are. The first of them settle it."""

    kind: Literal["nodes", "edges", "rows"]  # `rows` are a database's
    references: dict[str, str] = {}  # from a column of ids to their type
    timed: bool = False  # They have times: their own, those of what they refer to, or else their slice's.
    undirected: bool = False
    weighted: bool = False
    reverse: bool = False  # The graph has the reverse type too.
    settled: bool = False  # Its columns are chosen.
    guessed: bool = False  # No key and no import chose them.
    headings: dict[str, str] = {}  # what its first header called the id, the ends, the time and the label
    encoding: dict[str, Any] | None = None  # of its features
    width: int = 0  # of those
    sparse: bool = False
    uncoded: list[str] = []  # the fields whose numbers are kept as they were written too
    schema: dict[str, Any] | None = None  # a database's `TableSchema`
    label_kind: Literal["classes", "numbers", "several"] | None = None
    labels: dict[str, Any] | None = None  # what the reader has seen of them


class TableFormats(Struct, frozen=True, omit_defaults=True):
    tables: dict[str, TableFormat] = {}
    dates: bool = False  # The rows' own times are dates.
    ticks: int = 1  # of the stream's time, in one unit of theirs
    # If labels are examples with times of their own, as `train --examples` has them: how long until one is known.
    examples_delay: int | None = None


class StreamSegments(Struct, frozen=True, omit_defaults=True):
    """A store that a stream appends to."""

    triples: bool
    undirected: bool
    dated: bool  # Times are microseconds since 1970 in UTC, and not plain numbers.
    files: tuple[SegmentFile, ...] = ()  # the oldest first
    since: int = -(2**63)  # Edges and labels of an earlier time have expired.
    lineage: str = ""  # A checksum of every slice so far, which compaction leaves as it is.
    numeric_labels: bool = False  # They are measurements, though segments hold them as text.
    formats: TableFormats | None = None  # where segments hold rows by table


class Manifest(Struct, omit_defaults=True):
    node_types: list[str]
    edge_types: dict[str, EdgeType]
    segments: list[SegmentEntry]
    report: dict[str, Any]  # what the import found, for `graphmill info`
    appended: StreamSegments | None = None  # in place of `segments`

    def version(self) -> int:
        """The earliest that can hold it."""
        if self.appended and self.appended.formats:
            return ROWS_VERSION
        if TABLES in self.report:
            return DATABASE_VERSION
        parts: list[NodesEntry | EdgesEntry] = [part for s in self.segments for part in s.nodes.values()]
        parts += [part for s in self.segments for part in s.edges.values()]
        if any(column.element for part in parts for column in part.columns.values()):
            return PACKED_VERSION
        return APPENDED_VERSION if self.appended else VERSION

    def digest(self) -> str:
        """Names the content alone: importing the same files again gives the same digest."""
        if self.appended:
            return xxhash.xxh3_128_hexdigest(f"{self.appended.lineage} {self.appended.since}".encode())
        content: list[Any] = [self.node_types, self.edge_types, [(part.nodes, part.edges) for part in self.segments]]
        if covered := {key: self.report.get(key) for key in self.report.get(DIGEST_COVERS, ())}:
            content.append(_without_order(covered))
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(content, order="deterministic"))


def _without_order(value: Any) -> Any:
    """Where a table's columns stood changes nothing that is stored."""
    if not isinstance(value, dict):
        return value
    return {key: _without_order(one) for key, one in value.items() if not (key == "order" and "fields" in value)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_document(folder / MANIFEST, manifest, FORMAT, manifest.version())


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        cause = f"is not a store: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder}: {cause}. Make a store with `graphmill import` or `graphmill generate`.")
    return read_document(folder / MANIFEST, Manifest, FORMAT, ROWS_VERSION, remedy=REIMPORT)
