"""The recorder behind `--profile`: one Chrome-trace file a rank, for Perfetto and for `graphmill profile`.

A file is a JSON array with one event a line. The first event names the format, its version and the rank. Viewers
accept an array that is never closed, so a killed run leaves a trace that lacks only its last moments.
"""

import itertools
import logging
import socket
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import msgspec

from graphmill.support.files import starts_with, write_failed

FORMAT, VERSION = "graphmill-trace", 1
FLUSH_SPANS, FLUSH_NS = 4096, 500_000_000  # The first bounds the memory, the second what a kill can lose.

_log = logging.getLogger("graphmill")


class _Spent(threading.local):
    def __init__(self) -> None:
        self.ns: defaultdict[str, int] = defaultdict(int)


_spent = _Spent()


def seconds_in(name: str) -> float:
    """How long this thread has been in spans of that name, whether or not they were recorded."""
    return _spent.ns[name] / 1e9


def traces_in(folder: Path) -> list[Path]:
    """The files that a `Recorder` wrote there, oldest first for each rank. Other tools' traces may lie beside them."""
    found = (path for path in folder.glob("rank*.trace.json") if starts_with(path, b".{,200}" + FORMAT.encode()))
    return sorted(found, key=lambda path: (len(path.name), path.name))


class Recorder:
    """Records spans while it is entered, and nothing before or after.

    An earlier trace in `folder` is kept: a resumed run writes the next file, and the analyser takes the newer one.
    """

    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        self.folder, self.rank, self.ranks = Path(folder), rank, ranks
        self._file: FileIO | None = None
        self._finished: deque[tuple[str, int, int, threading.Thread, dict[str, Any]]] = deque()
        self._named_threads: set[int | None] = set()
        self._writing = threading.Lock()
        self._origin = self._flush_at = 0

    def __enter__(self) -> "Recorder":
        try:
            self._file = self._create_file()
        except OSError as error:
            raise write_failed(self.folder, error) from error
        self._origin = perf_counter_ns()
        self._named_threads.clear()
        header = {"format": FORMAT, "version": VERSION, "rank": self.rank, "ranks": self.ranks}
        header |= {"host": socket.gethostname(), "epoch_ns": time.time_ns()}
        self._write(b"[" + _encode(self._metadata("graphmill", header)))
        self._write(b",\n" + _encode(self._metadata("process_name", {"name": f"rank {self.rank}"})))
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()
        with self._writing:
            self._write(b"\n]\n")
            self._close()

    def span(self, name: str, **args: Any) -> "_Span":
        """Time a `with` block, on any thread. It yields `args`, to which the block may add."""
        return _Span(self, name, args)

    def around(self, name: str, stage: Callable[[Any], None]) -> Callable[[Any], None]:
        """A pipeline's stage, each call of which is a span."""

        def run(batch: Any) -> None:
            with self.span(name):
                stage(batch)

        return run

    def adopt(self, trace: bytes) -> None:
        """Keep a whole trace that this rank recorded on another machine."""
        self._file = self._create_file()
        self._write(trace)
        self._close()

    def _create_file(self) -> FileIO:
        self.folder.mkdir(parents=True, exist_ok=True)
        for capture in itertools.count(1):
            suffix = f".{capture}" if capture > 1 else ""
            try:
                return FileIO(self.folder / f"rank{self.rank}{suffix}.trace.json", "x")
            except FileExistsError:
                continue
        raise AssertionError("unreachable")

    def _flush(self) -> None:
        with self._writing:
            self._flush_at = perf_counter_ns() + FLUSH_NS
            events: list[object] = []
            for _ in range(len(self._finished)):
                name, start, end, thread, args = self._finished.popleft()
                tid = thread.native_id
                if tid not in self._named_threads:
                    self._named_threads.add(tid)
                    events.append(self._metadata("thread_name", {"name": thread.name}, tid))
                events.append(
                    _Event(name, "X", self.rank, tid, (start - self._origin) / 1e3, (end - start) / 1e3, args)
                )
            self._write(b"".join([b",\n" + _encode(event) for event in events]))

    def _metadata(self, name: str, args: dict[str, Any], tid: int | None = 0) -> dict[str, Any]:
        return {"name": name, "ph": "M", "pid": self.rank, "tid": tid, "args": args}

    def _write(self, content: bytes) -> None:
        try:
            while self._file and content:
                content = content[self._file.write(content) :]
        except OSError as error:  # A full disk ends the trace, not the training.
            _log.warning("%s: the trace ends here, as it cannot be written: %s", self.folder, error.strerror)
            self._close()

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


class _NoRecorder(Recorder):
    def __enter__(self) -> Recorder:
        return self


class _Span:
    __slots__ = ("_args", "_name", "_recorder", "_start")

    def __init__(self, recorder: Recorder, name: str, args: dict[str, Any]) -> None:
        self._recorder, self._name, self._args = recorder, name, args

    def __enter__(self) -> dict[str, Any]:
        self._start = perf_counter_ns()
        return self._args

    def __exit__(self, *_: object) -> None:
        recorder, end = self._recorder, perf_counter_ns()
        _spent.ns[self._name] += end - self._start
        if recorder._file:
            recorder._finished.append((self._name, self._start, end, threading.current_thread(), self._args))
            if end >= recorder._flush_at or len(recorder._finished) >= FLUSH_SPANS:
                recorder._flush()


class _Event(msgspec.Struct, gc=False):
    name: str
    ph: str
    pid: int
    tid: int | None
    ts: float
    dur: float
    args: dict[str, Any]


def _plain(value: Any) -> object:
    """NumPy and PyTorch values among the args become numbers or lists, anything else its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode

NO_RECORDER: Recorder = _NoRecorder(Path())
