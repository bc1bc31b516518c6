"""Ascend captures exported as SQLite: analysis.db holds the summaries, the profiler's own file the events."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from sys import intern
from typing import TypeVar

import numpy as np

from graphmill.profile.numerics import narrowed
from graphmill.profile.readers.ascend import OUTPUT, AscendCapture, DeclaredGroup, group_hash, groups_by_hash
from graphmill.profile.readers.capture import FaultLog, UnreadableFile
from graphmill.profile.readers.database import Database, open_database
from graphmill.profile.readers.files import decode_json
from graphmill.profile.readers.timeline import Spans, step_at, step_table
from graphmill.profile.tables import (
    STEP_COLUMNS,
    Annotation,
    Collectives,
    Ints,
    Link,
    Mask,
    Overview,
    Steps,
    Timings,
    floats,
    ints,
    kind_of,
    numbered,
)

_KERNELS = "TASK JOIN COMPUTE_TASK_INFO AS info USING (globalTaskId)"
_RANGE, _MARK, _UNCONNECTED = 2, 3, 2**32 - 1


_Table = TypeVar("_Table")


def find_databases(folder: Path, rank: int) -> tuple[Path | None, Path | None]:
    """The file of summaries and the file of events, where they exist."""
    output = folder / OUTPUT
    events = [
        f"ascend_{maker}_profiler{suffix}.db" for suffix in (f"_{rank}", "") for maker in ("pytorch", "mindspore")
    ]
    summaries, found = (
        next((output / name for name in names if (output / name).exists()), None)
        for names in (["analysis.db", "communication_analyzer.db"], events)
    )
    return summaries, found


class AscendDatabase(AscendCapture):
    source = "Ascend database"

    def __init__(self, path: Path, rank: int, faults: FaultLog, summaries: Path | None, events: Path | None) -> None:
        super().__init__(path, rank, faults)
        self.summaries, self.events = summaries, events

    def overview(self) -> Overview:
        overview = self._metadata()
        overview.groups = {}  # As in msprof-analyze, a database's groups are those that it declares itself.
        if self.summaries:
            with self.faults.skipping(), open_database(self.summaries) as db:
                calls = self._timed(db.path, _collectives(db))
                overview.steps, overview.collectives, overview.links = _steps(db), calls, _links(db)
        if self.events:
            with self.faults.skipping(), open_database(self.events) as db:
                _add_identity(overview, db)
                if not overview.steps.label:
                    overview.steps = self._steps_from_events(db)
                if not overview.collectives.name:
                    overview.collectives = self._timed(db.path, _collectives_from_events(db, overview.steps.label))
        return overview

    def runtime_calls(self) -> Timings:
        return self._timings("CANN_API", ["name"], "CANN_API")

    def kernels(self) -> Timings:
        labels = "info.opType", "info.taskType", "info.name", "info.inputShapes"
        return self._timings(_KERNELS, labels, "TASK", "COMPUTE_TASK_INFO")

    def collective_calls(self) -> Timings:
        labels = "opType", "opName", "groupName"
        return self._timings("COMMUNICATION_OP", labels, "COMMUNICATION_OP")

    def annotations(self) -> list[Annotation]:
        return self._read(_annotations, "MSTX_EVENTS") or []

    def _timings(self, source: str, labels: Sequence[str], *tables: str) -> Timings:
        return self._read(lambda db: self._measured(db.path, _timings(db, source, *labels)), *tables) or Timings()

    def _steps_from_events(self, db: Database) -> Steps:
        """One row without a step, for captures that bring no step table."""
        start, end = db.integers(_KERNELS, "startNs", "endNs") if db.has("TASK", "COMPUTE_TASK_INFO") else [ints()] * 2
        kernels = Spans(["a row of TASK"] * len(start), start, end, np.zeros_like(start))
        compute, comm = (
            spans.take(self._valid_times(db.path, spans.name, spans.start, spans.end))
            for spans in (kernels, _communication(db)[0])
        )
        return step_table([], ints(), compute, comm, compute, Spans.join(compute, comm))

    def _read(self, read: Callable[[Database], _Table], *tables: str) -> _Table | None:
        if not self.events:
            return None
        with open_database(self.events) as db:
            return read(db) if db.has("STRING_IDS", *tables) else None


def _text(column: str) -> str:
    return f"CAST(ifnull({column}, '') AS TEXT)"


def _real(column: str) -> str:
    return f"CAST(ifnull({column}, 0) AS REAL)"


def _steps(db: Database) -> Steps:
    if not db.has("StepTraceTime"):
        return Steps()
    names = [*list(STEP_COLUMNS)[:-1], db.column_or("StepTraceTime", "preparing", "0")]
    labels, *times = db.columns("StepTraceTime", _text("step"), *map(_real, names))
    if not (np.abs(floats(times)) <= 4e15).all():
        raise UnreadableFile(db.path, "has an impossible time in StepTraceTime")
    return Steps(labels, floats(times).T, np.zeros(len(labels)))


def _collectives(db: Database) -> Collectives:
    table = "CommAnalyzerTime"
    if not db.has(table):
        return Collectives()
    step = f"replace({db.column_or(table, 'step', repr('step'))}, 'step', '')"
    group, steps, name = (
        list(map(intern, column)) for column in db.columns(table, _text("group_name"), step, _text("hccl_op_name"))
    )
    start, elapsed, wait = db.integers(
        table, "start_timestamp * 1000", "elapse_time * 1e6 + .5", "wait_time * 1e6 + .5"
    )
    return Collectives(group, steps, name, _are_p2p(name), start, start + elapsed, wait)


@lru_cache(maxsize=1 << 16)  # Ranks repeat each other's names.
def _is_p2p(name: str) -> bool:
    return bool(re.search("send|receive|recv", name, re.IGNORECASE))


def _are_p2p(names: list[str]) -> Mask:
    return np.fromiter(map(_is_p2p, names), bool, len(names))


def _links(db: Database) -> list[Link]:
    table = "CommAnalyzerMatrix"
    if not db.has(table):
        return []
    texts = db.column_or(table, "step", "'step'"), "hccl_op_name", "group_name", "transport_type"
    *labels, src, dst, megabytes, milliseconds = db.columns(
        table,
        *map(_text, (*texts, db.column_or(table, "op_name", "''"))),
        *(f"CAST(ifnull({end}, -1) AS INTEGER)" for end in ("src_rank", "dst_rank")),
        *map(_real, ("transit_size", "transit_time")),
    )
    step, op, group, transport, sample = (list(map(intern, column)) for column in labels)
    if op and "__" in op[0]:  # MindSpore lists every call, where PyTorch has totals and samples.
        op, sample = [f"{kind_of(name)}-total" for name in op], [""] * len(op)
    return list(map(Link, step, map(_is_p2p, op), op, group, src, dst, transport, megabytes, milliseconds, sample))


def _add_identity(overview: Overview, db: Database) -> None:
    if db.has("META_DATA"):
        for declared in db.columns("META_DATA WHERE name = 'parallel_group_info'", _text("value"))[0]:
            overview.groups |= groups_by_hash(
                db.path, decode_json(db.path, declared.encode(), dict[str, DeclaredGroup])
            )
    if db.has("HOST_INFO"):
        hosts = zip(*db.columns("HOST_INFO", _text("hostUid"), _text("hostName")), strict=True)
        overview.host_id, overview.host = next(hosts, ("", ""))
    if db.has("RANK_DEVICE_MAP"):
        overview.device = next(iter(db.integers("RANK_DEVICE_MAP", "deviceId")[0].tolist()), None)


def _strings(db: Database, ids: Ints) -> list[str]:
    """The texts behind keys into STRING_IDS."""
    texts, places = _distinct_strings(db, ids)
    return list(map(texts.__getitem__, places.tolist()))


def _distinct_strings(db: Database, ids: Ints) -> tuple[list[str], Ints]:
    """The text of each different key, and each key's place among those."""
    distinct, places = np.unique(ids, return_inverse=True)
    keys = distinct.tolist()
    dense = keys and keys[-1] - keys[0] < 4 * len(keys)
    wanted = f"BETWEEN {keys[0]} AND {keys[-1]}" if dense else f"IN ({','.join(map(str, keys))})"
    found, values = db.columns(f"STRING_IDS WHERE id {wanted}", "CAST(id AS INTEGER)", _text("value"))
    if found != keys:
        values = list(map(dict(zip(found, values, strict=True)).get, keys, repeat("N/A")))
    return list(map(intern, values)), places


