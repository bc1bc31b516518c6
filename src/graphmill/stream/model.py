"""Everything that a stream learns. Executors keep nothing else, so one checkpoint and one rollback serve them all."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.keyed import AdmissionPolicy, KeyedTable
from graphmill.runtime.keyed_columns import Ids
from graphmill.store.tensors import DTYPE_NAMES, Arrays, prefixed, read_tensors, under
from graphmill.stream.ledger import RESTORE, CheckpointEntry
from graphmill.support.errors import InputError

CHECKPOINT_FORMAT, BASE_FORMAT, DELTA_FORMAT = (f"graphmill-stream-{name}" for name in ("checkpoint", "base", "delta"))
MAX_WIDTH = 1 << 24


class _TableNotes(Struct):
    width: int
    scale: float
    key: int
    limited: bool
    observed: int | None = None  # the last slice whose ids it counted


class _CheckpointNotes(Struct):
    tables: dict[str, _TableNotes]
    notes: dict[str, Any]
    state: dict[str, Any]
    published: str
    fitted: dict[str, str] = {}  # digests
    fitted_published: dict[str, str] = {}


class ModelState:
    """`tables`, `weights`, `fitted` and `notes` are published. `optimizer` and `state` are in checkpoints only.

    `notes` and `state` hold what JSON can. `fitted` is for large arrays that seldom change: one is written only when
    another has been put in its place, so it must never be changed in place.
    """

    def __init__(self, limits: AdmissionPolicy, seed: int) -> None:
        self.tables: dict[str, KeyedTable] = {}
        self.weights: Arrays = {}
        self.fitted: Arrays = {}
        self.optimizer: Arrays = {}
        self.notes: dict[str, Any] = {}
        self.state: dict[str, Any] = {}
        self._limits, self._seed = limits, seed
        self._about: dict[str, _TableNotes] = {}
        self._published = ""  # the digest of the weights and notes in the last version
        self._fitted_digests: dict[str, tuple[Array, str]] = {}
        self._fitted_published, self._fitted_saved = dict[str, str](), dict[str, str]()

    def table(self, name: str, width: int, *, scale: float = 0.01, limited: bool = True) -> KeyedTable:
        """The table of that name, which is made if it is new. `limited`: the config's `embedding` rules hold for it."""
        if not (re.fullmatch(r"[\w.-]{1,100}", name) and 1 <= width <= MAX_WIDTH):
            raise InputError(
                f"a table {name!r} of width {width} cannot be made. Give a plain name, and a width from 1."
            )
        if name not in self.tables:
            key = int(derive_key(self._seed, xxhash.xxh32_intdigest(name.encode()))) >> 1
            self._add_table(name, _TableNotes(width, float(scale), key, limited))
        if self.tables[name].width != width:
            raise InputError(
                f"the table {name!r} has rows of {self.tables[name].width} floats, not {width}. Keep that."
            )
        return self.tables[name]

    def ids(self, table: str) -> Array:
        """Like `find` and `lookup`, as a `PublishedModel` has it."""
        return self.tables[table].ids

    def find(self, table: str, ids: Ids) -> Array:
        return self.tables[table].find(ids)

    def lookup(self, table: str, ids: Ids) -> Array:
        return self.tables[table].gather(self.find(table, ids))

    def observe(self, name: str, ids: Ids, counts: Array, now: int) -> int:
        """Count a slice's ids in a table, unless another executor has. Returns how many were admitted."""
        about, table = self._about[name], self.tables[name]
        if about.observed == now:
            return 0
        if about.observed is None:
            table.restart_clock(now)
        about.observed = now
        admitted = table.observe(ids, counts, now)
        return admitted if about.limited else 0

    def evict(self, now: int) -> int:
        """From the tables that are being trained. One that no executor counts in stays as it is."""
        return sum(table.evict(now) for name, table in self.tables.items() if self._about[name].observed == now)

    def forget_clocks(self) -> None:
        """Its rows have not aged in the slices that it never saw."""
        for about in self._about.values():
            about.observed = None

    @property
    def rows(self) -> int:
        return sum(len(table) for name, table in self.tables.items() if self._about[name].limited)

    @property
    def changed(self) -> bool:
        """Whether it differs from the last published version."""
        return self._digest() != self._published or any(table.has_unpublished for table in self.tables.values())

    def check(self, executor: str) -> None:
        """That what the executor has left here can be saved."""
        for part, arrays in ("weights", self.weights), ("fitted", self.fitted), ("optimizer", self.optimizer):
            for name, array in arrays.items():
                if not (isinstance(array, np.ndarray | np.generic) and array.dtype in DTYPE_NAMES):
                    raise InputError(f"{executor}: left model.{part}[{name!r}], which is no NumPy array. Convert it.")
        try:
            msgspec.json.encode([self.notes, self.state])
        except TypeError as error:
            raise InputError(
                f"{executor}: left in model.notes or model.state what JSON cannot hold. {error}."
            ) from None

    def take_version(self, everything: bool) -> tuple[Arrays, dict[str, Any]]:
        """The arrays and notes of a base, or of a delta."""
        arrays = prefixed("weights/", self.weights)
        for name, table in self.tables.items():
            arrays |= prefixed(f"tables/{name}/", table.take_unpublished(everything))
        arrays |= self._fitted_since({} if everything else self._fitted_published)
        self._published, self._fitted_published = self._digest(), self._digests()
        fitted = {"fitted": self._fitted_published} if self.fitted else {}
        return arrays, {"tables": list(self.tables), "notes": self.notes} | fitted

    def take_checkpoint(self, everything: bool) -> tuple[Arrays, object]:
        arrays = prefixed("weights/", self.weights) | prefixed("optimizer/", self.optimizer)
        for name, table in self.tables.items():
            arrays |= prefixed(f"tables/{name}/", table.take_unsaved(everything))
        arrays |= self._fitted_since({} if everything else self._fitted_saved)
        self._fitted_saved = self._digests()
        fitted = self._fitted_saved, self._fitted_published
        return arrays, _CheckpointNotes(self._about, self.notes, self.state, self._published, *fitted)

    def restore(self, folder: Path, checkpoints: Sequence[CheckpointEntry], number: int) -> None:
        """Become checkpoint `number`: the last full one before it, and each one since."""
        earlier = [checkpoint for checkpoint in checkpoints if checkpoint.number <= number]
        self.tables, self._about, fitted = {}, {}, Arrays()
        for checkpoint in earlier[max(at for at, checkpoint in enumerate(earlier) if checkpoint.full) :]:
            remedy = f"{RESTORE} Or return to an earlier version with `graphmill rollback`."
            path, checksum = checkpoint.file.path(folder), checkpoint.file.checksum
            arrays, written = read_tensors(path, CHECKPOINT_FORMAT, remedy=remedy, mapped=True, checksum=checksum)
            saved, fitted = msgspec.convert(written, _CheckpointNotes), fitted | under("fitted/", arrays)
            for name, about in saved.tables.items():
                if name not in self.tables:
                    self._add_table(name, about)
                self.tables[name].restore(under(f"tables/{name}/", arrays))
        self.weights, self.optimizer = (
            {name: array.copy() for name, array in under(prefix, arrays).items()}
            for prefix in ("weights/", "optimizer/")
        )
        self._about, self.notes, self.state, self._published = saved.tables, saved.notes, saved.state, saved.published
        self.fitted = {name: np.array(fitted[name]) for name in saved.fitted}
        self._fitted_digests = {name: (self.fitted[name], digest) for name, digest in saved.fitted.items()}
        self._fitted_saved, self._fitted_published = saved.fitted, saved.fitted_published

    def _digests(self) -> dict[str, str]:
        known = self._fitted_digests
        self._fitted_digests = {
            name: known[name] if name in known and known[name][0] is array else (array, digest_of({name: array}))
            for name, array in sorted(self.fitted.items())
        }
        return {name: digest for name, (_, digest) in self._fitted_digests.items()}

    def _fitted_since(self, written: dict[str, str]) -> Arrays:
        return {
            f"fitted/{name}": self.fitted[name] for name, own in self._digests().items() if written.get(name) != own
        }

    def _add_table(self, name: str, about: _TableNotes) -> None:
        self._about[name] = about
        self.tables[name] = KeyedTable(
            about.width, about.scale, about.key, self._limits if about.limited else AdmissionPolicy()
        )

    def _digest(self) -> str:
        digest = xxhash.xxh3_128(msgspec.json.encode([self.notes, sorted(self.tables)], order="sorted"))
        digest.update("".join(self._digests().values()).encode())
        return digest_of(self.weights, digest)


def digest_of(arrays: Arrays, digest: xxhash.xxh3_128 | None = None) -> str:
    digest = digest or xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}".encode() + np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
