"""The rows that queries are scored against, a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphmill.kernels.cpu.embedding.rows import gather_rows
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.scratch import Scratch
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.store.arrays import gather_mapped

TILE = 512
_TILES_A_READ = 8  # from disk, or for one call of a kernel that takes several


class Tile(NamedTuple):
    ids: Array  # ascending
    rows: Array  # [ids, width], only to be read

    def part(self, start: int, size: int) -> Tile:
        return Tile(self.ids[start : start + size], self.rows[start : start + size])


class Candidates(NamedTuple):
    """In ascending order: a range of the table's rows, or of a list of them."""

    table: EmbeddingTable
    on_disk: bool  # Its pages are given back once they are read.
    span: range
    ids: Array | None = None
    places: Array | None = None  # of the ids' rows in this process

    @classmethod
    def of(cls, table: EmbeddingTable, on_disk: bool = False) -> Candidates:
        """All whose rows this process has."""
        return cls(table, on_disk, range(len(table.rows)))

    def among(self, ids: Array | None) -> Candidates:
        if ids is None or len(ids) == self.table.count:
            return self
        own, places = self.table.places(ids := ids.astype("int64", copy=False))
        return Candidates(self.table, self.on_disk, range(len(own)), ids[own], places)

    def gather(self, ids: Array) -> Array:
        """Of a sharded table, a collective."""
        return gather_mapped(self.table.rows, ids) if self.on_disk else self.table.gather(ids)

    def split(self, parts: int) -> list[Candidates]:
        size = TILE * -(-len(self.span) // (parts * TILE))
        if len(self.span) <= size:
            return [self]
        return [self._replace(span=self.span[at : at + size]) for at in range(0, len(self.span), size)]

    def tiles(self, scratch: Scratch) -> Iterator[Tile]:
        for read in self.reads(scratch, _TILES_A_READ if self.on_disk else 1):
            yield from (read.part(start, TILE) for start in range(0, len(read.ids), TILE))

    def reads(self, scratch: Scratch, tiles: int | None = None) -> Iterator[Tile]:
        """Several tiles as one."""
        table, size = self.table, TILE * (tiles or _TILES_A_READ)
        for start in self.span[::size]:
            stop = min(start + size, self.span.stop)
            ids = table.ids_at(start, stop) if self.ids is None else self.ids[start:stop]
            if self.on_disk:
                rows = self.gather(ids)
            elif self.places is None:
                rows = table.rows[start:stop]
            else:
                gather_rows(table.rows, self.places[start:stop], rows := scratch.array("tile", len(ids), table.width))
            yield Tile(ids, rows)
