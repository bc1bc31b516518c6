"""Writing versions and checkpoints, and committing them. Only the holder of the folder's lock does."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from graphmill.store.manifest import MANIFEST, read_manifest
from graphmill.store.tensors import ArraySource, write_tensors
from graphmill.stream.appending import show_to_readers
from graphmill.stream.ledger import (
    BASES,
    CHECKPOINTS,
    DELTAS,
    STORE,
    CheckpointEntry,
    Ledger,
    LedgerFile,
    Version,
    write_ledger,
)
from graphmill.stream.model import BASE_FORMAT, CHECKPOINT_FORMAT, DELTA_FORMAT, ModelState
from graphmill.support.errors import InputError
from graphmill.support.files import sync, write_failed

FOLDERS = (STORE, BASES, DELTAS, CHECKPOINTS)
# Anything else in these folders is a user's, and stays.
_SAVED = r"(\d{8,}(-full)?|segment-[0-9a-f]{12})\.safetensors"
_OURS = re.compile(rf"{_SAVED}|\.({_SAVED}|{re.escape(MANIFEST)})\.partial")


class Publisher:
    """If a call fails, the folder is as the last commit left it, but this object and the model are not. Start anew."""

    def __init__(self, folder: Path, ledger: Ledger, model: ModelState, keep_bases: int | None) -> None:
        self.folder, self.ledger, self.model, self._keep_bases = folder, ledger, model, keep_bases
        self._committed, self._last_checkpoint = self._named(), -1
        try:
            for name in FOLDERS:
                (folder / name).mkdir(exist_ok=True)
            sync(folder)
        except OSError as error:
            raise write_failed(folder, error) from error

    def write_delta(self, label: str) -> Version:
        version = self._next_version(label)
        version.delta = self._write_version(version.number, label, everything=False)
        return version

    def write_base(self, label: str | None = None, restores: int | None = None) -> Version:
        """As a new version that no delta leads to."""
        version = self._next_version(label)
        version.base, version.restores = self._write_version(version.number, label, everything=True), restores
        return version

    def write_checkpoint(self, full: bool) -> None:
        number = self._next_checkpoint()
        name = f"{CHECKPOINTS}/{number:08d}{'-full' * full}.safetensors"
        file = self._write(name, CHECKPOINT_FORMAT, *self.model.take_checkpoint(full))
        self.ledger.checkpoints.append(CheckpointEntry(number, file, full))

    def forget_checkpoints(self, after: int) -> None:
        """Their numbers are not given out again: the files count until the next commit."""
        self._last_checkpoint = self._next_checkpoint() - 1
        self.ledger.checkpoints = [one for one in self.ledger.checkpoints if one.number <= after]

    def discard(self, segment: str | None) -> None:
        """One that no commit has named goes with the next."""
        self._committed |= {f"{STORE}/{segment}"}

    def write_what_is_due(self, every: int) -> None:
        """A base and a full checkpoint, at the end of each period of `every` slices. They follow the slice's own
        commit, so that its delta does not wait for them."""
        ledger, index = self.ledger, self.ledger.cursor.index
        if index is None or ledger.current or ledger.cursor.first is None:
            return

        period, first = (index + 1) // every, ledger.cursor.first

        def is_due(last: int | None) -> bool:
            return period > (first if last is None else last + 1) // every

        latest = ledger.versions[-1]
        base_due = is_due(ledger.base_index) and not (self.model.changed or ledger.fallback)  # the gate is shut
        if base_due:
            latest.base = latest.base or self._write_version(latest.number, latest.label, everything=True)
            latest.checkpoint, ledger.base_index = self._next_checkpoint(), index
        if base_due or is_due(ledger.checkpoint_index):
            self.write_checkpoint(full=True)
            ledger.checkpoint_index = index
            self.commit()

    def commit(self) -> None:
        self._retire()
        write_ledger(self.folder, self.ledger)
        show_to_readers(self.folder / STORE, self.ledger.published_store)
        self._committed, before = self._named(), self._committed
        self._remove(before - self._committed)

    def tidy(self, ledger: Ledger) -> None:
        """Remove whatever a trainer that was killed or stopped wrote after `ledger`, the last one on the disk."""
        self.ledger, self._committed = ledger, self._named(ledger)
        with suppress(InputError):  # The store's manifest may be a commit behind. What it names goes with the next.
            shown = read_manifest(self.folder / STORE).appended
            self._committed |= {f"{STORE}/{file.name}" for file in (shown.files if shown else ())}
        present = {f"{name}/{path.name}" for name in FOLDERS for path in (self.folder / name).iterdir()}
        self._remove(present - self._committed)

    def _named(self, ledger: Ledger | None = None) -> set[str]:
        ledger = ledger or self.ledger
        store = {f"{STORE}/{file.name}" for one in ledger.stores() for file in one.files}
        return store | {file.name for file in ledger.files()}

    def _remove(self, names: set[str]) -> None:
        for folder, _, name in (name.partition("/") for name in names):
            if folder in FOLDERS and _OURS.fullmatch(name):
                with suppress(OSError):  # The next start tries again.
                    (self.folder / folder / name).unlink()

    def _retire(self) -> None:
        """Keep the last bases and their deltas, and the checkpoints that a restart or a rollback to one would read."""
        ledger = self.ledger
        # Not a rollback's, or a few of them would push out all the versions that the next could return to.
        bases = [at for at, version in enumerate(ledger.versions) if version.base and version.restores is None]
        if self._keep_bases and len(bases) > self._keep_bases:
            ledger.versions = ledger.versions[bases[-self._keep_bases] :]
            ledger.versions[0] = msgspec.structs.replace(ledger.versions[0], delta=None, earlier_store=None)
        wanted = {version.checkpoint for version in ledger.versions} | {ledger.checkpoints[-1].number}
        wanted |= {ledger.fallback.checkpoint} if ledger.fallback else set()
        kept, needed = [], False
        for checkpoint in reversed(ledger.checkpoints):
            needed |= checkpoint.number in wanted
            kept += [checkpoint] * needed
            needed &= not checkpoint.full
        ledger.checkpoints = kept[::-1]

    def _next_version(self, label: str | None) -> Version:
        """Its checkpoint is the next one that is written."""
        versions = self.ledger.versions
        versions.append(
            Version(versions[-1].number + 1 if versions else 0, label, time.time(), self._next_checkpoint())
        )
        return versions[-1]

    def _next_checkpoint(self) -> int:
        return 1 + max(self._last_checkpoint, self.ledger.checkpoints[-1].number if self.ledger.checkpoints else -1)

    def _write_version(self, number: int, label: str | None, everything: bool) -> LedgerFile:
        arrays, notes = self.model.take_version(everything)
        folder, format = (BASES, BASE_FORMAT) if everything else (DELTAS, DELTA_FORMAT)
        return self._write(
            f"{folder}/{number:08d}.safetensors", format, arrays, {"version": number, "label": label} | notes
        )

    def _write(self, name: str, format: str, arrays: Mapping[str, ArraySource], notes: object) -> LedgerFile:
        checksum = write_tensors(self.folder / name, format, arrays, notes)
        return LedgerFile(name, (self.folder / name).stat().st_size, checksum)
