"""A split's metrics: in all, for each direction, and for each relation."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.support.errors import InputError
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleDecoder, TripleQueries, sample_entities, unseen_sample


@dataclass(frozen=True)
class EvalOptions:
    """What is ranked, and among what."""

    split: str = "test"
    filtered: bool = True
    triples: int | None = None  # the size of a sample of the split
    candidates: int | None = None  # the size of a sample of the entities
    same_type: bool = False
    by_relation: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("triples", "candidates"):
            if (size := getattr(self, name)) is not None and (not isinstance(size, int) or size < 1):
                raise InputError(f"a sample of {size!r} {name} cannot be ranked. Give a whole number of at least 1.")


def evaluate(decoder: TripleDecoder, graph: KnowledgeGraph, options: EvalOptions) -> dict[str, Any]:
    triples, left_out = unseen_sample(graph, options.split, options.triples, options.seed)
    # Compiling, and loading a GPU's kernels, is not part of the time.
    TripleQueries(graph, triples[:1], decoder.on_device is not None, np.zeros(1, np.int64)).ranks(decoder)
    started = time.perf_counter()
    candidates = sample_entities(graph.entities, options.candidates, options.seed)
    if options.same_type:
        ranks = _ranks_within_types(decoder, graph, triples, options.filtered, candidates)
    else:
        ranks = TripleQueries(graph, triples, options.filtered, candidates).ranks(decoder, show=True)
    results: dict[str, Any] = rank_metrics(ranks) | {"eval_seconds": time.perf_counter() - started}
    results |= {"split": options.split, "filtered": options.filtered, "triples": len(triples), "seen_triples": left_out}
    results["candidates"] = graph.entities if candidates is None else len(candidates)
    results |= {"tail": rank_metrics(ranks[:, 0]), "head": rank_metrics(ranks[:, 1])}
    if options.by_relation:
        results["by_relation"] = by_relation(graph, triples, ranks)
    return results


def _ranks_within_types(
    decoder: TripleDecoder, graph: KnowledgeGraph, triples: Triples, filtered: bool, candidates: Array | None
) -> Array:
    if graph.types is None:
        raise InputError(f"{graph.name}: its entities have no types. Import it with --types, or drop --same-type.")
    types, ranks = graph.types.codes, np.empty((len(triples), 2))
    asked = types[np.stack([triples.tails, triples.heads], 1)]
    for kind in np.unique(asked):
        members = np.flatnonzero(types == kind) if candidates is None else candidates[types[candidates] == kind]
        rows = (asked == kind).any(1)
        ranks[asked == kind] = TripleQueries(graph, triples[rows], filtered, members).ranks(decoder)[
            asked[rows] == kind
        ]
    return ranks


def by_relation(graph: KnowledgeGraph, triples: Triples, ranks: Array) -> list[dict[str, Any]]:
    """The commonest relation first."""
    order = np.argsort(triples.relations, kind="stable")
    relations, starts = np.unique(triples.relations[order], return_index=True)
    lines = []
    for relation, own in zip(relations.tolist(), np.split(ranks[order], starts[1:]), strict=True):
        name, (tail, head) = graph.relation_names[relation], (1 / own).mean(0).tolist()
        line = {"relation": name if isinstance(name, str) else name.item(), "triples": len(own)}
        lines.append(line | rank_metrics(own) | {"tail_mrr": tail, "head_mrr": head})
    return sorted(lines, key=lambda line: -line["triples"])
