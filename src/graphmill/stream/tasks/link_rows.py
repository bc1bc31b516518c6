"""The links among a stream's rows, for any model that learns from them."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array
from graphmill.retrieval.plan import Hop
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.ids import ids_of
from graphmill.sources.segment_rows import POSITION, SegmentRows
from graphmill.store import TIME, Graph
from graphmill.store.edge_types import relation_of
from graphmill.store.row_columns import texts_of
from graphmill.store.row_tables import ARRIVAL, ID, SOURCE, TARGET, UNDATED, numbers
from graphmill.stream.tasks.base import StreamTask
from graphmill.tasks.examples.table_links import with_table_links

Ids = dict[str, pa.Array]  # by node type, in the order of their numbers


class LinkRowsTask(StreamTask):
    @property
    @abstractmethod
    def link(self) -> Hop: ...

    @property
    @abstractmethod
    def subject(self) -> dict[str, Any]:
        """The flags `table` and `over`, which say where the links are."""

    def count(self, flags: dict[str, Any], stop: int) -> int:
        rows = SegmentRows.of(self.history, stop)
        return sum(map(rows.count, _link_tables(rows, flags)))

    def graph(self, stop: int, flags: dict[str, Any] | None = None, **options: Any) -> Graph:
        """All that arrived before then, with each link once."""
        rows = SegmentRows.of(self.history, stop)
        chosen = {name: rows.arrived(name, UNDATED) for name in rows.formats.tables}
        own = {
            name: _sent_first(rows, name, chosen[name])
            for name in chosen.keys() & _link_tables(rows, flags or self.subject)
        }
        return rows.graph(chosen | own if any(len(own[name]) < len(chosen[name]) for name in own) else None, **options)

    def with_links(self, graph: Graph, only: Array | None = None) -> Graph:
        return with_table_links(graph, self.subject["table"], self.subject["over"], only)

    def _links(self, rows: SegmentRows, since: int, known: Ids, resent_too: bool = False) -> tuple[EdgePairs, Ids]:
        """Those that arrived from then on, numbered after the ids that are `known`."""
        link, settings = self.link, self.subject
        names = _link_tables(rows, settings) if settings["over"] else [link.name]
        chosen = {name: rows.arrived(name, since) for name in names}
        chosen = chosen if resent_too else {name: _sent_first(rows, name, own) for name, own in chosen.items()}
        graph, only = rows.graph(chosen), None
        if settings["over"] and len(own := chosen[name := names[0]]):  # The graph also has the rows they refer to.
            own = np.append(own, rows.find(name, ID, rows.keys(name, ID, own)))
            only = np.flatnonzero(np.isin(np.asarray(graph.node_sets[name].columns[POSITION]), own))
        graph = self.with_links(graph, only)
        links, ids, places = EdgePairs.of(graph, link.name), dict(known), {}
        for kind in link.start, link.end:
            own = texts_of(ids_of(graph.node_sets[kind]))
            ids[kind] = pc.unique(pa.concat_arrays([known[kind], own])) if kind in known else own
            places[kind] = np.asarray(pc.index_in(own, ids[kind]), np.int32)
        return EdgePairs(places[link.start][links.sources], places[link.end][links.targets], links.columns), ids


def _sent_first(rows: SegmentRows, name: str, positions: Array) -> Array:
    """Of those rows, the ones that no earlier slice had, as exports that overlap do. Links go by their id, ends and
    time. Without an id they must have a time, and those of one slice all count, as import has them."""
    if (table := rows.table(name, positions)) is None:
        return positions
    column, is_edge = ID if ID in table.column_names else SOURCE, rows.formats.tables[name].kind == "edges"
    if column != ID and not (is_edge and TIME in table.column_names):
        return positions
    suspects = (
        positions if column == ID else positions[as_floats(table[TIME]) * rows.formats.ticks < numbers(table, ARRIVAL)]
    )
    alike = rows.find(name, column, rows.keys(name, column, suspects))
    if (table := rows.table(name, alike)) is None or not len(alike):
        return positions
    same = [one for one in (ID, SOURCE, TARGET, TIME)[: 4 if is_edge else 1] if one in table.column_names]
    listed = table.select([*same, ARRIVAL]).append_column("row", pa.array(alike))
    listed = listed.join(listed.group_by(same).aggregate([(ARRIVAL, "min")]), same)
    again = listed.filter(pc.field(ARRIVAL) > pc.field(f"{ARRIVAL}_min"))["row"]
    return np.setdiff1d(positions, again.to_numpy(), True)


def _link_tables(rows: SegmentRows, flags: dict[str, Any]) -> list[str]:
    tables = rows.formats.tables
    if over := flags.get("over"):
        return [over if over in tables else over.rpartition(".")[0]]
    return [
        name
        for name, one in tables.items()
        if one.kind == "edges" and flags.get("table") in (None, name, relation_of(name))
    ]
