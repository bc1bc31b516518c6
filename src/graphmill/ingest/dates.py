"""When labels hold, and the check that all of a graph's times can be compared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.workspace import Array
from graphmill.store import TIME, Graph
from graphmill.store.sets import AS_OF as AS_OF
from graphmill.support.errors import InputError

if TYPE_CHECKING:
    from graphmill.ingest.parts import Parts

END = "end"
CYCLE_WIDTH = 6
DATE_PREFIX = "date:"  # of the node columns that keep a table's other dates
TIME_COLUMNS = "time_columns"  # In a store's report: by node type, what the user calls its columns TIME and AS_OF.


def parse_moment(text: str) -> np.datetime64 | int | float | None:
    """A number, or an ISO date, which is kept in UTC. None for other text."""
    if NUMBER.fullmatch(text):
        return int(text) if re.fullmatch(r"[-+]?[0-9]{1,18}", text) else float(text)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(re.sub(r"(Z| ?UTC)$", "+00:00", text))
        return np.datetime64(moment.astimezone(timezone.utc).replace(tzinfo=None) if moment.tzinfo else moment, "us")
    return None


def is_moment(text: str) -> bool:
    """Whether `--as-of` gives one time for all nodes, and not a column."""
    return text == END or parse_moment(text) is not None


def as_floats(times: Any) -> Array:
    """Dates as microseconds, and NaN for a time that is not known."""
    times = np.asarray(times)
    if times.dtype.kind != "M":
        return np.asarray(times, np.float64)
    return np.where(np.isnat(times), np.nan, times.astype("datetime64[us]").astype(np.int64))


def cycles(dates: Array) -> Array:
    """float32 [dates, CYCLE_WIDTH]: the sine and the cosine of the month, the weekday and the hour. Zeros for NaT."""
    hours = dates.astype("datetime64[h]").view(np.int64)
    steps = {
        12: dates.astype("datetime64[M]").view(np.int64),
        7: hours // 24 + 3,
        24: hours,
    }  # 1970 began on a Thursday.
    out = np.empty((len(dates), CYCLE_WIDTH), np.float32)
    for at, (period, step) in enumerate(steps.items()):
        angles = np.arange(period) * (2 * np.pi / period)
        out[:, 2 * at : 2 * at + 2] = np.stack([np.sin(angles), np.cos(angles)], axis=1).round(7)[step % period]
    out[np.isnat(dates)] = 0
    return out


def check_time_kinds(graph: Graph, where: str) -> None:
    if len(kinds := _time_kinds(graph)) > 1:
        raise InputError(
            f"{where}: {kinds[True]} are dates and {kinds[False]} are numbers, so it cannot be told which came first. "
            "Write all as dates or all as numbers; for dates such as 20241231, give the time format %Y%m%d."
        )


def record_dates(graph: Graph, parts: Mapping[str, Parts], report: dict[str, Any]) -> None:
    if names := {kind: one.time_names for kind, one in sorted(parts.items()) if one.time_names}:
        report[TIME_COLUMNS] = names
    given = sorted({one.as_of for one in parts.values() if one.as_of})
    if not given:
        return
    if len(given) > 1:
        raise InputError(f"as_of is {given[0]} for one type and {given[1]} for another. Give one time, or columns.")
    if given[0] != END:
        if (moment := parse_moment(given[0])) is None:
            raise InputError(
                f"--as-of {given[0]}: is no column of the nodes. Give one, a time such as 2024-12-31, or end."
            )
        dated, kinds = isinstance(moment, np.datetime64), _time_kinds(graph)
        if other := kinds.get(not dated):
            raise InputError(f"--as-of {given[0]}: {other} are {'numbers' if dated else 'dates'}. Give one like them.")
    report[AS_OF] = given[0]


def _time_kinds(graph: Graph) -> dict[bool, str]:
    """By whether they are dates: the first such column, in words."""
    columns = [
        (f"the {words} of the nodes" + f" {kind!r}" * (len(graph.node_sets) > 1), nodes.columns.get(key))
        for kind, nodes in graph.node_sets.items()
        for key, words in ((TIME, "times"), (AS_OF, "--as-of times"))
    ]
    columns += [
        ("the times of the edges" + f" {name!r}" * (len(graph.edge_sets) > 1), edges.columns.get(TIME))
        for name, edges in graph.edge_sets.items()
    ]
    return {times.dtype.kind == "M": words for words, times in reversed(columns) if isinstance(times, np.ndarray)}
