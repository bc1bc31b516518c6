"""A table whose rows are in several files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.options import Options
from graphmill.ingest.tables.folders import PartFile
from graphmill.ingest.tables.json_lines import JsonLinesTable
from graphmill.ingest.tables.table import RowBatch, TableReader, plain
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError

_SAMPLE_ROWS, _SAMPLE_PARTS = 1000, 50


class PartsTable(TableReader):
    """Columns are matched by name, and the keys of Hive's partitions follow them, as text."""

    def __init__(
        self,
        path: Path,
        parts: list[PartFile],
        role: str,
        options: Options,
        workspace: Workspace,
        open_file: Callable[[Path, Options], TableReader],
    ) -> None:
        self._open_file, self._role = open_file, role
        parts = [part for part in parts if part.path.stat().st_size] or parts
        # Spark writes a part for each task, with or without rows.
        opened = ((at, open_file(part.path, options)) for at, part in enumerate(parts))
        start, first = next(((at, one) for at, one in opened if one.names), None) or (
            0,
            open_file(parts[0].path, options),
        )
        self._parts, self._first = parts[start:], first
        if isinstance(first, TextTable) and first.dialect.starts_with_words and self._first_row_repeats(options):
            self._first = first = open_file(first.path, replace(options, header=(role,)))
        if isinstance(first, JsonLinesTable):
            for other in (open_file(part.path, options) for part in self._parts[1:]):
                first.add_keys(other.keys if isinstance(other, JsonLinesTable) else [])
        known = {"expected": (*options.expected, *first.names)} if first.named else {"no_header": (role,)}
        delimiter = first.delimiter if first.delimiter and len(first.names) > 1 else options.delimiter
        self._options = replace(options, delimiter=delimiter, **known)
        self._keys = [key for key in self._parts[0].partition if key not in first.names]
        super().__init__(path, [*first.names, *self._keys] if first.names else [], workspace, named=first.named)
        self.may_have_header, self.declared = first.may_have_header, first.declared
        self.delimiter, self.decimal = first.delimiter, first.decimal
        if len(self._parts) > 1:
            log.info(f"{path}: has {len(self._parts):,} parts, from {first.path.name} to {parts[-1].path.name}")

    def _first_row_repeats(self, options: Options) -> bool:
        """If every part starts with the same words, and they stand nowhere else, those are a header."""
        plainly, firsts, others = replace(options, no_header=(self._role,)), [], set[str]()
        for part in self._parts[:_SAMPLE_PARTS]:
            if sample := self._open_file(part.path, plainly).sample:
                columns = [column[:_SAMPLE_ROWS].to_pylist() for column in islice(sample.columns.values(), 16)]
                firsts.append(tuple(cells[0] for cells in columns))
                others.update(cell for cells in columns for cell in cells[1:])
        return len(firsts) > 1 and len(set(firsts)) == 1 and others.isdisjoint(firsts[0])

    def _sample(self) -> RowBatch | None:
        every, batches, rows = range(len(self.names)), list[RowBatch](), 0
        for part, table in self._tables():
            if (sample := table.sample) is not None:
                batch = self._aligned(part, self._positions(part, table, every), partial(replace, sample))
                if batches and any(batch.columns[at].type != batches[0].columns[at].type for at in every):
                    break
                batches.append(batch)
                if (rows := rows + len(batch)) >= _SAMPLE_ROWS or len(batches) == _SAMPLE_PARTS:
                    break
        starts = np.cumsum([0, *map(len, batches)])

        def place(row: int) -> str:
            at = int(starts.searchsorted(row, "right")) - 1
            return batches[at].place(row - int(starts[at]))

        columns = {at: pa.concat_arrays([batch.columns[at] for batch in batches]) for at in every if batches}
        return RowBatch(self, columns, place) if batches else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        for part, table in self._tables():
            positions = self._positions(part, table, columns)
            own = sorted({at for at in positions.values() if at is not None}) or [0]
            for parse in table._pieces(own):
                yield partial(self._aligned, part, positions, parse)

    def _tables(self) -> Iterator[tuple[PartFile, TableReader]]:
        others = ((part, self._open_file(part.path, self._options)) for part in islice(self._parts, 1, None))
        return (pair for pair in chain([(self._parts[0], self._first)], others) if pair[1].names)

    def _positions(self, part: PartFile, table: TableReader, columns: Sequence[int]) -> dict[int, int | None]:
        """Where the part has each column. None for a key of its partition, and for what it may lack."""
        first, width = self._first, len(self._first.names)
        if set(self._parts[0].partition) != set(part.partition):
            raise InputError(f"{part.path}: is in other folders of partitions than {first.path}. Move one of the two.")
        if isinstance(table, JsonLinesTable) and isinstance(first, JsonLinesTable):
            return {
                at: table.keys.index(first.keys[at]) if at < width and first.keys[at] in table.keys else None
                for at in columns
            }
        if table.names == first.names and table.named:
            return {at: at if at < width else None for at in columns}
        if table.named:
            ours, theirs = (
                {plain(name): at for at, name in enumerate(one.names) if not one.is_row_counter(at)}
                for one in (first, table)
            )
            counters = sum(map(table.is_row_counter, range(len(table.names))))
            if ours.keys() == theirs.keys() and len(theirs) + counters == len(table.names):
                return {at: theirs.get(plain(first.names[at])) if at < width else None for at in columns}
        elif len(table.names) == width:
            if _stem(table.path) != _stem(first.path) and self.path.is_dir():
                raise InputError(
                    f"{self.path}: {first.path.name} and {table.path.name} may be different tables, for no header "
                    f"ties them. Name one; or if all are parts, give a glob in quotes, such as '{self.path}/*'."
                )
            return {at: at if at < width else None for at in columns}
        raise InputError(
            f"{table.path}: has other columns than {first.path}: {_listed(table)}, not {_listed(first)}. "
            "Give every part the same, or name the table's own files with a glob in quotes."
        )

    def _aligned(self, part: PartFile, positions: dict[int, int | None], parse: Callable[[], RowBatch]) -> RowBatch:
        batch = parse()
        if all(column == at for column, at in positions.items()):
            return RowBatch(self, batch.columns, batch.place)
        columns = {
            column: pa.repeat(part.partition.get(self.names[column], ""), len(batch))
            if at is None
            else batch.columns[at]
            for column, at in positions.items()
        }
        return RowBatch(self, columns, batch.place)


def _stem(path: Path) -> str:
    """What the names of one table's parts share."""
    return re.split("[^a-z]", path.name.lower())[0]


def _listed(table: TableReader) -> str:
    return str(table.names[:20]) if table.named else f"{len(table.names):,} without names"
