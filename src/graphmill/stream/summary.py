"""What `graphmill info` and `graphmill stream` say of a stream's folder."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from graphmill.store import verify_store
from graphmill.store.tensors import read_tensors
from graphmill.stream.ledger import RESTORE, STORE, Ledger, read_ledger
from graphmill.stream.monitor import read_log, read_status
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size

_SHOWN_SLICES = 10
_SHOWN_METRICS = ("mrr", "hits@10", "accuracy", "auc", "rmse", "r2", "loss")


def summarise_stream(folder: Path, verify: bool = False) -> dict[str, Any]:
    ledger = read_ledger(folder)
    if verify:
        _verify(folder, ledger)
    status, segments = read_status(folder), {file for store in ledger.stores() for file in store.files}
    return {
        "kind": "stream",
        "path": str(folder),
        "format_version": ledger.version,
        "state": status["state"],
        "detail": status.get("detail", ""),
        "version": ledger.versions[-1].number,
        "versions": msgspec.to_builtins(ledger.versions),
        "totals": ledger.totals,
        "bytes": sum(file.bytes for file in ledger.files()) + sum(file.bytes for file in segments),
        "segments": len(ledger.store.files),
        "slices": read_log(folder, ledger),
    }


def format_stream(summary: dict[str, Any]) -> str:
    totals, versions = summary["totals"], summary["versions"]
    when = datetime.fromtimestamp(versions[-1]["published_at"], timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")
    detail = f" ({summary['detail']})" if summary["detail"] else ""
    counts = [f"{count:,} {name.replace('_', ' ')}" for name, count in totals.items() if count] or ["no slices yet"]
    restored = f", which restores {versions[-1]['restores']}" if "restores" in versions[-1] else ""
    return "\n".join(
        [
            f"{summary['path']}: a stream, {summary['state']}{detail}",
            f"{', '.join(counts)}; {format_size(summary['bytes'])} on disk",
            f"version {summary['version']}{restored}, published {when}; kept from version {versions[0]['number']} on",
            *(f"  {format_slice(entry)}" for entry in summary["slices"][-_SHOWN_SLICES:]),
        ]
    )


def format_slice(entry: dict[str, Any]) -> str:
    metrics = entry["metrics"]
    usual = {name: value for name, value in metrics.items() if name.endswith(_SHOWN_METRICS)}
    words = [f"{entry['examples']:,} examples", *[f"{entry['late_examples']:,} late"] * bool(entry["late_examples"])]
    words += [f"{name} {value:.4g}" for name, value in (usual or metrics).items()][:8]
    words += [f"{entry['seconds'].get('total', 0):.2f} s"]
    words += [f"lag {_duration(entry['lag_seconds'])}"] if entry["lag_seconds"] is not None else []
    words += [f"version {entry['versions'][-1]} ({format_size(entry['delta_bytes'])})"] if entry["versions"] else []
    words += [f"held back: {entry['held_back']}"] if entry["held_back"] else []
    words += [f"{len(entry['set_aside'])} set aside"] if entry["set_aside"] else []
    words += [f"{len(entry['left_out'])} left out as too late"] if entry.get("left_out") else []
    return f"{entry['label']}: {', '.join(words)}"


def _duration(seconds: float) -> str:
    size, unit = next(pair for pair in ((86_400, "d"), (3600, "h"), (60, "min"), (0, "s")) if seconds >= 2 * pair[0])
    return f"{seconds / (size or 1):.1f} {unit}"


def _verify(folder: Path, ledger: Ledger) -> None:
    for file in ledger.files():
        format = f"graphmill-stream-{file.name.partition('/')[0].removesuffix('s')}"
        try:
            read_tensors(file.path(folder), format, remedy=RESTORE, mapped=True, checksum=file.checksum)
        except InputError:
            if file in set(read_ledger(folder).files()):  # Else a running trainer has just retired it.
                raise
    verify_store(folder / STORE)
