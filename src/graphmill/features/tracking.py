"""Columns that tell the future: a table as it stands today has some, such as `last_order` and `total_spent`.

Such a column is a function of all the rows that refer to its table. So it is one that those rows explain, and explain
far better than the earlier ones alone. No label is read.
"""

import re

import numpy as np
from msgspec.structs import replace

from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import sample_of, usual_spans
from graphmill.features.routes import list_routes
from graphmill.features.spec import FeaturePlan, Group, Value
from graphmill.features.tables import Cells, Table, Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.durations import DAY
from graphmill.sources.examples import ExampleRows, Subject

_SAMPLE_PLACES, _SAMPLE_ROWS, _LEAST_ROWS = 400_000, 4000, 30
_EXPLAINED, _EXPLAINED_IF_NAMED = 0.7, 0.25  # of the variance of a column's ranks
_GAIN = 0.75  # What all the rows leave unexplained is at most this share of what the earlier ones leave.
_FEW_ROWS, _EXPLAINED_IF_FEW = 10, 0.9  # Of fewer than `_LEAST_ROWS`, chance explains much.
_MISMATCH, _MISMATCH_IF_NAMED = 0.03, 0.2  # between a column and whether any row refers to its own
_CHANGING_DATE = re.compile(r"\b(last|latest|recent|updated?|modified|changed|edited|seen|synced)\b")
_RUNNING = re.compile(
    r"\b(last|latest|recent|recency|frequency|since|total|sum|count|num|n|nb|number|avg|average|mean|lifetime|ltv|clv"
    r"|ytd|cumulative|current|status|active|inactive|churn|churned|balance|spent|spend|tier|rfm)\b"
)
_HAPPENED = re.compile(r"\b(has|had|ever|was|\w{3,}ed)\b")


def future_columns(tables: Tables, subject: Subject, train: ExampleRows) -> dict[str, dict[str, str]]:
    """By table and column: why it must be left out. Empty if the training examples see all there is."""
    if train.times is None or tables.span is None or train.times.min() >= tables.span[1]:
        return {}
    found: dict[str, dict[str, str]] = {}
    for table in (tables[name] for name in tables.graph.node_sets):
        reasons = _tracking(tables, table)
        for name in (name for name, cells in table.columns.items() if cells.kind == "date"):
            if _CHANGING_DATE.search(_words(name)):
                reasons.setdefault(name, "is overwritten as time goes on")
            elif table.name == subject.name and not subject.strict and _is_mostly_later(table.columns[name], train):
                reasons.setdefault(name, "is nearly always filled, and mostly later than the example")
        found |= {table.name: dict(sorted(reasons.items()))} if reasons else {}
    return found


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _is_mostly_later(cells: Cells, train: ExampleRows) -> bool:
    """Then that it is missing at the example's time says that something happened after."""
    some = train.take(sample_of(len(train), _SAMPLE_ROWS))
    dates = cells.read(some.rows)
    return bool(np.isnan(dates).mean() < 0.1 and (dates > some.times).mean() > 0.5)


