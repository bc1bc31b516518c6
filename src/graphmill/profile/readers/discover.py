"""Find one capture for each rank under a folder."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from graphmill.profile.readers.ascend import OUTPUT, AscendCapture
from graphmill.profile.readers.ascend_db import AscendDatabase, find_databases
from graphmill.profile.readers.capture import MAX_RANK, Capture, FaultLog, UnreadableFile
from graphmill.profile.readers.files import read_bytes
from graphmill.support.errors import InputError

DEFAULT_OUTPUT = "cluster_analysis_output"
MAX_DEPTH, MAX_ENTRIES = 16, 1_000_000
_OWN_MARK = b'"graphmill-trace"'
_FRAMEWORKS = {"_ascend_pt": "PyTorch", "_ascend_ms": "MindSpore"}
# What this analyser and msprof-analyze write, which may lie anywhere under the collection.
_RESULTS = re.compile(r"(communication_group|cluster_communication(_matrix)?|diagnosis|comparison)\.json")

_log = logging.getLogger("graphmill")


def discover(root: Path, faults: FaultLog, concurrent: bool = True) -> dict[int, Capture]:
    """The newest capture of each rank, in order of rank. `root` may also be one rank's folder or file."""
    if any((root / "profile").glob("rank*.trace.json")):
        root /= "profile"  # A run folder's other JSON files are no traces.
    folders, files = _walk(root, faults)
    captures: Sequence[Capture]
    if folders:
        captures = _ascend_captures(root, folders, faults)
        if trace := next(filter(_looks_like_trace, files), None):
            raise _mixed(root, "Ascend profiles", folders[0], "Chrome traces", trace)
    else:
        captures = _traces(files, faults, concurrent)
    if not captures:
        raise InputError(
            f"{root}: holds no readable profile. Expected *_ascend_pt or *_ascend_ms folders, torch.profiler traces "
            "(.json, .json.gz), or a run that was trained with --profile."
        )
    by_rank = defaultdict(list)
    for capture in captures:
        by_rank[capture.rank].append(capture)
    newest = {rank: _newest(by_rank[rank]) for rank in sorted(by_rank)}
    _refuse_mix(root, list(newest.values()), lambda capture: capture.source)
    return newest


def check_readable(root: Path) -> None:
    if not root.exists():
        raise InputError(f"{root}: does not exist. Give the folder that holds the ranks' profiles.")
    if not os.access(root, os.R_OK | (os.X_OK if root.is_dir() else 0)):
        raise InputError(f"{root}: cannot be read: permission denied. Ask its owner for access, or use a copy.")
    if hasattr(os, "geteuid") and (owner := root.stat().st_uid) != os.geteuid():
        _log.warning("%s belongs to another user (its owner has uid %d). Make sure that you trust it.", root, owner)


def _walk(root: Path, faults: FaultLog) -> tuple[list[Path], list[Path]]:
    """Ascend rank folders, and the JSON files outside them."""
    if not root.is_dir():
        return [], [root]
    folders, files, seen, entries = [], [], set(), 0
    pending = [(root, 0)]
    while pending:
        folder, depth = pending.pop()
        if (identity := os.path.realpath(folder)) in seen:  # Links are followed, but not in circles.
            continue
        seen.add(identity)
        if depth > MAX_DEPTH or entries > MAX_ENTRIES:
            limit = f"{MAX_DEPTH} levels of folders" if depth > MAX_DEPTH else f"{MAX_ENTRIES:,} files"
            raise InputError(
                f"{folder}: lies past the limit of {limit} under {root}. Give a folder nearer the profiles."
            )
        if _framework(folder) or os.path.isdir(folder / OUTPUT):  # noqa: PTH112 (Path.is_dir raises if forbidden)
            folders.append(folder)
            continue
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    entries += 1
                    if entry.name.startswith(".") or entry.name in (DEFAULT_OUTPUT, "__MACOSX"):
                        continue
                    if entry.is_dir():
                        pending.append((folder / entry.name, depth + 1))
                    elif entry.name.lower().endswith((".json", ".json.gz")) and not _RESULTS.fullmatch(entry.name):
                        files.append(folder / entry.name)
        except OSError as error:
            faults.report(folder, f"cannot be read: {error.strerror}")
    return sorted(folders), sorted(files)


