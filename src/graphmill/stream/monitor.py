"""What a stream tells of itself: a log with a line for each slice, a status file, and the same for Prometheus."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from graphmill.stream.ledger import Ledger, LogEntry
from graphmill.support.files import write_failed

LOG, STATUS, PROMETHEUS = "log.jsonl", "status.json", "metrics.prom"
_HEARTBEAT_SECONDS = 10.0
_TOTALS = {
    "slices": "Slices that are done",
    "examples": "Input rows, late ones included",
    "missing": "Slices that were skipped as missing",
    "set_aside": "Malformed slices that were set aside",
    "held_back": "Slices whose model the gate held back",
}


def add_to_totals(totals: dict[str, int], entry: LogEntry) -> dict[str, int]:
    more = 1, entry.examples + entry.late_examples, entry.missing_before, len(entry.set_aside), bool(entry.held_back)
    return {name: totals.get(name, 0) + count for name, count in zip(_TOTALS, more, strict=True)}


def read_log(folder: Path, ledger: Ledger) -> list[dict[str, Any]]:
    """Every slice that `ledger` has committed. A line that someone has damaged is passed over."""
    entries = []
    with suppress(FileNotFoundError), (folder / LOG).open("rb") as file:
        for line in file.read(ledger.log_bytes).splitlines():
            with suppress(msgspec.DecodeError):
                entries.append(msgspec.json.decode(line, type=dict[str, Any]))
    if not (last := ledger.last):
        return entries
    return [*(entry for entry in entries if entry.get("index") != last.index), msgspec.to_builtins(last)]


def read_status(folder: Path) -> dict[str, Any]:
    try:
        status = msgspec.json.decode((folder / STATUS).read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError):
        return {"state": "unknown"}
    is_active = status.get("state") in ("starting", "waiting", "learning")
    if is_active and status.get("host") == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(status["pid"]), 0)
        except ProcessLookupError:
            return status | {"state": "killed"}
        except (OSError, KeyError, ValueError, TypeError, OverflowError):
            pass
    return status


class Monitor:
    def __init__(self, folder: Path) -> None:
        self._folder, self._shown, self._shown_at = folder, ("", ""), 0.0
        self.log_bytes = 0

    def write_log(self, ledger: Ledger) -> None:
        """Make the log end with the ledger's last slice. That also mends what a kill left of its line."""
        path = self._folder / LOG
        line = msgspec.json.encode(ledger.last) + b"\n" if ledger.last else b""
        try:
            with path.open("a+b") as file:
                whole = min(file.tell(), ledger.log_bytes)
                file.seek(0)
                if line.startswith(file.read(len(line))):  # Someone has rotated it, and the count is the old file's.
                    whole = 0
                file.truncate(whole)
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise write_failed(path, error) from error
        self.log_bytes = whole + len(line)

    def show(self, state: str, detail: str, ledger: Ledger, anew: bool = False) -> None:
        if not anew and (state, detail) == self._shown and time.monotonic() - self._shown_at < _HEARTBEAT_SECONDS:
            return
        self._shown, self._shown_at = (state, detail), time.monotonic()
        status = {
            "format": "graphmill-stream-status",
            "version": 1,
            "state": state,
            "detail": detail,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "updated_at": time.time(),
            "published_version": ledger.versions[-1].number,
            "totals": ledger.totals,
            "last": ledger.last,
        }
        self._replace(STATUS, msgspec.json.format(msgspec.json.encode(status), indent=1))
        self._replace(PROMETHEUS, "".join(_prometheus(state, ledger)).encode())

    def _replace(self, name: str, content: bytes) -> None:
        """Atomic, but not flushed, and no reason to stop: these files are written again within seconds."""
        partial = self._folder / f".{name}.partial"
        with suppress(OSError):
            partial.write_bytes(content)
            partial.replace(self._folder / name)


def _prometheus(state: str, ledger: Ledger) -> Iterator[str]:
    def family(name: str, summary: str, values: float | dict[str, float] | None, label: str = "") -> Iterator[str]:
        if values is not None:
            full, kind = f"graphmill_stream_{name}", "counter" if name.endswith("_total") else "gauge"
            yield f"# HELP {full} {summary}.\n# TYPE {full} {kind}\n"
            for key, value in values.items() if isinstance(values, dict) else [("", values)]:
                quoted = key.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
                yield f'{full}{{{label}="{quoted}"}} {value}\n' if label else f"{full} {value}\n"

    states = ("starting", "waiting", "learning", "finished", "stopped", "failed")
    yield from family(
        "state", "1 for what the trainer is doing", {name: int(name == state) for name in states}, "state"
    )
    yield from family("heartbeat_timestamp_seconds", "When this file was written", time.time())
    yield from family("version", "The number of the latest published version", ledger.versions[-1].number)
    yield from family("published_timestamp_seconds", "When it was published", ledger.versions[-1].published_at)
    for name, summary in _TOTALS.items():
        yield from family(f"{name}_total", summary, ledger.totals.get(name, 0))
    if last := ledger.last:
        yield from family("metric", "A metric of the last slice", last.metrics, "name")
        yield from family("slice_examples", "The last slice's input rows", last.examples)
        yield from family("slice_seconds", "Where the last slice's time went", last.seconds, "stage")
        yield from family("lag_seconds", "From the last slice's being ready to its being done", last.lag_seconds)
        yield from family("event_lag_seconds", "From the end of its interval to its being done", last.event_lag_seconds)
        yield from family("delta_bytes", "The size of its deltas", last.delta_bytes)
        yield from family("rows", "Rows in the embedding tables", last.rows)
        yield from family("edges", "Edges in the store that have not expired", last.edges)
