"""partition.json, and the names of what lies beside it. docs/distributed.md describes the format."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from graphmill.store import ENTITY_TYPE, LABEL, NODE, TIME
from graphmill.support.documents import read_document, write_document
from graphmill.support.errors import InputError

MANIFEST, COMMON = "partition.json", "common"
FORMAT, VERSION = "graphmill-partition", 2
MAX_PARTS = 1024
REDO = "Copy it again, or run `graphmill partition` again."

# The roles of the sets of nodes in the stores that make up a partition, besides the graph's own.
LAYOUT, RELATIONS, BLANK = "layout", "relations", "blank"  # in the common store
OWN, TARGET = "own", "target"  # in a part's
# These columns of nodes are in the common store. Every rank scores labels, and a neighbour's time decides who sees it.
WHOLE_COLUMNS = (LABEL, TIME, ENTITY_TYPE)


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
    node_types: list[str] = field(default_factory=lambda: [NODE])
    version: int = VERSION  # Version 1 has one type, and divides the nodes' times but not their categories.


def set_name(role: str, node_type: str, node_types: Collection[str]) -> str:
    """What the set of nodes is called that has this role for one of the graph's types."""
    return role if list(node_types) == [NODE] else f"{role}:{node_type}"


def part_folder(number: int) -> str:
    return f"part-{number}"


def write_manifest(folder: Path, manifest: PartitionManifest) -> None:
    write_document(folder / MANIFEST, manifest, FORMAT, VERSION)


def read_manifest(folder: Path) -> PartitionManifest:
    if not (folder / MANIFEST).is_file():
        cause = f"is not a partition: it has no {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder}: {cause}. Make one with `graphmill partition`.")
    return read_document(folder / MANIFEST, PartitionManifest, FORMAT, VERSION, remedy=REDO)