def _framework(folder: Path) -> str | None:
    return _FRAMEWORKS.get(folder.name[-len("_ascend_pt") :])


def _ascend_captures(root: Path, folders: list[Path], faults: FaultLog) -> list[Capture]:
    captures: list[Capture] = []
    for folder in folders:
        with faults.skipping():
            captures.append(_ascend_capture(folder, faults))
    _refuse_mix(root, captures, lambda capture: _framework(capture.path) or "PyTorch")
    return captures


def _ascend_capture(folder: Path, faults: FaultLog) -> AscendCapture:
    try:
        names = os.listdir(folder)  # noqa: PTH208
        found = [info for name in names if (info := re.fullmatch(r"profiler_info(?:_(\d+))?\.json", name))]
        if not found:
            raise UnreadableFile(folder, "has no profiler_info_N.json, which gives its rank")
        rank = max(int(info[1] or 0) for info in found)
        if rank > MAX_RANK:
            raise InputError(
                f"{folder}: has rank {rank}, past the limit of {MAX_RANK:,}. Check its profiler_info file."
            )
        if any(databases := find_databases(folder, rank)):
            return AscendDatabase(folder, rank, faults, *databases)
    except OSError as error:
        raise UnreadableFile(folder, f"cannot be read: {error.strerror}") from error
    from graphmill.profile.readers.ascend_text import AscendText  # Loaded on demand: start-up dominates short runs.

    return AscendText(folder, rank, faults)


def _head(path: Path) -> bytes:
    try:
        return bytes(read_bytes(path, head=True)).replace(b"\0", b"")  # The zeros of UTF-16.
    except UnreadableFile:
        return b""


def _looks_like_trace(path: Path) -> bool:
    head = _head(path)
    return b'"traceEvents"' in head or _OWN_MARK in head


def _traces(files: list[Path], faults: FaultLog, concurrent: bool) -> list[Capture]:
    from graphmill.profile.readers.kineto import KinetoTrace
    from graphmill.profile.readers.kineto_events import parse
    from graphmill.profile.readers.kineto_workers import parse_in_parallel

    own = {path for path in files if _OWN_MARK in _head(path)[:1024]}
    parsed = parse_in_parallel([path for path in files if path not in own]) if concurrent else {}
    captures: list[Capture] = []
    for path in files:
        with faults.skipping():
            if path in own:
                from graphmill.profile.readers.own_trace import OwnTrace

                captures.append(OwnTrace(path, read_bytes(path), faults))
            else:
                captures.append(KinetoTrace(path, parsed.get(path) or parse(path, read_bytes(path)), faults))
    return captures


def _newest(captures: list[Capture]) -> Capture:
    *older, newest = sorted(captures, key=lambda capture: (capture.taken, capture.path))
    if older:
        left = ", ".join(str(capture.path) for capture in older[-3:])
        _log.warning(
            "rank %d has %d captures. Using the newer one, %s, not %s.", newest.rank, len(captures), newest.path, left
        )
    return newest


def _refuse_mix(root: Path, captures: Sequence[Capture], kind: Callable[[Capture], str]) -> None:
    examples = {kind(capture): capture.path for capture in reversed(captures)}
    if len(examples) > 1:
        (one, here), (other, there) = sorted(examples.items())[:2]
        raise _mixed(root, f"{one} ranks", here, f"{other} ranks", there)


def _mixed(root: Path, one: str, here: Path, other: str, there: Path) -> InputError:
    return InputError(
        f"{root}: holds a mix of {one} (such as {here}) and {other} (such as {there}). Move one kind elsewhere, or "
        "export every rank in the same way."
    )
