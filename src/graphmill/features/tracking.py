"""Columns that tell the future: a table as it stands today has some, such as `last_order` and `total_spent`.

Such a column is a function of all the rows that refer to its table. So it is one that those rows explain, and explain
far better than the earlier ones alone. No label is read.
"""

import re

import numpy as np
from msgspec.structs import replace

from graphmill.features.cells import Cells
from graphmill.features.computing import GraphFeatures
from graphmill.features.planning import sample_of, usual_spans
from graphmill.features.routes import list_routes
from graphmill.features.spec import FeaturePlan, Group, Value
from graphmill.features.tables import Table, Tables
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.durations import DAY
from graphmill.sources.examples import ExampleRows, Subject

_SAMPLE_PLACES, _SAMPLE_ROWS, _LEAST_ROWS = 400_000, 4000, 30
_EXPLAINED, _EXPLAINED_IF_NAMED = 0.7, 0.25  # of the variance of a column's ranks
_GAIN = 0.75  # What all the rows leave unexplained is at most this share of what the earlier ones leave.
_CLEAR_GAIN = 0.2  # where it may be a cause of the rows: twice the lines tell a product's price twice as well
_FEW_ROWS, _EXPLAINED_IF_FEW = 10, 0.9  # Of fewer than `_LEAST_ROWS`, chance explains much.
_MISMATCH, _MISMATCH_IF_NAMED = 0.03, 0.2  # between a column and whether any row refers to its own
_JUDGED = ("number", "date", "category")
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
    found: dict[str, dict[str, str]] = {name: {} for name in tables.graph.node_sets}
    for table in (tables[name] for name in found):
        reasons = found[table.name]
        children = [one for one in tables.children(table.name) if tables.is_database and one[0] is not table]
        # A summary that is copied into every row would pass for something that the earlier rows knew.
        for child, reference in sorted(children, key=lambda one: -one[0].count):
            columns, among = _carried(table, child, reference)
            if not columns:
                continue
            others = tables.without({name: [*found[name]] for name in found} | {child.name: [*columns]})
            found[child.name] |= _tracking(others, table, columns, among)
        reasons |= _tracking(
            tables.without({one.name: [*found[one.name]] for one, _ in children}), table, table.columns
        )
        for name in (name for name, cells in table.columns.items() if cells.kind == "date"):
            if _CHANGING_DATE.search(_words(name)):
                reasons.setdefault(name, "is overwritten as time goes on")
            elif table.name == subject.name and not subject.strict and _is_mostly_later(table.columns[name], train):
                reasons.setdefault(name, "is nearly always filled, and mostly later than the example")
    return {name: dict(sorted(reasons.items())) for name, reasons in found.items() if reasons}


def latest_columns(table: Table, of_targets: Table, rows: Array, last: Array, before: Array) -> dict[str, str]:
    """Categories of a source's last link, such as `last_genre`. `last` and `before` are those rows' targets."""
    reasons, some = {}, sample_of(len(rows), _SAMPLE_ROWS)
    theirs = [cells for cells in of_targets.columns.values() if cells.recode] if len(rows) >= _LEAST_ROWS else []
    for name, cells in ((name, cells) for name, cells in table.columns.items() if cells.recode):
        if _CHANGING_DATE.search(_words(name)):
            reasons[name] = "is overwritten as time goes on"
        for read in (other.recode(cells.levels()) for other in theirs if other.recode):
            own = np.where((codes := cells.read(rows[some])) < 0, np.nan, codes)
            differs = [(read(targets[some]) != own).mean() for targets in (last, before)]
            if differs[0] <= _MISMATCH < differs[1] / 3:
                reasons[name] = "is that of each row's last link"
    return reasons


def counting_columns(table: Table, degrees: list[Array], links: str) -> dict[str, str]:
    """Those that count a node's links, such as `num_ratings`. Less the known links, one counts those held out."""
    reasons = {}
    for counts in degrees:
        rows = (linked := np.flatnonzero(counts))[sample_of(len(linked), _SAMPLE_ROWS)]
        for name, cells in table.columns.items() if len(rows) >= _LEAST_ROWS else ():
            if cells.kind == "number" and (target := _targets(cells.read(rows), False)).shape[1]:
                enough = _EXPLAINED if _RUNNING.search(_words(name)) else _EXPLAINED_IF_FEW
                if 1 - _unexplained(target, counts[rows, None].astype(np.float64)) >= enough:
                    reasons[name] = f"counts all the rows of {links}"
    return reasons


