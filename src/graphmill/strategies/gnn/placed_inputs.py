"""A stack's input on a partition: hot remote rows are cached, and the first layer reads all rows where they lie."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np

from graphmill.kernels import buffers
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.graph_layer import GraphLayer
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Neighborhoods
from graphmill.sampling.rows import PlacedMatrix, PlacedRows, Table
from graphmill.sources.base import GraphSource
from graphmill.sources.remote_features import RemoteFeatures, hottest_remote_nodes
from graphmill.sources.shard import LocalShard
from graphmill.store import SparseMatrix
from graphmill.strategies.gnn.base import Resources
from graphmill.support.memory import trim_heap

CACHE_SHARE = 0.2  # The cache's default size, as a share of the rank's own features.
TRIAL_BATCHES = 16  # They are sampled before training, to see which remote rows are hot.


def cached_features(
    shard: LocalShard,
    channel: Ranks,
    trials: Iterable[Batch],
    scale: Callable[[Any], Any],
    batch_rows: int,
    resources: Resources,
) -> RemoteFeatures:
    own = shard.features
    most = len(own) * CACHE_SHARE if resources.cache is None else resources.cache / _row_bytes(own)
    hot = hottest_remote_nodes(shard, (batch.blocks[0].host.sources for batch in trials), int(most))
    buffers.release_idle()
    trim_heap()
    return RemoteFeatures(shard, channel, hot, scale, batch_rows, 1 + bool(resources.workers))


def reach(source: GraphSource, seeds: int) -> int:
    """The most input nodes of so many seeds."""
    (fanout,) = source.sampling.by_type(source.graph).values()
    return seeds * math.prod(source.graph.num_nodes if count < 0 else count + 1 for count in fanout)


def fetch_for(layer: GraphLayer, hoods: Neighborhoods, features: RemoteFeatures) -> PlacedMatrix | PlacedRows | Csr:
    """What the first layer reads. A collective."""
    is_sum = layer.pools_by_column and not layer.takes_largest
    wants_rows = isinstance(features.own, SparseMatrix) or layer.input_dropout or layer.residual or not is_sum
    if wants_rows or layer._projects_first(hoods):
        return features.fetch(hoods.sources)
    matrix = layer.adjacency(hoods, True)
    read = matrix.indices if layer.weight_self is None else np.concatenate([matrix.indices, hoods.targets])
    table, places = cast(PlacedRows, features.fetch(read))
    places, own_rows = np.split(places, [len(matrix.indices)])
    return PlacedMatrix(matrix._replace(indices=places), table, own_rows)


def cache_hit_rate(hits: int, misses: int) -> float | None:
    return hits / (hits + misses) if hits + misses else None


def _row_bytes(table: Table) -> float:
    return 8 + 8 * len(table.values) / max(1, len(table)) if isinstance(table, SparseMatrix) else 4 * table.shape[1]
