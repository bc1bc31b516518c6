"""Which trainer a job gets."""

from pathlib import Path

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ScoreFunction
from graphmill.sources.triples import KnowledgeGraph
from graphmill.strategies.kge.sharded import ShardedTrainer, sharded_embeddings
from graphmill.strategies.kge.trainer import KgeTrainer


def make_trainer(
    model: ScoreFunction, graph: KnowledgeGraph, folder: Path | None = None, cache: int | None = 0
) -> KgeTrainer:
    """For the graph's ranks, with tables that have no values yet. With `folder`, those are mapped files there."""
    if graph.ranks.size > 1:
        return ShardedTrainer(graph, sharded_embeddings(model, graph, folder), cache)
    return KgeTrainer(graph, Embeddings.create(model, graph.entities, graph.relations, folder))
