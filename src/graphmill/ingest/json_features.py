"""Features as JSON: an object from id to a vector or to a list of active indices, or an array of vectors."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.ingest.features import MAX_WIDTH, FeatureRows, as_float32
from graphmill.ingest.options import Options
from graphmill.ingest.tables.streams import MAX_LINE_BYTES, read_utf8
from graphmill.ingest.tables.values import Keys, keys_of
from graphmill.ingest.workspace import Array, Workspace, log
from graphmill.store import SparseMatrix
from graphmill.support.errors import InputError

_SPACE = re.compile(r"[ \t\r\n]*")
_SHAPE = 'Write {"id": [numbers], ...}.'


def read_json_features(
    path: Path, number: Callable[[Keys], Array], options: Options, workspace: Workspace
) -> FeatureRows:
    lists = _Lists(path, workspace)
    nodes = []
    scanner = _Scanner(path, options.encoding, workspace.piece_bytes)
    for keys, rows in scanner.groups(workspace.rows_per_piece(16)):
        lists.add(keys, rows)
        if scanner.keyed:
            nodes.append(number(keys_of(pa.array(keys, pa.string()))))
    return FeatureRows(lists.finish(options.feature_lists), str(path), np.concatenate(nodes) if nodes else None)


class _Lists:
    """Keeps the numbers on disk until all have been seen, for only then is it known what they mean."""

    def __init__(self, path: Path, workspace: Workspace) -> None:
        self._path, self._workspace = path, workspace
        self._values = workspace.new_array(np.float32)
        self._lengths: list[Array] = []
        self._first_of_length: dict[int, str] = {}
        self._not_an_index: str | None = None  # where the first such value is
        self._rows_with_repeats = self._highest = 0
        self._ascending = True

    def add(self, keys: list[str], rows: list[Any]) -> None:
        for key, row in zip(keys, rows, strict=True):
            if type(row) is not list or not set(map(type, row)) <= {int, float, bool}:
                shown = next(item for item in row if type(item) not in (int, float, bool)) if type(row) is list else row
                raise InputError(f"{self._at(key)}: holds {json.dumps(shown)[:60]}, not a list of numbers. {_SHAPE}")
            self._first_of_length.setdefault(len(row), key)
            if self._not_an_index is None:
                if not set(map(type, row)) <= {int} or min(row, default=0) < 0:
                    self._not_an_index = key
                distinct = sorted(set(row))
                self._rows_with_repeats += len(distinct) < len(row)
                self._ascending &= distinct == row
                self._highest = max([self._highest, *distinct[-1:]])
        lengths = np.array(list(map(len, rows)), np.int64)
        try:
            flat = np.fromiter(chain.from_iterable(rows), np.float64, lengths.sum())
        except OverflowError:
            raise InputError(f"{self._path}: holds a number too large for float32. Scale the features down.") from None
        ends = np.cumsum(lengths)
        self._values.append(as_float32(flat, lambda cell: self._at(keys[np.searchsorted(ends, cell, "right")])))
        self._lengths.append(lengths)

    def finish(self, meaning: str | None) -> Array | SparseMatrix:
        values = self._values.finish()
        if not len(values):
            raise InputError(f"{self._path}: holds no features. {_SHAPE}")
        lengths = np.concatenate(self._lengths)
        usual = int(np.bincount(lengths).argmax())
        if meaning is None:
            meaning = "indices" if self._look_like_indices(lengths, usual) else "vectors"
            if self._not_an_index is None:
                log.info(f"{self._path}: its lists are taken as {meaning}; --feature-lists says otherwise")
        if meaning == "vectors":
            if odd := next(((size, key) for size, key in self._first_of_length.items() if size != usual), None):
                raise InputError(
                    f"{self._at(odd[1])}: has {odd[0]} values, and most have {usual}. Give every vector the same "
                    "length; for lists of active features, add --feature-lists indices."
                )
            return values.reshape(len(lengths), usual)
        if self._not_an_index is not None:
            raise InputError(f"{self._at(self._not_an_index)}: holds what is no index. Give whole numbers from 0.")
        if self._highest >= MAX_WIDTH:
            raise InputError(
                f"{self._path}: has the feature index {self._highest}, and the limit is {MAX_WIDTH - 1:,}. "
                "Number the features from 0."
            )
        return self._active(values, lengths)

    def _look_like_indices(self, lengths: Array, usual: int) -> bool:
        if self._not_an_index is not None:
            return False
        if (lengths == usual).all():  # By chance, counts or measurements would not all ascend.
            return self._ascending and usual > 1 and len(lengths) * (usual - 1) >= 30
        # Vectors of which a few have the wrong length repeat values, as lists of indices seldom do.
        return not ((lengths == usual).mean() > 0.5 and self._rows_with_repeats > len(lengths) / 2)

    def _active(self, values: Array, lengths: Array) -> SparseMatrix:
        """An index that is listed twice is still 1."""
        workspace, width = self._workspace, self._highest + 1
        indices, counts = workspace.new_array(np.int32), np.zeros(len(lengths) + 1, np.int64)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        first = 0
        while first < len(lengths):
            last = max(int(np.searchsorted(offsets, offsets[first] + workspace.rows_per_piece(8))) - 1, first + 1)
            rows = np.repeat(np.arange(last - first), lengths[first:last])
            rows, columns = np.divmod(
                np.unique(rows * width + values[offsets[first] : offsets[last]].astype(int)), width
            )
            workspace.release(values)
            indices.append(columns)
            counts[first + 1 : last + 1] = np.bincount(rows, minlength=last - first)
            first = last
        return SparseMatrix(np.cumsum(counts), indices.finish(), np.broadcast_to(np.float32(1), counts.sum()), width)

    def _at(self, key: str) -> str:
        return f"{self._path}, key {key[:80]!r}"


class _Scanner:
    """Steps through the outermost object or array, and has `json` decode one member at a time."""

    def __init__(self, path: Path, encoding: str | None, piece_bytes: int) -> None:
        self._path = path
        self._pieces = codecs.iterdecode(read_utf8(path, encoding, piece_bytes), "utf-8")
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._position, self._lines_before = "", 0, 0
        self.keyed = self._take("{[") == "{"

    def groups(self, size: int) -> Iterator[tuple[list[str], list[Any]]]:
        """Keys and values, about `size` numbers at a time. In an array, the keys are positions."""
        keys: list[str] = []
        rows: list[Any] = []
        closing, count, held = "}" if self.keyed else "]", 0, 0
        mark = self._take(closing) if self._peek() == closing else ","
        while mark == ",":
            if self.keyed:
                if self._peek() != '"':
                    raise self._fault(self._position, "a key in double quotes is expected")
                keys.append(self._value())
                if not keys[-1] or re.search("[\ud800-\udfff]", keys[-1]):
                    raise self._fault(self._position, "the key is blank or is not text")
                self._take(":")
            else:
                keys.append(str(count))
            rows.append(self._value())
            count, held = count + 1, held + 8 + (len(rows[-1]) if type(rows[-1]) is list else 0)
            mark = self._take("," + closing)
            if held >= size or mark == closing:
                yield keys, rows
                keys, rows, held = [], [], 0
        if self._peek():
            raise self._fault(self._position, "more follows the end")

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = self._decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not cut_off or len(self._text) - self._position > MAX_LINE_BYTES or not self._read_more():
                    raise self._fault(error.pos, error.msg.removesuffix(" at").lower()) from None
            except (RecursionError, ValueError):
                raise self._fault(self._position, "a value is nested too deeply or is too long") from None

    def _peek(self) -> str:
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, marks: str) -> str:
        mark = self._peek()
        if not mark or mark not in marks:
            raise self._fault(self._position, f"{' or '.join(map(repr, marks))} is expected")
        self._position += 1
        return mark

    def _read_more(self) -> bool:
        try:
            piece = next(self._pieces, "")
        except UnicodeDecodeError:
            raise InputError(f"{self._path}: is not UTF-8. Save it so, or name its encoding with --encoding.") from None
        if piece:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + piece, 0
        return bool(piece)

    def _fault(self, position: int, cause: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        near = self._text[max(position - 20, 0) : position + 20]
        return InputError(f"{self._path}, line {line}, near {near!r}: is not valid JSON: {cause}. {_SHAPE}")