def _carried(table: Table, child: Table, reference: str) -> tuple[dict[str, Cells], Array]:
    """A child's columns that are really its parent's, as in a summary table or a flat export; and who has them."""
    offsets, index = child.referring(reference)
    assert index is not None
    parents = sample_of(table.count, 4 * _SAMPLE_ROWS)
    parents = parents[offsets[parents + 1] > offsets[parents]]
    several = parents[offsets[parents + 1] - offsets[parents] > 1]
    if child.has_own_times and len(several) < _FEW_ROWS:
        return {}, parents

    def is_constant(cells: Cells) -> bool:
        first, last = (cells.read(child.take(index, at)) for at in (offsets[several], offsets[several + 1] - 1))
        return bool(np.count_nonzero((first != last) & ~(np.isnan(first) & np.isnan(last))) <= 0.01 * len(several))

    return {
        name: Cells(cells.kind, lambda rows, own=cells: own.read(child.take(index, offsets[rows])))  # type: ignore[misc]
        for name, cells in child.columns.items()
        if cells.kind in _JUDGED and is_constant(cells)
    }, parents


def _words(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _is_mostly_later(cells: Cells, train: ExampleRows) -> bool:
    """Then that it is missing at the example's time says that something happened after."""
    some = train.take(sample_of(len(train), _SAMPLE_ROWS))
    dates = cells.read(some.rows)
    return bool(np.isnan(dates).mean() < 0.1 and (dates > some.times).mean() > 0.5)


def _tracking(tables: Tables, table: Table, columns: dict[str, Cells], among: Array | None = None) -> dict[str, str]:
    """With `among`, the columns are those that a child carries for these rows."""
    columns = {name: cells for name, cells in columns.items() if cells.kind in _JUDGED}
    assert tables.span
    (first, end), reasons = tables.span, dict[str, str]()
    plan = FeaturePlan(Subject("node", table.name), [], usual_spans(max(end - first, 1e-9), tables.dated), tables.dated)
    for route in list_routes(tables, table) if columns else ():
        if route.table.raw_times is None:
            continue
        most = int(np.clip(_SAMPLE_PLACES * table.count / max(1, route.table.count), 10 * _LEAST_ROWS, _SAMPLE_ROWS))
        values = _summed_up(route.table)
        counts = ["count all", "since_first", "since_last", "count t0", "count t1", "count t2"]
        features = GraphFeatures(replace(plan, groups=[Group(route.path, values, counts)]), {}, tables)
        growing = [*[True] * len(counts), *(stat == "sum all" for value in values for stat in value.stats)]
        rows = sample_of(table.count, most) if among is None else among[sample_of(len(among), most)]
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
            is_named = bool(_RUNNING.search(_words(name)))
            enough = _EXPLAINED_IF_FEW if len(rows) < _LEAST_ROWS else _EXPLAINED_IF_NAMED if is_named else _EXPLAINED
            if 1 - left < enough:
                continue
            is_total = is_named or _unexplained(target, whole[:, growing]) < 1.5 * left + 0.01
            gain = _GAIN if is_total and among is None else _CLEAR_GAIN
            if left < gain * min(_unexplained(target, one) for one in earlier) - 0.002:
                reasons[name] = f"follows later rows of {route.table.name}"
    return reasons


def _summed_up(table: Table) -> list[Value]:
    """What a column of its parent may be made of."""
    numbers, shares, rows = list[Value](), list[Value](), sample_of(table.count, _SAMPLE_ROWS)
    for name, cells in sorted(table.columns.items()):
        if cells.kind == "number":
            numbers.append(Value(name, "number", stats=("sum all", "mean all", "min all", "max all", "mean n1")))
        elif cells.kind == "category" and 1 < len(codes := np.unique((own := cells.read(rows))[own >= 0])) <= 8:
            levels = tuple(sorted(map(cells.levels().__getitem__, codes.astype(int))))
            shares += [Value(name, "level", one, levels=levels, stats=("sum all", "mean n1")) for one in levels]
    return numbers[:16] + shares[:16]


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
