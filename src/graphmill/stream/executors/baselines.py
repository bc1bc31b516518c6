"""What a user would try in place of a stream's embeddings or its network, at a cost that no history changes."""

from __future__ import annotations

from collections import Counter

import numpy as np

from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.records import Records, join
from graphmill.tasks.metrics import rank_metrics

RECENT_TRIPLES, SAMPLED_LABELS = 50_000, 2000


def recurrence(asked: Records, history: SegmentReader, before: int, candidates: int) -> dict[str, float]:
    """Raw ranks, where each query's answers of late come first, the latest first. All other candidates tie."""
    parts, wanted = list[Records](), RECENT_TRIPLES
    for records in (segment.records for segment in reversed(history.segments)):
        first, stop = records.edge_times.searchsorted([history.since, before]).tolist()
        if wanted and first < stop:
            parts.insert(0, records.select(edges=slice(first := max(first, stop - wanted), stop)))
            wanted -= stop - first
    every, known = join([*parts, asked]), RECENT_TRIPLES - wanted
    ends, times = np.stack([every.sources, every.targets]).astype(np.int64), np.tile(every.edge_times[:known], 2)
    # [2, triples]: a number for each query, and for the query with its answer
    queries = np.unique(2 * (ends * len(every.relation_names) + every.relations) + [[0], [1]], return_inverse=True)[1]
    pairs = queries.reshape(2, -1) << 32 | ends[::-1]
    order = np.lexsort((times, earlier := pairs[:, :known].ravel()))
    lasts = order[np.diff(earlier[order], append=-1) != 0]
    earlier, ages = earlier[lasts], np.unique(-times[lasts], return_inverse=True)[1]
    listed, own = np.sort(earlier >> 32 << 32 | ages), pairs[:, known:].ravel()
    places = earlier.searchsorted(own)
    # An answer that was not seen is older than any, and ties with all others of its kind.
    is_seen = np.append(earlier, -1)[places] == own
    level = own >> 32 << 32 | np.where(is_seen, np.append(ages, 0)[places], 2**31)
    first = listed.searchsorted(own >> 32 << 32)
    ahead, through = (listed.searchsorted(level, side) - first for side in ("left", "right"))
    figures = rank_metrics((1 + ahead + np.where(is_seen, through, np.maximum(candidates, ahead + 1))) / 2)
    return {f"recurrence_{name}": figures[name] for name in ("mrr", "hits@10")}


def constant(labels: list[str], history: SegmentReader, before: int, key: np.uint64, numeric: bool) -> dict[str, float]:
    """The commonest of the earlier labels, or their mean."""
    sample = history.sample("labels", SAMPLED_LABELS, key, before)
    if not (earlier := sample.label_names.take(sample.labels).to_pylist()):
        return {}
    if numeric:
        errors = np.array(labels, np.float64) - np.array(earlier, np.float64).mean()
        return {"constant_rmse": float(np.sqrt(np.mean(errors**2))), "constant_mae": float(np.abs(errors).mean())}
    return {"constant_accuracy": labels.count(Counter(earlier).most_common(1)[0][0]) / len(labels)}