def _tracking(tables: Tables, table: Table) -> dict[str, str]:
    columns = {name: cells for name, cells in table.columns.items() if cells.kind in ("number", "date", "category")}
    assert tables.span
    (first, end), reasons = tables.span, dict[str, str]()
    plan = FeaturePlan(Subject("node", table.name), [], usual_spans(max(end - first, 1e-9), tables.dated), tables.dated)
    for route in list_routes(tables, table) if columns else ():
        if route.table.raw_times is None:
            continue
        most = int(np.clip(_SAMPLE_PLACES * table.count / max(1, route.table.count), 10 * _LEAST_ROWS, _SAMPLE_ROWS))
        numbers = [name for name, cells in sorted(route.table.columns.items()) if cells.kind == "number"][:16]
        values = [
            Value(name, "number", stats=("sum all", "mean all", "min all", "max all", "mean n1")) for name in numbers
        ]
        counts = ["count all", "since_first", "since_last", "count t0", "count t1", "count t2"]
        features = GraphFeatures(replace(plan, groups=[Group(route.path, values, counts)]), {}, tables)
        rows = sample_of(table.count, most)
        whole = features.matrix(ExampleRows(rows, np.full(len(rows), end))).astype(np.float64)
        without, rows, whole = rows[whole[:, 0] == 0], rows[whole[:, 0] > 0], whole[whole[:, 0] > 0]
        if len(rows) < _FEW_ROWS:
            continue
        began = np.maximum(
            end - np.nan_to_num(whole[:, 1]) * (DAY if tables.dated else 1) * (1 - 1e-6), table.times(rows)
        )
        middle = np.median(route.table.times(sample_of(route.table.count, _SAMPLE_ROWS)))
        # What was there when each row's history began, and half way through the data.
        earlier = [features.matrix(ExampleRows(rows, times)) for times in (began, np.maximum(began, middle))]
        earlier = [np.column_stack([one, whole[:, 1]]) for one in earlier]
        # Where a history begins long after its row, that there will be one at all is news.
        waiting = began[table.times(rows) <= middle] > middle
        begins_late = min(len(without), waiting.sum()) >= _FEW_ROWS / 2 and waiting.mean() > 0.2
        for name in columns.keys() - reasons.keys():
            cells = columns[name].read(rows)
            if begins_late and columns[name].kind != "date" and _flags(name, cells, columns[name].read(without)):
                reasons[name] = f"says whether there are later rows of {route.table.name}"
                continue
            if columns[name].kind == "date" and np.isnan(cells).mean() > 0.2:  # It is the date of one event.
                continue
            target = _targets(cells, columns[name].kind == "category")
            left = _unexplained(target, whole) if target.shape[1] else 1.0
            enough = _EXPLAINED_IF_NAMED if _RUNNING.search(_words(name)) else _EXPLAINED
            is_explained = 1 - left >= (enough if len(rows) >= _LEAST_ROWS else _EXPLAINED_IF_FEW)
            if is_explained and left < _GAIN * min(_unexplained(target, one) for one in earlier) - 0.002:
                reasons[name] = f"follows later rows of {route.table.name}"
    return reasons


def _flags(name: str, with_rows: Array, without: Array) -> bool:
    """Whether one value, such as 0 or a gap, stands for having no rows."""
    with_rows, without = (np.nan_to_num(cells, nan=-np.inf) for cells in (with_rows, without))
    levels, counts = np.unique(without, return_counts=True)
    mismatch = 1 - counts.max() / len(without) + np.mean(with_rows == levels[counts.argmax()])
    is_named = _RUNNING.search(_words(name)) or _HAPPENED.search(_words(name))
    return bool(mismatch <= (_MISMATCH_IF_NAMED if is_named else _MISMATCH))


def _ranks(values: Array) -> Array:
    """Between 0 and 1, equal for equal values, and lowest for gaps."""
    ordered = np.sort(values := np.nan_to_num(values, nan=-np.inf))
    return np.asarray((ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / (2 * len(values)))


def _targets(cells: Array, is_category: bool) -> Array:
    """[rows, columns], centred."""
    levels = np.unique(cells := np.nan_to_num(cells, nan=-np.inf))
    if len(levels) < 2 or (is_category and len(levels) > 32):
        return np.empty((len(cells), 0))
    columns = (cells[:, None] == levels) * 1.0 if is_category else _ranks(cells)[:, None]
    return np.asarray(columns - columns.mean(0))


def _unexplained(target: Array, aggregates: Array) -> float:
    """The share of its variance that is left by the better of a linear fit of ranks, and steps of any one aggregate."""
    count, total = len(target), np.square(target).sum()
    ranks = np.column_stack([*map(_ranks, aggregates.T), np.ones(count)])
    fit, _, used, _ = np.linalg.lstsq(ranks, target, rcond=None)
    shares = [np.square(target - ranks @ fit).sum() / total * count / (count - used)] if 3 * used < count else []
    for column in ranks.T[:-1]:
        if count < _LEAST_ROWS:  # Steps are then too coarse.
            slope = (centred := column - column.mean()) @ target / max(centred @ centred, 1e-12)
            shares.append(np.square(target - np.outer(centred, slope)).sum() / total * count / (count - 2))
            continue
        _, bins, sizes = np.unique((column * min(64, count // 6)).astype(int), return_inverse=True, return_counts=True)
        between = sum((np.square(np.bincount(bins, one)) / sizes).sum() for one in target.T)
        shares.append((1 - between / total) * count / (count - len(sizes)))
    return float(min(shares))
