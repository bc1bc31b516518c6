"""A run of `graphmill train` among a stream's arrays. Its files are published as bytes, so its own readers serve."""

from __future__ import annotations

import os
import re
import threading
import weakref
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from graphmill.runtime.run_folder import (
    CHECKPOINT,
    DATA,
    FORMAT,
    LOG,
    OUTPUTS,
    RECORD,
    TIMING,
    TRIALS,
    VERSION,
    RunFolder,
    StoreReference,
)
from graphmill.store.tensors import Arrays, prefixed, under
from graphmill.stream.model import digest_of
from graphmill.support.documents import encode_document
from graphmill.support.errors import InputError
from graphmill.support.files import is_plain_name, write_failed
from graphmill.support.folders import ScratchFolder

RUN = "run"  # in a model's notes, the digest of its files; and ahead of their names

_OF_TRAINING = CHECKPOINT, LOG, TIMING, OUTPUTS
_PATHS = "examples", "warm_start"
_TIMINGS = re.compile("second|_ms$")
_Value = TypeVar("_Value")


def pack_run(run: Path, wanted: Callable[[str], bool]) -> Arrays:
    """Without what tells of the machine or the clock, so that the same data gives the same bytes."""
    files = [*run.glob("*"), *(run / DATA).glob("*"), *(run / TRIALS).glob("*"), *(run / TRIALS).glob("*/*")]
    arrays = {}
    for path in sorted(path for path in files if path.suffix in (".json", ".safetensors", ".parquet")):
        if wanted(name := path.relative_to(run).as_posix()) and path.name not in _OF_TRAINING:
            data = path.read_bytes()
            if path.name == RECORD:
                record = RunFolder(path.parent).read_record()
                record.store, record.results = StoreReference("", "", ""), _untimed(record.results)
                for part in record.settings, record.model, record.results:
                    part |= {key: None for key in _PATHS if isinstance(part.get(key), str)}
                data = encode_document(record, FORMAT, VERSION)
            arrays[name] = np.frombuffer(zlib.compress(data, 1), np.uint8)
    return prefixed(f"{RUN}/", arrays)


def of_trials(names: Collection[str]) -> Callable[[str], bool]:
    """All of a run's files but those of other trials."""
    return lambda file: not file.startswith(TRIALS) or file.split("/")[1] in names


def run_digest(fitted: Arrays) -> str:
    return digest_of(under(f"{RUN}/", fitted))


class UnpackedRun:
    """A folder that lasts as long as this object."""

    _recent: ClassVar[weakref.WeakValueDictionary[str, UnpackedRun]] = weakref.WeakValueDictionary()
    _last: UnpackedRun | None = None
    _lock = threading.Lock()

    def __init__(self, fitted: Arrays, last: UnpackedRun | None) -> None:
        self._scratch = ScratchFolder()
        self.path, self._kept = self._scratch.path, dict[str, Any]()
        self._files = under(f"{RUN}/", fitted)
        for name, data in self._files.items():
            if not all(map(is_plain_name, name.split("/"))):
                raise InputError(
                    f"the stream's model names the file {name!r}, outside its run. Restore it from a copy."
                )
            try:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                if last and last._files.get(name) is data:  # Only the networks change with each slice.
                    with suppress(OSError):
                        os.link(last.path / name, self.path / name)
                        continue
                (self.path / name).write_bytes(zlib.decompress(data.data))
            except OSError as error:
                raise write_failed(self.path / name, error) from error
        self.record = RunFolder(self.path).read_record()

    @classmethod
    def of(cls, fitted: Arrays, digest: str) -> UnpackedRun:
        """Slices and versions that share a run share its folder."""
        with cls._lock:
            known = cls._recent.get(digest)  # The system may have cleared a folder that is weeks old.
            cls._last = cls._recent[digest] = (
                known if known and RunFolder(known.path).exists() else cls(fitted, cls._last)
            )
            return cls._last

    def once(self, name: str, make: Callable[[], _Value]) -> _Value:
        """For what is read from its files."""
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]  # type: ignore[no-any-return]


def _untimed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: None if _TIMINGS.search(key) else _untimed(one) for key, one in value.items()}
    return [*map(_untimed, value)] if isinstance(value, list) else value
