"""What an executor is, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.keyed_columns import Ids
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.signals import StopRequest
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.records import NODE_COLUMNS, Records, last_rows
from graphmill.stream.config import Config
from graphmill.stream.ledger import FeatureSchema, InputSchema
from graphmill.stream.model import ModelState
from graphmill.support.threads import parallel_ranges, thread_count

_Result = TypeVar("_Result")


class Stopped(Exception):
    """A signal came, and every rank gives up the slice at the same step."""


class Executor(ABC):
    """Its keys in the config are its constructor's keywords. It keeps what it learns in `context.model`."""

    def start(self, context: Context) -> None:  # noqa: B027
        """Make your tables here, without collectives. It precedes the first base, and follows each restore."""

    @abstractmethod
    def run(self, slice: Slice, context: Context) -> Mapping[str, float] | None:
        """Called on every rank for each slice, empty ones too. Returns metrics for the log."""


@dataclass(frozen=True, eq=False)
class Slice:
    """The whole of a slice, with any rows that came late for an earlier one. It is in the store already."""

    label: str
    index: int  # One more for each interval, whether or not it had data.
    records: Records
    schema: FeatureSchema | None = None  # of the stream's features so far
    reading: InputSchema | None = None

    @cached_property
    def ids(self) -> Array:
        """Its different nodes, as text."""
        ids: Array = self.records.ids.to_numpy(zero_copy_only=False)
        return ids

    @cached_property
    def edges(self) -> pa.Table:
        """source, relation, target and weight."""
        records = self.records
        source, target = records.ids.take(records.sources), records.ids.take(records.targets)
        relation = records.relation_names.take(records.relations)
        return pa.table({"source": source, "relation": relation, "target": target, "weight": records.weights})

    @cached_property
    def labels(self) -> pa.Table:
        """id and label. Of a node's several, the last."""
        records = self.records
        rows = last_rows(records.label_nodes, len(records.ids))
        nodes = np.flatnonzero(rows >= 0)
        return pa.table({"id": records.ids.take(nodes), "label": records.label_names.take(records.labels[rows[nodes]])})

    @property
    def features(self) -> tuple[Array, Array]:
        """The ids that have them, and float32 [ids, width]."""
        return self.ids[self.records.feature_nodes], self.records.features

    def counts(self, undirected: bool) -> Array:
        """How many rows name each of `ids`."""
        columns = NODE_COLUMNS[1:] if undirected else NODE_COLUMNS  # A mirrored edge is still one row.
        return np.bincount(np.concatenate([getattr(self.records, name) for name in columns]), minlength=len(self.ids))


class Context:
    """Every rank has the whole `model`. An executor must leave it the same on all; rank 0's is published."""

    def __init__(
        self, config: Config, model: ModelState, history: SegmentReader, ranks: Ranks, stop: StopRequest
    ) -> None:
        self.config, self.model, self.history, self.ranks, self.stop = config, model, history, ranks, stop
        self.seed, self.admitted = config.written.seed, 0
        self._slice = Slice("", 0, Records())

    @property
    def threads(self) -> int:
        return thread_count()

    def begin(self, slice: Slice, position: int) -> None:
        """`seed` then follows from the config's, the slice and the executor's place, as a restart needs."""
        self._slice, self.admitted = slice, 0
        self.seed = int(derive_key(self.config.written.seed, slice.index, position)) >> 1

    def admit(self, table: str, ids: Ids | None = None, counts: Array | None = None) -> None:
        """Count the slice's nodes in a table, or other different `ids`, and give rows to those that earn one.

        Only a slice's first call for a table counts. At the slice's end, the table's stale rows are evicted.
        """
        if ids is None:
            ids, counts = self._slice.ids, self._slice.counts(self.config.data.undirected)
        counts = np.ones(len(ids)) if counts is None else np.asarray(counts)
        self.admitted += self.model.observe(table, ids, counts, self._slice.index)

    def map(self, work: Callable[[slice], _Result], count: int, grain: int = 4096) -> list[_Result]:
        """`work` on this rank's share of `range(count)`, in pieces of `grain`, on all threads. Results are in order."""
        share, results = self.ranks.local_slice(count), dict[int, _Result]()

        def run(start: int, stop: int) -> None:
            results[start] = work(slice(share.start + start, share.start + stop))

        parallel_ranges(run, share.stop - share.start, grain)
        return [results[start] for start in sorted(results)]

    def key(self, stream: int) -> np.uint64:
        return derive_key(self.seed, stream)

    @property
    def numeric_labels(self) -> bool:
        return self.config.has_numeric_labels(self._slice.reading)

    @property
    def slice_start(self) -> int:
        return self.config.interval.start(self._slice.index)
