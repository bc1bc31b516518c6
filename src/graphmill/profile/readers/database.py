"""Read-only access to a profiler's SQLite file, a column at a time."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.profile.readers.capture import UnreadableFile
from graphmill.profile.readers.files import decode_json
from graphmill.profile.tables import Ints

_MOST = 4 * 10**18  # So that the difference of two times fits 64 bits.


def read_only_uri(path: Path) -> str:
    # `immutable` takes no locks and creates no files, but would overlook a write-ahead log.
    pending = os.path.exists(f"{path}-wal")  # noqa: PTH110 (pathlib takes a tenth of a summary's time)
    return f"{path.absolute().as_uri()}?mode=ro{'' if pending else '&immutable=1'}"


class Database:
    """Each query folds a whole column into one value. That runs inside SQLite without the GIL, and is three times
    faster than fetching rows on one thread, and nine times on two."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path, self._connection = path, connection
        connection.text_factory = bytes
        self._tables = set(self.columns("sqlite_master WHERE type = 'table'", "name")[0])
        if not self._tables:
            raise UnreadableFile(path, "is an empty database")

    def has(self, *tables: str) -> bool:
        return self._tables.issuperset(tables)

    def column_or(self, table: str, column: str, default: str) -> str:
        """SQL for a column that older or other profilers leave out."""
        names = [row[1].decode() for row in self._connection.execute(f"PRAGMA table_info({table})")]
        return f"ifnull({column}, {default})" if column in names else default

    def columns(self, source: str, *expressions: str) -> list[list[Any]]:
        """`source` is what follows FROM. Floats keep 15 digits."""
        return [
            decode_json(self.path, folded, list) for folded in self._fold("json_group_array({})", source, expressions)
        ]

    def integers(self, source: str, *expressions: str) -> list[Ints]:
        """Like `columns`, exact and faster. NULL reads as -1."""
        folded = self._fold("group_concat(ifnull(CAST({} AS INTEGER), -1))", source, expressions)
        cells = np.fromstring(b",".join(filter(None, folded)), np.int64, sep=",")
        if len(cells) and max(-int(cells.min()), int(cells.max())) > _MOST:
            raise UnreadableFile(self.path, f"has an impossibly large number in {source.split()[0]}")
        return list(cells.reshape(len(folded), len(cells) // len(folded)))

    def _fold(self, aggregate: str, source: str, expressions: tuple[str, ...]) -> tuple[bytes, ...]:
        query = f"SELECT {', '.join(map(aggregate.format, expressions))} FROM {source}"
        return tuple(self._connection.execute(query).fetchone())


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    if not path.is_file():
        raise UnreadableFile(path, "is not a regular file")
    try:
        with closing(sqlite3.connect(read_only_uri(path), uri=True)) as connection:
            yield Database(path, connection)
    except sqlite3.Error as error:
        raise UnreadableFile(path, f"is truncated or not a profiler's database: {error}") from error
