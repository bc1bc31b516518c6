"""A split's examples, divided by class, degree or relation."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from graphmill.report.experiment import Array, Confusion, ExampleGroup, Metrics
from graphmill.tasks.metrics import rank_metrics

Score = Callable[[Array], Metrics]  # of the examples at these positions

_MAX_CONFUSIONS = 10


def degree_bucket(degrees: Array) -> Array:
    """0, 1, 2-3, 4-7 and so on are the buckets 0, 1, 2, 3."""
    return np.frexp(degrees.astype(np.float64))[1]


def bucket_name(bucket: int) -> str:
    return str(bucket) if bucket < 2 else f"{1 << bucket - 1}-{(1 << bucket) - 1}"


def by_degree(degrees: Array, score: Score) -> list[ExampleGroup]:
    return [ExampleGroup(bucket, len(rows), score(rows)) for bucket, rows in members(degree_bucket(degrees))]


def by_name(codes: Array, name: Callable[[int], str], score: Score) -> list[ExampleGroup]:
    return [ExampleGroup(name(code), len(rows), score(rows)) for code, rows in members(codes)]


def members(codes: Array) -> Iterator[tuple[int, Array]]:
    """Each code that occurs, and where."""
    order = np.argsort(codes, kind="stable")
    found, starts = np.unique(codes[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)


def by_class(truth: Array, predicted: Array, names: list[str]) -> list[ExampleGroup]:
    counts = (
        np.bincount(part, minlength=len(names)).tolist() for part in (truth[truth == predicted], predicted, truth)
    )
    return [class_group(*row) for row in zip(names, *counts, strict=True) if row[2] or row[3]]


def class_group(name: str, hits: int, predicted: int, actual: int) -> ExampleGroup:
    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    metrics = {
        "f1": share(2 * hits, predicted + actual),
        "recall": share(hits, actual),
        "precision": share(hits, predicted),
    }
    return ExampleGroup(name, actual, metrics)


def confusions(truth: Array, predicted: Array, names: list[str]) -> list[Confusion]:
    pairs, counts = np.unique((truth.astype(np.int64) << 32 | predicted)[truth != predicted], return_counts=True)
    sizes, commonest = np.bincount(truth).tolist(), np.argsort(-counts, kind="stable")[:_MAX_CONFUSIONS]
    return [
        Confusion(names[pair >> 32], names[pair & 0xFFFFFFFF], count, count / sizes[pair >> 32])
        for pair, count in zip(pairs[commonest].tolist(), counts[commonest].tolist(), strict=True)
    ]


def of_ranks(ranks: Array) -> Metrics:
    return {**rank_metrics(ranks, ("mrr", "hits@1", "hits@10"))}
