"""Where the data ends, and what an example sees when it lies long after that.

Silence since the data ended is not the entity's own. So an example after a longer gap than any in training is answered
as of the gap's start. That depends on no row after the example's time.
"""

import numpy as np

from graphmill.features.planning import sample_of
from graphmill.features.routes import list_routes
from graphmill.features.tables import Table, Tables
from graphmill.ingest.splits import scramble
from graphmill.kernels.cpu.jit import Array
from graphmill.questions.base import Question, log
from graphmill.sources.durations import format_time
from graphmill.sources.examples import ExampleRows

_PIECE_ROWS = 1 << 20
_STRAY_SHARE = 1e-3
_FINEST = 1 / 2048  # of the data's length: gaps shorter than this are not told apart


def last_time(table: Table, dated: bool, announce: bool = False) -> float:
    """But for a few stray rows, which lie after a gap of a tenth of the history that is twice any other."""
    most, latest, first = int(table.count * _STRAY_SHARE) + (table.count > 100), np.empty(0), np.inf
    for start in range(0, table.count, _PIECE_ROWS):
        times = table.times(np.arange(start, min(start + _PIECE_ROWS, table.count)))
        latest = np.concatenate([latest, times := times[np.isfinite(times)]])
        first, keep = times.min(initial=first), 50 * most + 1
        latest = np.partition(latest, -keep)[-keep:] if len(latest) > keep else latest
    if not len(latest):
        return -np.inf
    gaps = np.diff(latest := np.sort(latest))
    for at in range(max(1, len(gaps) - most), len(gaps)):
        if gaps[at] > (latest[at] - first) / 10 > 0 and gaps[at] > 2 * gaps[:at].max() and gaps[:at].any():
            if announce:
                log.info(
                    f"{table.name} is taken to end at {format_time(latest[at], dated)}: only {len(gaps) - at:,} of its "
                    f"rows come later, from {format_time(latest[at + 1], dated)} on"
                )
            return float(latest[at])
    return float(latest[-1])


def event_tables(tables: Tables, subject: str) -> list[Table]:
    """The dated tables of what the entities do. A calendar that they only refer to may reach into the future."""
    near = {
        one.table.name: one.table for one in list_routes(tables, tables[subject]) if one.table.raw_times is not None
    }
    return list(near.values()) or [table for table in tables.values() if table.raw_times is not None]


def data_end(tables: Tables, subject: str) -> float:
    return max((last_time(table, tables.dated) for table in event_tables(tables, subject)), default=-np.inf)


def present(tables: Tables, question: Question) -> float:
    """When to predict by default: at the data's end, unless that is only of rows that are dated ahead, as dues are."""
    end = data_end(tables, question.subject.name)
    if tables.span is None:
        return end
    if asked := question.aggregate:
        over, slack = tables[asked.path[-1].table], asked.window / 5
    else:  # The largest table stands for what the entities do.
        over = max(event_tables(tables, question.subject.name), key=lambda table: table.count)
        slack = (end - tables.span[0]) / 50
    if not np.isfinite(last := last_time(over, tables.dated)) or end - last <= slack:
        return end
    times = over.times(sample_of(over.count, _PIECE_ROWS))
    gaps = np.diff(np.unique(times[np.isfinite(times) & (times <= last)]))
    return last if len(gaps) and end - last > 2 * gaps[len(gaps) // 2 :].max() else end


class Activity:
    """When there were events at all, to a `resolution`."""

    def __init__(self, tables: Tables, subject: str, resolution: float) -> None:
        bounds = [np.empty(0)]
        for table in event_tables(tables, subject):
            for start in range(0, table.count, _PIECE_ROWS):
                times = np.sort(table.times(np.arange(start, min(start + _PIECE_ROWS, table.count))))
                cells = (times := times[np.isfinite(times)]) // resolution
                bounds.append(times[(np.diff(cells, prepend=-np.inf) != 0) | (np.diff(cells, append=np.inf) != 0)])
        self._times = np.concatenate([[-np.inf], np.unique(np.concatenate(bounds))])

    def latest(self, times: Array) -> Array:
        return np.asarray(self._times[self._times.searchsorted(times, "right") - 1])

    def seen(self, question: Question, examples: ExampleRows) -> ExampleRows:
        if examples.times is None or question.longest_gap is None:
            return examples
        latest = self.latest(examples.times)
        stale = np.isfinite(latest) & (examples.times - latest > question.longest_gap)
        times = np.where(stale, latest + question.usual_gap, examples.times)
        return ExampleRows(examples.rows, times, examples.times - times)


def fit_gaps(tables: Tables, question: Question, examples: ExampleRows, splits: dict[str, Array]) -> ExampleRows:
    """Set the question's gaps, and return the examples as they are to be trained on.

    If some lie long after the data's end, the others are made as stale as those are.
    """
    assert examples.times is not None and tables.span
    train, valid = splits["train"], splits["valid"]
    times, end = examples.times, data_end(tables, question.subject.name)
    floor = max(float(min(times[train].max(), end)) - tables.span[0], 1e-9) * _FINEST * 8
    activity = Activity(tables, question.subject.name, floor / 8)
    gaps = (times - activity.latest(times))[train][times[train] <= end]
    gaps = gaps[np.isfinite(gaps)]
    question.longest_gap = float(max(1.25 * gaps.max(initial=0), floor))
    question.usual_gap = float(np.median(gaps)) if len(gaps) else 0.0
    late = times - end > question.longest_gap
    if late.mean() < 0.005:
        return activity.seen(question, examples)
    log.info(
        f"{late.sum():,} examples lie long after the data's end, {format_time(end, question.dated)}. "
        "So the others are trained and validated on data that is as old"
    )
    lags, question.usual_gap = np.sort(times[times > end] - end), 0.0
    draws = scramble(np.arange(len(times)), question.seed) % len(lags)
    asked = times - lags[draws]
    if (start := times[valid].min()) >= times[train].max():
        # Validation is frozen where it starts. Any earlier, a model would know labels from after what the example sees.
        asked[valid] = np.maximum(start, times[valid] - lags[-1])
    seen = activity.latest(np.where(times > end, times, asked))
    seen = np.where((times > end) & ~late, times, seen)
    seen = np.where(np.isfinite(seen), seen, times)
    return ExampleRows(examples.rows, seen, times - seen)
