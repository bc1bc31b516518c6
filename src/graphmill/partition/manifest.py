"""partition.json, and the names of what lies beside it. docs/distributed.md describes the format."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError

MANIFEST, COMMON = "partition.json", "common"
FORMAT, VERSION = "graphmill-partition", 1
MAX_PARTS = 1024
REDO = "Copy it again, or run `graphmill partition` again."

# The types of node in the stores that make up a partition, besides the graph's own.
LAYOUT, RELATIONS, BLANK = "layout", "relations", "blank"  # in the common store
OWN, TARGET = "own", "target"  # in a part's


class PartEntry(Struct):
    digest: str  # of its store
    nodes: int
    edges: int
    bytes: int


class PartitionManifest(Struct):
    kind: Literal["graph", "triples"]
    store_digest: str
    edges: int
    common_digest: str
    parts: Annotated[list[PartEntry], Meta(min_length=1, max_length=MAX_PARTS)]
    report: dict[str, Any]


def part_folder(number: int) -> str:
    return f"part-{number}"


def write_manifest(folder: Path, manifest: PartitionManifest) -> None:
    write_document(folder / MANIFEST, manifest, FORMAT, VERSION)


def read_manifest(folder: Path) -> PartitionManifest:
    if not (folder / MANIFEST).is_file():
        cause = f"is not a partition: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder}: {cause}. Make one with `graphmill partition`.")
    return read_document(folder / MANIFEST, PartitionManifest, FORMAT, VERSION, remedy=REDO)