def _timings(db: Database, source: str, *labels: str) -> Timings:
    ns, *keys = db.integers(source, "endNs - startNs", *labels)
    if not len(ns):
        return Timings()
    order = np.lexsort([narrowed(key) for key in keys])
    ordered = np.stack(keys)[:, order]  # [field, event]
    new = np.concatenate([[True], (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)])
    texts, places = _distinct_strings(db, ordered[:, new].ravel())
    found = list(zip(*np.array(texts, object)[places.reshape(len(labels), -1)].tolist(), strict=True))
    code = np.cumsum(new) - 1
    if len(set(texts)) < len(texts):  # Two keys stand for one text.
        found, merged = numbered(found)
        code = merged[code]
    return Timings(found, code, ns[order])


def _communication(db: Database) -> tuple[Spans, list[str]]:
    if not db.has("COMMUNICATION_OP", "STRING_IDS"):
        return Spans.of([], [], [], []), []
    start, end, name, group = db.integers("COMMUNICATION_OP", "startNs", "endNs", "opName", "groupName")
    return Spans(_strings(db, name), start, end, np.zeros_like(start)), _strings(db, group)


def _step_times(db: Database) -> tuple[Ints, ...]:
    """Ids, starts and ends, in order of time."""
    columns = db.integers("STEP_TIME", "id", "startNs", "endNs") if db.has("STEP_TIME") else [ints()] * 3
    return tuple(column[np.argsort(columns[1])] for column in columns)


