"""Files that map numbers to names: `number<TAB>name` as DGL-KE's, `name<TAB>number` as OpenKE's, or a name a line."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.options import Options
from graphmill.ingest.tables import RowBatch, TableReader, open_table, values
from graphmill.ingest.tables.streams import read_lines
from graphmill.ingest.tables.table import plain
from graphmill.ingest.tables.text import TextTable
from graphmill.ingest.triples.numbering import NameMap, as_numbers
from graphmill.ingest.vocabulary import VocabularyBuilder, as_strings
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.support.errors import InputError

_NUMBER_HEADINGS = ("id", "idx", "index", "number", "code")
_NAME_HEADINGS = ("name", "entity", "relation", "label")


def count_lines(path: Path, options: Options, workspace: Workspace) -> int:
    return sum(block.count(b"\n") for block in read_lines(path, options.encoding, workspace.piece_bytes))


def read_map(path: Path, options: Options, workspace: Workspace) -> NameMap:
    table = _open(path, options, workspace)
    numeric = _numeric_columns(table)
    if len(table.names) == 1:
        number, name = None, 0
    elif not numeric:
        raise InputError(f"{path}: has no column of whole numbers. Give a number and a name on each line.")
    else:
        number = numeric[0] if len(numeric) == 1 else _choose_numbers(table, numeric)
        others = [column for column in range(len(table.names)) if column != number]
        name = next((column for column in others if plain(table.names[column]) in _NAME_HEADINGS), others[0])

    def convert(batch: RowBatch) -> tuple[Array | None, values.Keys]:
        return None if number is None else _whole_numbers(batch, number), values.ids(batch, name)

    parts = list(table.read({name, number or 0}, convert))
    names = pa.chunked_array([as_strings(keys).cast(pa.large_string()) for _, keys in parts]).combine_chunks()
    check_count(path, table.count, len(names))
    numbers = None if number is None else np.concatenate([part for part, _ in parts if part is not None])
    del parts
    if numbers is not None and (np.diff(numbers) <= 0).any():
        order = np.argsort(numbers)
        numbers, names = numbers[order], names.take(order)
        if len(repeats := np.flatnonzero(np.diff(numbers) == 0)):
            both = " and ".join(map(repr, names[repeats[0] : repeats[0] + 2].to_pylist()))
            raise InputError(f"{path}: the number {numbers[repeats[0]]} is given to {both}. Give each name its own.")
    if numbers is not None and numbers[-1] == len(numbers) - 1:
        numbers = None
    elif numbers is not None:
        log.info(f"{path}: its numbers are not 0 to {len(numbers) - 1}, so the store numbers its names in their order")
    return name_map(names, str(path), workspace, numbers)


def name_map(names: pa.Array, where: str, workspace: Workspace, numbers: Array | None = None) -> NameMap:
    vocabulary, step = VocabularyBuilder(workspace), workspace.rows_per_piece(16)
    for start in range(0, len(names), step):
        given = vocabulary.number(values.keys_of(names[start : start + step]))
        if len(repeats := np.flatnonzero(given != np.arange(start, start + len(given)))):
            name = names[start + repeats[0]].as_py()
            raise InputError(f"{where}: the name {name!r} stands twice. Give each number a name of its own.")
    return NameMap(where, vocabulary, numbers)


def check_count(path: Path, declared: int | None, rows: int) -> None:
    if declared not in (None, rows):
        raise InputError(
            f"{path}: its first line says that {declared:,} rows follow, and {rows:,} do. "
            "If it was cut short, copy it again; else correct that line, or remove it."
        )


def _open(path: Path, options: Options, workspace: Workspace) -> TableReader:
    """A map need not have the triples' delimiter, and in a list of names, commas and spaces divide nothing."""
    for delimiter in [options.delimiter] if options.verbatim else [None, options.delimiter, "\t"]:
        table = open_table(path, "names", replace(options, delimiter=delimiter), workspace, _is_header)
        numbered = isinstance(table, TextTable) and table.dialect.has_integers
        try:
            if table.sample is None:
                raise InputError(f"{path}: is empty. Give a number and a name on each line.")
        except InputError:
            if delimiter == "\t" or options.verbatim or not table.names or numbered:
                raise
            continue
        if len(table.names) > 1 and (numbered or _numeric_columns(table)):
            break
    return table


def _is_header(cells: list[str], later: list[list[str]]) -> bool:
    numeric = [column for column in range(len(cells)) if later and all(row[column].isdecimal() for row in later)]
    if len(cells) < 2 or not numeric or any(cells[column].isdecimal() for column in numeric):
        return False
    return any(plain(cell).endswith((*_NUMBER_HEADINGS, *_NAME_HEADINGS)) for cell in cells)


def _numeric_columns(table: TableReader) -> list[int]:
    """Those with mostly whole numbers, so that a stray word among them is reported with its line."""
    sample = table.sample
    assert sample is not None
    return [column for column in sample.columns if np.mean(as_numbers(values.texts(sample, column)) >= 0) > 0.5]


def _choose_numbers(table: TableReader, numeric: list[int]) -> int:
    """Where the names are numbers too, the map's own are those that count from 0; failing that, the usual ones."""

    def spans(batch: RowBatch) -> tuple[int, list[int]]:
        return len(batch), [int(as_numbers(values.texts(batch, column)).max()) for column in numeric]

    sizes, highest = zip(*table.read(numeric, spans), strict=True)
    counting = [column for column, top in zip(numeric, np.max(highest, axis=0), strict=True) if top == sum(sizes) - 1]
    choices = counting or numeric
    if table.named:
        return next((column for column in choices if plain(table.names[column]) not in _NAME_HEADINGS), choices[0])
    return choices[min(1, len(choices) - 1)] if "2id" in table.path.name.lower() else choices[0]


def _whole_numbers(batch: RowBatch, column: int) -> Array:
    numbers = as_numbers(values.keys_of(values.texts(batch, column)))
    if numbers.min() < 0:
        row = int(np.argmax(numbers < 0))
        text = str(batch.columns[column][row].as_py())[:80]
        raise batch.fault(row, column, f"{text!r} is not a whole number from 0. Give a number and a name on each line.")
    return numbers
