"""A stream's segments. They know nodes by id, so a source numbers the examples that it is made for."""

from __future__ import annotations

from dataclasses import dataclass, field

import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Rows
from graphmill.sources.base import GraphSource, Sampling, Stage
from graphmill.sources.segment_sampler import SegmentSample, SegmentSampler
from graphmill.store import FEATURES, NODE, Graph, NodeSet

SAMPLE = "segment sample"  # in a batch


@dataclass(frozen=True, eq=False)
class SegmentSource(GraphSource):
    """Node i of `graph` is `ids[i]`, as of `times[i]` if there are times. Draws are keyed by the hashes of the ids."""

    sampler: SegmentSampler = field(kw_only=True)
    ids: pa.Array = field(kw_only=True)
    keys: Array = field(kw_only=True)
    times: Array | None = field(kw_only=True)

    @classmethod
    def of(
        cls, sampler: SegmentSampler, ids: pa.Array, keys: Array, times: Array | None, ranks: Ranks, sampling: Sampling
    ) -> SegmentSource:
        graph = Graph({NODE: NodeSet(len(keys))}, {})
        return cls(graph, ranks, sampling, sampler=sampler, ids=ids, keys=keys, times=times)

    def sample_stage(self) -> Stage:
        def sample(batch: Batch) -> None:
            own = batch.seeds.numpy()
            seeds = self.ids.take(own), self.keys[own], None if self.times is None else self.times[own]
            batch[SAMPLE] = drawn = self.sampler.sample(*seeds, self.sampling.fanout, batch.seed, batch.step)
            batch.blocks = drawn.blocks

        return sample

    def fetch_stage(self) -> Stage:
        def fetch(batch: Batch) -> None:
            drawn: SegmentSample = batch[SAMPLE]
            batch[FEATURES] = {NODE: Rows(drawn.features, drawn.blocks[0].host)}

        return fetch