def _collectives_from_events(db: Database, labels: list[str]) -> Collectives:
    """Level0 has no communication summaries, but its events still show who came last."""
    calls, groups = _communication(db)
    ids, starts, _ = _step_times(db)
    steps = (labels[:1] or [""]) * len(calls)
    if len(labels) > 1 and len(ids):
        steps = [intern(str(step)) for step in ids[step_at(starts, calls.start)].tolist()]
    return Collectives(list(map(group_hash, groups)), steps, calls.name, _are_p2p(calls.name), calls.start, calls.end)


def _annotations(db: Database) -> list[Annotation]:
    fields = "startNs", "endNs", "eventType", "globalTid", "connectionId", "message"
    *columns, message = db.integers("MSTX_EVENTS", *fields)
    events = sorted(
        zip(*(column.tolist() for column in columns), _strings(db, message), strict=True), key=lambda e: e[0]
    )
    device, framework = _connected_times(db)
    ranges: list[tuple[str, int, int, int, int]] = []  # name, start, and the three durations
    started: dict[tuple[int, str], list[tuple[int, int]]] = defaultdict(list)
    unpaired = 0

    def between(times: dict[int, tuple[int, int]], first: int, last: int, edge: int = 0) -> int:
        return times[last][edge] - times[first][0] if first in times and last in times else 0

    for start, end, kind, thread, link, text in events:
        if kind == _RANGE and link != _UNCONNECTED:
            ranges.append((text, start, 0, end - start, between(device, link, link, edge=1)))
        elif kind == _MARK and text.endswith("_start"):
            started[thread, text.removesuffix("_start")].append((start, link))
        elif kind == _MARK and text.endswith("_stop"):
            name = text.removesuffix("_stop")
            if started[thread, name]:
                began, first = started[thread, name].pop()
                ranges.append(
                    (name, began, between(framework, first, link), start - began, between(device, first, link))
                )
            else:
                unpaired += 1
    if unpaired := unpaired + sum(map(len, started.values())):
        logging.getLogger("graphmill").warning("%s: %d marks lack their _start or _stop.", db.path, unpaired)
    steps = list(zip(*(column.tolist() for column in _step_times(db)), strict=True))
    return [
        Annotation(name, next((step for step, first, last in steps if first <= start <= last), 0), *durations)
        for name, start, *durations in ranges
    ]


def _connected_times(db: Database) -> list[dict[int, tuple[int, int]]]:
    """Start and end of the device's task, and of the framework's call, for each connection that a mark has."""
    marked = "IN (SELECT connectionId FROM MSTX_EVENTS)"
    calls = "PYTORCH_API AS api JOIN CONNECTION_IDS AS ids ON ids.id = api.connectionId"
    sources = [
        (db.has("TASK"), f"TASK AS ids WHERE connectionId {marked}"),
        (db.has("PYTORCH_API", "CONNECTION_IDS"), f"{calls} WHERE ids.connectionId {marked}"),
    ]
    found = []
    for present, source in sources:
        columns = db.integers(source, "ids.connectionId", "startNs", "endNs") if present else [ints()] * 3
        found.append({link: (start, end) for link, start, end in zip(*(c.tolist() for c in columns), strict=True)})
    return found
