"""Every source keeps the contract. `tests/strategies` checks those that several ranks divide in its job."""

from contextlib import ExitStack

import numpy as np
import pytest

import graphmill as gm
from graphmill.partition.writer import write_partition
from graphmill.runtime.ranks import Ranks
from graphmill.sources.base import Sampling
from graphmill.sources.opening import open_graph, open_source
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_sampler import SegmentSampler
from graphmill.sources.segments import SegmentSource
from graphmill.store.manifest import StreamSegments
from graphmill.store.on_disk import budget_of
from graphmill.store.records import Records, hash_ids, join, strings
from graphmill.store.sharing import share
from graphmill.stream.appending import append
from tests.sources.contract import CONTRACT, COUNT, WIDTH, reference_graph
from tests.typed_graphs import ends_of


def in_segments(store, graph):
    """Three slices, of which the first has the features."""
    ids, reader, appended = (
        strings([f"n{node}" for node in range(COUNT)]),
        SegmentReader(store),
        StreamSegments(False, False, False),
    )
    store.mkdir()
    for time in range(3):
        sources, targets = (ends[time::3].astype(np.int32) for ends in ends_of(graph.edges))
        nodes, zeros = np.arange(0 if time else COUNT, dtype=np.int32), np.zeros(len(sources), np.int32)
        edges = sources, targets, zeros, zeros + np.float32(1), zeros, strings(["edge"])
        records = Records(ids, hash_ids(ids), *edges, nodes, graph.columns["feat"][nodes])
        appended, _ = append(store, appended, join([records]).at(time), None)
    reader.show(appended)
    return SegmentSource.of(
        SegmentSampler(reader, WIDTH, lambda *_: None), ids, hash_ids(ids), None, Ranks(), Sampling()
    )


@pytest.fixture(params=["store", "sparse store", "on disk", "shared", "parts", "sparse parts", "segments"])
def source(request, tmp_path, monkeypatch):
    kind, graph, store = request.param, reference_graph(sparse="sparse" in request.param), tmp_path / "store"
    graph.save(store)
    with ExitStack() as stack:
        if kind == "segments":
            yield in_segments(tmp_path / "segments", graph)
            return
        if kind == "on disk":
            request.getfixturevalue("small_is_large")
            graph = gm.open(store, memory=1000)
            assert budget_of(graph)
        elif kind == "shared":
            monkeypatch.setenv("GRAPHMILL_SHM_DIR", str(tmp_path))
            stack.enter_context(share(store, "contract"))
            graph = open_graph(None, "contract")
        else:
            write_partition(store, tmp_path / "parts", 3)
            graph = open_graph(tmp_path / kind.split()[-1], None)
        yield open_source(graph, Ranks())


@pytest.mark.parametrize("check", CONTRACT)
def test_the_source(source, check):
    check(source)
