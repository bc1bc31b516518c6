"""The ids of one type with their embeddings, wherever those are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.ids import IdIndex, find_trimmed, id_texts, unknown_id
from graphmill.stream.subscriber import PublishedModel
from graphmill.support.errors import InputError

Id = str | int


class IdTable(ABC):
    name: str
    rows: Array  # float32 [ids, width]
    drifts_slowly = True  # Else an index of one version would mislead in the next.

    @abstractmethod
    def find(self, ids: list[str]) -> Array:
        """int64 row numbers, and -1 for an id that is not known."""

    @abstractmethod
    def ids(self, numbers: Array) -> list[Id]: ...

    @abstractmethod
    def everyone(self) -> pa.Array:
        """All the ids that `find` knows."""

    @property
    def count(self) -> int | None:
        return len(self.rows)

    @property
    def width(self) -> int:
        return int(self.rows.shape[1])

    @property
    def example(self) -> Id:
        return self.ids(np.zeros(1, np.int64))[0]

    def numbers(self, ids: Iterable[Any]) -> Array:
        """As `find`, but an id that is not known is refused."""
        found = find_trimmed(self.find, texts := id_texts(ids))
        if (found < 0).any():
            raise InputError(unknown_id(self.name, texts[int(np.argmin(found))], self.everyone()))
        return found

    def is_computed(self, ids: list[Id]) -> bool:
        """Whether finding them is only a lookup."""
        return True

    def fill(self, seconds: float) -> tuple[int, int] | None:
        """Make `rows` hold every id, where they are computed on demand. If the time runs out: how many, of how many."""
        return None

    def snapshot(self) -> tuple[Array, list[str] | None]:
        """Rows that will not change, and their ids if a later version may number them otherwise."""
        return self.rows, None


class StoredTable(IdTable):
    """A run's."""

    def __init__(self, index: IdIndex, rows: Array) -> None:
        self.name, self.rows, self._index = index.what, rows, index

    def find(self, ids: list[str]) -> Array:
        return self._index.find(pa.array(ids, pa.large_string()))

    def ids(self, numbers: Array) -> list[Id]:
        return list(self._index.ids.take(numbers).to_pylist())

    def everyone(self) -> pa.Array:
        return self._index.ids


class PublishedTable(IdTable):
    """A table of a stream's version."""

    def __init__(self, name: str, model: PublishedModel, table: str) -> None:
        self.name, self.rows, self._model, self._table = name, model.rows(table), model, table

    def find(self, ids: list[str]) -> Array:
        return self._model.find(self._table, ids)

    def ids(self, numbers: Array) -> list[Id]:
        return list(self._model.ids(self._table)[numbers])

    def everyone(self) -> pa.Array:
        return pa.array(self._model.ids(self._table), pa.large_string())

    def snapshot(self) -> tuple[Array, list[str] | None]:
        return self.rows.copy(), self._model.ids(self._table).tolist()
