"""What a reader found, with nodes numbered, before it is assembled into a `Graph`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from graphmill.ingest.edge_examples import EdgeExampleRows
from graphmill.ingest.features import FeatureRows
from graphmill.ingest.labels import Labels
from graphmill.ingest.splits import GivenSplits
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array
from graphmill.store import (
    EdgeList,
    Names,
)

if TYPE_CHECKING:
    from graphmill.ingest.table_encoder import TableEncoder


class TableFeatures(NamedTuple):
    """A table's columns, read but not encoded, for that must wait for the splits."""

    encoder: Callable[[], TableEncoder]
    where: str
    nodes: Array  # [rows]: each row's node, or -1 for none


@dataclass
class Parts:
    where: str
    num_nodes: int
    edges: Iterable[EdgeBatch]
    ids: Names | None = None
    features: FeatureRows | None = None
    labels: Labels | None = None
    splits: GivenSplits | None = None
    times: Array | None = None  # [nodes]
    columns: dict[str, Array] = field(default_factory=dict)  # further columns of the nodes
    relations: Names | None = None  # what the numbers in the edges' RELATION column stand for
    mirrored: bool = False  # The layout lists each edge once, and its own loader adds the reverses.
    undirected: bool | None = None  # A graph's file may say so in place of --undirected.
    table: TableFeatures | None = None  # in place of `features`
    as_of: str | None = None  # when the labels hold, unless `columns` says so: a time, or "end"
    time_names: dict[str, str] = field(default_factory=dict)  # what the user calls the columns TIME and AS_OF
    split_dates: Array | None = None  # [nodes], once assembled: what a split by time orders by
    examples: EdgeExampleRows | None = None
    held_out: dict[str, EdgeList] = field(default_factory=dict)  # links that the layout keeps for valid and test
