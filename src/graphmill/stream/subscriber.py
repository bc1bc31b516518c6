"""Following what a stream publishes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.keyed_columns import KeyedColumns
from graphmill.store.segments import unpack_strings
from graphmill.store.tensors import Arrays, read_tensors, under
from graphmill.stream.ledger import RESTORE, Ledger, LedgerFile, Version, read_ledger
from graphmill.stream.model import BASE_FORMAT, DELTA_FORMAT
from graphmill.support.errors import InputError, suggest


class PublishedModel:
    """One version of a stream's model."""

    def __init__(self) -> None:
        self.version = -1
        self.label: str | None = None  # of the last slice that it learned
        self.weights: Arrays = {}
        self.fitted: Arrays = {}  # read-only
        self.notes: dict[str, Any] = {}
        self._tables: dict[str, KeyedColumns] = {}

    @property
    def tables(self) -> list[str]:
        """The names of its embedding tables."""
        return list(self._tables)

    def ids(self, table: str) -> Array:
        """Text, in the order of `rows`, which differs from one subscriber to the next."""
        return self._table(table)["ids"]

    def rows(self, table: str) -> Array:
        """The embeddings, in the order of `ids(table)`."""
        return self._table(table)["rows"]

    def find(self, table: str, ids: Iterable[object]) -> Array:
        """Each id's place in `rows`, or -1 if it was never admitted or has been evicted."""
        return self._table(table).find([ids] if isinstance(ids, str) else [*map(str, ids)])

    def lookup(self, table: str, ids: Iterable[object]) -> Array:
        """A copy of each id's row. One that has none reads as zeros."""
        places, rows = self.find(table, ids), self.rows(table)
        found = np.zeros((len(places), rows.shape[1]), np.float32)
        found[places >= 0] = rows[places[places >= 0]]
        return found

    def _table(self, name: str) -> KeyedColumns:
        if name not in self._tables:
            raise InputError(f"version {self.version} has no table {name!r}. {suggest(name, self._tables)}")
        return self._tables[name]

    def _apply(self, arrays: Arrays, notes: dict[str, Any]) -> None:
        for name in notes["tables"]:
            own = under(f"tables/{name}/", arrays)
            table = self._tables.setdefault(name, KeyedColumns({"rows": own["rows"][:0].copy()}))
            gone = table.find(unpack_strings(own, "deleted").to_pylist())
            table.remove(gone[gone >= 0])
            slots = table.ensure(unpack_strings(own, "ids").to_pylist())
            table["rows"][slots] = own["rows"]
        self.weights = {name: array.copy() for name, array in under("weights/", arrays).items()}
        fitted = self.fitted | under("fitted/", arrays)
        self.fitted = {name: fitted[name] for name in notes.get("fitted", ())}
        self.version, self.label, self.notes = notes["version"], notes["label"], notes["notes"]


class Subscriber:
    """Holds the latest model of a stream's folder, or the `version` that is asked for.

    A delta changes `model` in place, and a base replaces it. Either is read and checked in full first. If another
    thread calls `refresh`, hold `lock` while you read.
    """

    def __init__(self, folder: str | Path, *, version: int | None = None) -> None:
        self.folder, self.lock, self.model = Path(folder), threading.RLock(), PublishedModel()
        self._held: tuple[str, float] | None = None  # the stream's identity, and when the model was published
        self._refreshing = threading.Lock()
        self.refresh(version)

    def refresh(self, version: int | None = None) -> bool:
        """Move to the latest version, or to that one. Returns whether the model changed."""
        with self._refreshing:
            before, ledger = (self._held, self.model.version), read_ledger(self.folder)
            while True:
                try:
                    self._move(ledger, version)
                    return before != (self._held, self.model.version)
                except InputError:  # Retention may have removed a file since the ledger was read.
                    ledger, stale = read_ledger(self.folder), ledger
                    if ledger.versions == stale.versions:
                        raise

    def follow(self, poll: float = 0.2) -> Iterator[PublishedModel]:
        """The model now, and then whenever it has changed, without end."""
        while True:
            yield self.model
            while not self.refresh():
                time.sleep(poll)

    def _move(self, ledger: Ledger, wanted: int | None) -> None:
        versions = [version for version in ledger.versions if wanted is None or version.number <= wanted]
        if not versions or wanted not in (None, versions[-1].number):
            kept = f"{ledger.versions[0].number} to {ledger.versions[-1].number}"
            raise InputError(f"{self.folder}: has no version {wanted}. It keeps the versions {kept}.")
        # A number alone is not enough: a folder that was put back from a copy gives its numbers out again.
        held = [(ledger.identity, one.published_at) for one in versions if one.number == self.model.version]
        ahead = [version for version in versions if version.number > self.model.version]
        if held == [self._held] and all(version.delta for version in ahead):
            for version in ahead:
                delta = self._read(version.delta, DELTA_FORMAT)
                with self.lock:
                    self.model._apply(*delta)
                    self._held = ledger.identity, version.published_at
        else:
            model = self._load(versions)
            with self.lock:
                self.model, self._held = model, (ledger.identity, versions[-1].published_at)

    def _load(self, versions: list[Version]) -> PublishedModel:
        first, model = max(at for at, version in enumerate(versions) if version.base), PublishedModel()
        model._apply(*self._read(versions[first].base, BASE_FORMAT))
        for version in versions[first + 1 :]:
            model._apply(*self._read(version.delta, DELTA_FORMAT))
        return model

    def _read(self, file: LedgerFile | None, format: str) -> tuple[Arrays, Any]:
        assert file
        return read_tensors(file.path(self.folder), format, remedy=RESTORE, mapped=True, checksum=file.checksum)
