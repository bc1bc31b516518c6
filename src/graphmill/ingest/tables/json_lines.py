"""JSON Lines: an object a row. Numbers stay as they are written, like the cells of a text table."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from graphmill.ingest.tables.streams import decode, read_lines, read_utf8
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.tables.text import MAX_COLUMNS
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

_SAMPLE_BYTES, _HEAD_BYTES = 256 << 10, 4 << 20
# Arrow's reader would round long integers, and make dates of ids that look like them.
_parse = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


def json_kind(path: Path, encoding: str | None) -> str | None:
    """By its first lines: "JSON Lines", "JSON" for a single document, or None."""
    if not re.match(rb'\s*(\{\s*["}]|\[\s*[\[{])', next(read_utf8(path, encoding, 4096), b"")):
        return None
    return (
        "JSON Lines"
        if re.match(rb"\s*\{.*\}[ \t]*[\r\n]\s*\{", next(read_utf8(path, encoding, _HEAD_BYTES)))
        else "JSON"
    )


class JsonLinesTable(TableReader):
    """Writers leave out the keys that are null, so the columns are the keys of all rows."""

    def __init__(self, path: Path, encoding: str | None, workspace: Workspace) -> None:
        self.path, self._encoding = path, encoding
        keys: dict[str, Any] = {}
        for block, line in self._blocks(workspace.piece_bytes // 4):
            for row in self._rows(block, line)[0]:
                keys.update(row)
            if len(keys) > MAX_COLUMNS:
                raise InputError(f"{path}: has over {MAX_COLUMNS:,} different keys. Give each row the same ones.")
        self.keys = list(keys)
        super().__init__(path, [], workspace)
        self.add_keys([])

    def add_keys(self, keys: list[str]) -> None:
        """Those of other parts of the same table."""
        self.keys = list(dict.fromkeys([*self.keys, *keys]))
        self.names = [key.encode(errors="backslashreplace").decode() for key in self.keys]

    def _sample(self) -> RowBatch | None:
        batches = (self._batch(range(len(self.names)), *block) for block in self._blocks(_SAMPLE_BYTES))
        return next(filter(len, batches), None) if self.names else None

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        # As Python's objects, a piece takes many times its size.
        return (partial(self._batch, columns, *block) for block in self._blocks(self._workspace.piece_bytes // 4))

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """The last line may come alone, and a small file's sample must have it."""
        line, held = 1, b""
        for block in read_lines(self.path, self._encoding, size):
            if len(held := held + block) >= size // 2:
                yield held, line
                line, held = line + held.count(b"\n"), b""
        yield held, line

    def _rows(self, block: bytes, line: int) -> tuple[list[dict[str, Any]], list[int]]:
        """Each with its line."""
        filled = {at: text for at, text in enumerate(decode(block, self.path, line).split("\n"), line) if text.strip()}
        with suppress(ValueError, RecursionError):  # One call is several times faster than one for each line.
            rows = _parse(f"[{','.join(filled.values())}]")
            if len(rows) == len(filled) and set(map(type, rows)) <= {dict}:
                return rows, list(filled)
        for at, text in filled.items():
            try:
                cause = None if isinstance(_parse(text), dict) else "it has no keys"
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply")
            if cause:
                raise InputError(f"{self.path}, line {at}: is not a JSON object ({cause}). Write one on each line.")
        raise InputError(f"{self.path}, from line {line}: is nested too deeply. Write a flat object on each line.")

    def _batch(self, columns: Sequence[int], block: bytes, line: int) -> RowBatch:
        rows, lines = self._rows(block, line)
        try:
            arrays = {at: _column([row.get(self.keys[at]) for row in rows]) for at in columns}
        except UnicodeError:
            raise InputError(
                f"{self.path}, from line {line}: has an escape that is no character. Correct it."
            ) from None
        return RowBatch(self, arrays, lambda row: f"{self.path}, line {lines[row]}")


def _column(cells: list[Any]) -> pa.Array:
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {list}:
        lists = pa.array([cell and [*map(_text, cell)] for cell in cells], pa.list_(pa.string()))
        for kind in pa.int64(), pa.float64():
            with suppress(pa.ArrowInvalid):
                return lists.cast(pa.list_(kind))
        return lists
    return pa.array(cells if kinds <= {str} else [*map(_text, cells)], pa.string()).fill_null("")


def _text(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell)
