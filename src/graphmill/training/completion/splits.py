"""Which triples a search learns from, which are its facts, and which it ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from graphmill.ingest.dates import as_floats
from graphmill.kernels.cpu.jit import Array, frozen
from graphmill.kernels.cpu.rules.adjacency import Queries
from graphmill.models.completion.completer import Completer
from graphmill.models.completion.facts import Facts
from graphmill.ranking.known import true_answers
from graphmill.ranking.lists import different
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.tasks.metrics import rank_metrics

_LEAST_TIMES = 3  # With fewer, nothing can be learned about what follows what.
_MOST_HELD = 10_000


def has_history(graph: KnowledgeGraph) -> bool:
    return graph.train.times is not None and len(different(graph.train.times)) >= _LEAST_TIMES


def in_one_order(graph: KnowledgeGraph) -> KnowledgeGraph:
    """Samples go by position, and a partition does not keep the file's order among the triples of one pair."""
    train = graph.train
    keys = [one for one in (train.weights, train.times, train.relations, train.heads, train.tails) if one is not None]
    columns: Any = [None if one is None else frozen(one) for one in vars(train[np.lexsort(keys)]).values()]
    return graph.regrouped(Triples(*columns), **graph.held_out)


def without_times(graph: KnowledgeGraph) -> KnowledgeGraph:
    held_out = {name: replace(triples, times=None) for name, triples in graph.held_out.items()}
    return graph.regrouped(replace(graph.train, times=None), **held_out)


def for_learning(graph: KnowledgeGraph, seed: int) -> KnowledgeGraph:
    """Without the test triples, so that nothing can read them. If no triple validates, a tenth of training's do."""
    train, valid = graph.train, graph.held_out.get("valid")
    if valid is not None and (train.times is not None or not is_among(valid, train, graph.entities).all()):
        return graph.regrouped(train, valid=valid)
    count = max(len(train) // 10, 1)
    if train.times is not None:
        held = train.times >= max(
            np.sort(train.times)[-min(count, _MOST_HELD)], different(train.times)[_LEAST_TIMES - 1]
        )
    else:
        drawn = train[np.random.default_rng(seed).choice(len(train), count, replace=False)]
        held = is_among(train, sample_by_relation(drawn, drawn, _MOST_HELD, seed), graph.entities)
    return graph.regrouped(train if held.all() else train[np.flatnonzero(~held)], valid=train[np.flatnonzero(held)])


def sample_by_relation(triples: Triples, valid: Triples, size: int, seed: int) -> Triples:
    """About `size`, in a random order. A relation's share goes by the roots of its sizes here and in validation, so
    that rare relations have rules too, and those that are asked for have the best."""
    sizes = np.bincount(triples.relations, minlength=int(valid.relations.max()) + 1)
    roots = np.sqrt([sizes, np.bincount(valid.relations, minlength=len(sizes))])
    shares = (roots / roots.sum(1, keepdims=True)).sum(0)
    low, high = 0.0, 2.0 * len(triples) / shares[sizes > 0].min()
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if np.minimum(sizes, middle * shares).sum() < size else (low, middle)
    draws = np.random.default_rng(seed)
    chances = (high * shares / np.maximum(sizes, 1)).astype(np.float32)
    return triples[
        draws.permutation(np.flatnonzero(draws.random(len(triples), np.float32) < chances[triples.relations]))
    ]


def is_among(triples: Triples, others: Triples, entities: int) -> Array:
    """At any time."""
    answers = triples.queries(entities)[1].ravel()
    return true_answers(replace(triples, times=None), [others], entities)[::2].contain(answers[::2])


def facts_of(graph: KnowledgeGraph, unit: float | None, every_split: bool = False) -> Facts:
    """Those that held-out triples are ranked by: training's. With times all, since a query sees only earlier ones."""
    triples = Triples.joined(graph.known()) if every_split or graph.train.times is not None else graph.train
    return Facts(triples, graph.entities, graph.relations, None if graph.types is None else graph.types.codes, unit)


def latest(triples: Triples) -> float | None:
    return None if triples.times is None else float(as_floats(triples.times.max()))


def queries_of(facts: Facts, graph: KnowledgeGraph, triples: Triples) -> tuple[Queries, Array]:
    """With their answers. One that stands in training is hidden."""
    queries, answers = facts.queries_of(triples)
    if not facts.timed:
        queries = queries._replace(
            hidden=np.where(is_among(triples, graph.train, graph.entities).repeat(2), answers, -1)
        )
    return queries, answers


def filtered_ranks(completer: Completer, model: str, graph: KnowledgeGraph, triples: Triples) -> Array:
    """[triples, 2]: the tail's, then the head's."""
    others = true_answers(triples, graph.known(), graph.entities)
    return completer.ranks(model, *queries_of(completer.facts, graph, triples), others, f"ranking, {model}").reshape(
        -1, 2
    )


def figures(ranks: Array) -> dict[str, Any]:
    """Of `filtered_ranks`, with the keys of `kge eval`."""
    sides = {"tail": rank_metrics(ranks[:, 0]), "head": rank_metrics(ranks[:, 1])}
    return {**rank_metrics(ranks), **sides, "test_interval": interval((1 / ranks).mean(1))}


def interval(values: Array) -> list[float] | None:
    """95%, of their mean."""
    if len(values) < 10:
        return None
    half = 1.96 * values.std(ddof=1) / len(values) ** 0.5
    return [float(max(values.mean() - half, 0)), float(min(values.mean() + half, 1))]
