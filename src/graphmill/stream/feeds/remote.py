"""Files that may be on another machine. fsspec finds them, and they are read from a local copy."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from graphmill.ingest.tables.folders import natural_order
from graphmill.support.errors import InputError, without_secrets

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 10.0
_MODIFIED = ("mtime", "LastModified", "last_modified", "updated")


class RemoteFile(NamedTuple):
    name: str  # from the root, with slashes
    is_folder: bool
    size: int
    modified: float | None  # Unix time


class Unreachable(InputError):
    """The file system failed, which says nothing of the data."""


class Location:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._given, self._options = url, options
        self.url = self._without_secrets(url).rstrip("/")
        try:
            self._system, self._root = self._connect()
        except Exception as error:  # Each driver has errors of its own.
            remedy = "Install its fsspec driver" if isinstance(error, ImportError) else "Check it and `storage_options`"
            cause = self._without_secrets(str(error).removesuffix("."))
            raise InputError(f"{self.url}: cannot be opened: {cause}. {remedy}.") from None
        self._broken = False
        self._root = self._root.rstrip("/")
        self.is_local = isinstance(self._system, LocalFileSystem)

    def show(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def is_table(self) -> bool:
        with self._reaching(""):
            if self._system.isfile(self._root):  # To HTTP, the page that lists a folder is a file too.
                return bool(self._system.info(self._root).get("mimetype") != "text/html")
        return self.url.endswith(".parquet") and self.is_local and any(Path(self._root).glob("*.parquet"))

    def exists(self) -> bool:
        with self._reaching(""):
            return bool(self._system.exists(self._root))

    def list(self, folder: str) -> list[RemoteFile]:
        """Nothing, for a folder that is not there."""
        with self._reaching(folder):
            self._system.invalidate_cache()
            try:
                found = self._system.ls(self._path(folder), detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []
            entries = []
            for info in found:
                path = info["name"].rstrip("/")
                own = path.rpartition("/")[2]
                # Some stores list a folder in itself, and a web page has links that sort it.
                if path.lstrip("/") == self._path(folder).lstrip("/") or (own[:1] in "?#" and not self.is_local):
                    continue
                is_folder = info["type"] == "directory" or bool(
                    (info.get("islink") or info["type"] == "link") and self._system.isdir(path)
                )
                size = self._system.size(path) if info.get("size") is None and not is_folder else info.get("size")
                entries.append(RemoteFile(f"{folder}/{own}".lstrip("/"), is_folder, size or 0, _modified(info)))
        return sorted(entries, key=lambda entry: (natural_order(entry.name), entry.name))

    def files(self) -> Sequence[RemoteFile]:
        """Of a location that is one table."""
        with self._reaching(""):
            self._system.invalidate_cache()
            info = self._system.info(self._root) if self._system.isfile(self._root) else None
        if info is None:
            return [entry for entry in self.list("") if not entry.is_folder and entry.name[0] not in "._"]
        return [RemoteFile("", False, info.get("size") or 0, _modified(info))]

    def poll(self, given: float | None) -> float:
        """The pause between looks."""
        return max(0.01, given or (_POLL_SECONDS if self.is_local else _REMOTE_POLL_SECONDS))

    @contextmanager
    def local(self, names: Sequence[str]) -> Iterator[Sequence[Path]]:
        """Messages that name a copy are made to name the file itself."""
        if self.is_local:
            yield [Path(self.url if "://" not in self.url else self._root, name) for name in names]
            return
        with tempfile.TemporaryDirectory(prefix="graphmill-slice-") as folder:
            shown = self.url if any(names) else self.url.rpartition("/")[0]
            copies = [Path(folder, name or self._root.partition("?")[0].rpartition("/")[2]) for name in names]
            for name, copy in zip(names, copies, strict=True):
                with self._reaching(name):
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    self._system.get_file(self._path(name), str(copy))
            try:
                yield copies
            except InputError as error:
                raise type(error)(str(error).replace(folder, shown)) from None

    def _connect(self) -> tuple[Any, str]:
        if "://" not in self._given:  # So that no character of a local path has a meaning.
            return LocalFileSystem(), Path(self._given).absolute().as_posix()
        # fsspec would hand out the same object again, and with it a connection that has broken.
        system, root = url_to_fs(self._given, **{"skip_instance_cache": True, **self._options})
        return system, root

    def _without_secrets(self, text: str) -> str:
        return without_secrets(text) if "://" in self._given else text

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextmanager
    def _reaching(self, name: str) -> Iterator[None]:
        try:
            if self._broken:
                self._system, self._broken = self._connect()[0], False
            yield
        except Exception as error:
            self._broken, cause = True, self._without_secrets(repr(error))
            raise Unreachable(f"{self.show(name)}: cannot be read: {cause}. Check the path and your access.") from None


def _modified(info: Mapping[str, Any]) -> float | None:
    if isinstance(milliseconds := info.get("modificationTime"), int | float):  # WebHDFS's
        return milliseconds / 1000
    value = next((info[key] for key in _MODIFIED if key in info), None)
    return (
        value.timestamp() if isinstance(value, datetime) else float(value) if isinstance(value, int | float) else None
    )
