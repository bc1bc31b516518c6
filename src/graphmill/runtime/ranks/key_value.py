"""A key-value store for the ranks, apart from the collectives: it still works when those have failed."""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

UNREACHABLE = (OSError, RuntimeError)  # What a store raises when it is gone.


class KeyValueStore(Protocol):
    def set(self, key: str, value: object) -> None: ...

    def get(self, key: str) -> Any:
        """The value, or None if there is none yet."""


class FolderStore:
    """For the ranks of one machine. It takes no lock, so a frozen rank cannot hold up the others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def set(self, key: str, value: object) -> None:
        partial = self.folder / secrets.token_hex(8)
        partial.write_bytes(msgspec.json.encode(value))
        partial.replace(self.folder / key)

    def get(self, key: str) -> Any:
        try:
            return msgspec.json.decode((self.folder / key).read_bytes())
        except FileNotFoundError:
            return None


class LauncherStore:
    """The launcher's key-value store, which lives on rank 0's machine."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def set(self, key: str, value: object) -> None:
        self.store.set(f"graphmill.{key}", msgspec.json.encode(value).decode())

    def get(self, key: str) -> Any:
        key = f"graphmill.{key}"
        return msgspec.json.decode(self.store.get(key)) if self.store.check([key]) else None  # `get` would wait.
