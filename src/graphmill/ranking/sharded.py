"""Ranking by several ranks. They divide the queries, or where each holds a share of the embeddings, the candidates."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.candidates import Candidates
from graphmill.ranking.decoder import BuildBlock, Decoder, even_blocks
from graphmill.ranking.dot_product import DotProduct
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.measures import DOT
from graphmill.ranking.reranking import Reranked
from graphmill.ranking.scratch import Scratch
from graphmill.ranking.sweep import sweep
from graphmill.ranking.top_k import TopK
from graphmill.ranking.vectors import QueryVectors
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.shards import ShardedTable
from graphmill.sampling.shards import NodeShard
from graphmill.sources.sharding import ShardedArray


class ShardedDotProduct(DotProduct):
    """All ranks ask it alike. Only the queries' rows and the answers' travel."""

    def __init__(self, sources: ShardedArray, targets: ShardedArray, shard: NodeShard, bias: float) -> None:
        """`shard` is that of the targets."""
        self._sources, self._targets, self.bias = sources, targets, bias  # type: ignore[assignment]
        table = ShardedTable(shard.ranks, shard.holder(np.arange(shard.count)), targets.shape[1], 0.0, None)
        table.rows = targets.local
        self.candidates = Candidates.of(table)

    def blocks(self, queries: Array) -> Iterator[tuple[slice, BuildBlock]]:
        rows = self._sources[queries]
        return ((span, partial(_block, rows[span])) for span in even_blocks(0, len(queries)))


def _block(rows: Array, scratch: Scratch) -> QueryVectors:
    return QueryVectors(rows, DOT)


def sweep_together(
    decoder: Decoder,
    queries: Array,
    ranks: Ranks,
    *,
    k: int,
    exclude: CandidateLists,
    among: Array | None,
    answers: CandidateLists | None = None,
) -> tuple[TopK, Array]:
    """`sweep`, in which a query's answers do not compete. Every rank gives the same, and gets the whole result."""
    how = {"k": k, "among": among, "answers_compete": False}
    if isinstance(decoder.retriever if isinstance(decoder, Reranked) else decoder, ShardedDotProduct):
        return sweep(decoder, queries, answers=answers, exclude=exclude, shards=ranks, **how)  # type: ignore[arg-type]
    own = ranks.local_slice(len(queries))
    best, places = sweep(decoder, queries[own], answers=answers and answers[own], exclude=exclude[own], **how)  # type: ignore[arg-type]
    return best.joined(ranks), np.concatenate(ranks.all_gather(places))
