"""The figures of a held-out split: those of the model that was kept, and of the baselines."""

from __future__ import annotations

import logging
import time
from typing import Any

from graphmill.models.completion.completer import Completer
from graphmill.settings.completion import FREQUENCY, RECURRENCE
from graphmill.sources.triples import KnowledgeGraph
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import unseen_sample
from graphmill.training.completion.splits import figures, filtered_ranks

log = logging.getLogger("graphmill")


def baselines(timed: bool) -> list[str]:
    return [FREQUENCY, RECURRENCE][: 1 + timed]


def score_split(
    completer: Completer, model: str, graph: KnowledgeGraph, split: str, most: int | None, seed: int
) -> dict[str, Any]:
    started, (triples, seen) = time.perf_counter(), unseen_sample(graph, split, most, seed)
    if len(triples) + seen < len(graph.split(split)):
        log.info(f"the test ranks a sample of {len(triples):,} triples among all entities; `eval` ranks them all")
    simple = baselines(completer.facts.timed)
    ranks = {name: filtered_ranks(completer, name, graph, triples) for name in dict.fromkeys([model, *simple])}
    results = figures(ranks[model]) | {"baselines": {name: rank_metrics(ranks[name]) for name in simple}}
    results |= {"split": split, "filtered": True, "triples": len(triples), "seen_triples": seen}
    return results | {"candidates": graph.entities, "eval_seconds": time.perf_counter() - started}
