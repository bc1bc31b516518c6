"""The segments of a stream's store, against plain lists."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.sources.segment_reader import SegmentReader
from graphmill.sources.segment_sampler import SegmentSampler
from graphmill.store.manifest import StreamSegments
from graphmill.store.records import Records, hash_ids, join, strings
from graphmill.stream.appending import Compactor, append, show_to_readers

NAMES = [f"n{number}" for number in range(12)]
node = st.integers(0, len(NAMES) - 1)
slices = st.lists(st.tuples(st.lists(st.tuples(node, node), max_size=15), st.lists(node, max_size=3)), max_size=9)


def keys_of(ids, clash):
    return hash_ids(ids) % 3 if clash else hash_ids(ids)


def grow(store, pieces, *, expiry=None, compact=True, clash=False):
    """The nodes of slice t get the feature t and the label t."""
    ids, history, compactor = strings(NAMES), SegmentReader(store), Compactor(store)
    appended = StreamSegments(False, False, False)
    for time, (edges, nodes) in enumerate(pieces):
        sources, targets = np.array(edges, np.int32).reshape(-1, 2).T
        nodes, zeros = np.array(nodes, np.int32), np.zeros(len(sources), np.int32)
        edge_rows = sources, targets, zeros, zeros + np.float32(1), zeros, strings(["edge"])
        features = nodes, np.full((len(nodes), 1), time + 1, np.float32)
        records = Records(
            ids, keys_of(ids, clash), *edge_rows, *features, nodes, nodes * 0, nodes, strings([str(time)])
        )
        appended, _ = append(store, appended, join([records]).at(time), expiry and time + 1 - expiry)
        history.show(appended)
        if compact:
            compactor.start(history)
            appended = compactor.apply(appended, history, wait=True)
    compactor.close()
    history.show(appended)
    show_to_readers(store, appended)
    return history


def neighbours(history, fanout, step=0, clash=False):
    around, ids = SegmentSampler(history, 1, lambda *_: None), strings(NAMES)
    hoods = around.blocks(ids, keys_of(ids, clash), [fanout], 0, step)[0].host
    lists = np.split(around.ids[hoods.neighbors], hoods.offsets[1:-1])
    return [own.tolist() for own in lists], around.features[hoods.targets, 0].tolist()


@given(slices, st.sampled_from([None, 1, 4]), st.booleans())
def test_whatever_the_compaction_it_holds_what_has_not_expired(tmp_path_factory, pieces, expiry, clash):
    live = list(enumerate(pieces))[-(expiry or 99) :]
    edges = [(NAMES[source], NAMES[target]) for _, (own, _) in live for source, target in own]
    labels = {NAMES[node]: str(time) for time, (_, nodes) in live for node in nodes}
    features = {NAMES[node]: time + 1 for time, (_, nodes) in enumerate(pieces) for node in nodes}
    seen = []
    for compact in True, False:
        store = tmp_path_factory.mktemp("store")
        history, graph = grow(store, pieces, expiry=expiry, compact=compact, clash=clash), gm.open(store)
        ids, targets = graph.ids.tolist(), np.repeat(np.arange(graph.num_nodes), np.diff(graph.edges.offsets))
        assert sorted((ids[s], ids[t]) for s, t in zip(graph.edges.sources, targets, strict=True)) == sorted(edges)
        assert neighbours(history, -1, clash=clash) == (
            [[source for source, target in edges if target == name] for name in NAMES],
            [features.get(name, 0) for name in NAMES],
        )
        assert history.labels_of(strings(NAMES), keys_of(strings(NAMES), clash)).tolist() == [*map(labels.get, NAMES)]
        replayed = history.sample("edges", 5, np.uint64(1), len(pieces))
        drawn = list(
            zip(*(replayed.ids.take(ends).to_pylist() for ends in (replayed.sources, replayed.targets)), strict=True)
        )
        assert len(drawn) == min(5, len(edges)) and not Counter(drawn) - Counter(edges)
        seen.append((graph.digest, ids, drawn, neighbours(history, 2, clash=clash)))
    assert seen[0] == seen[1]


def test_segments_stay_few_and_draws_across_them_are_uniform(tmp_path):
    history = grow(tmp_path, [([(time % 12, 0)], []) for time in range(60)], expiry=12)
    assert 1 < len(history.segments) <= 4
    draws = [neighbours(history, 3, step)[0][0] for step in range(400)]
    assert all(len(set(drawn)) == 3 for drawn in draws)
    counts = np.array([*Counter(name for drawn in draws for name in drawn).values()])
    assert len(counts) == 12 and ((counts - 100) ** 2 / 100).sum() < 31  # chi-squared, at 0.001


@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE"])
def test_a_model_sees_in_the_segments_what_it_sees_in_the_whole_graph(tmp_path, kind):
    rng = np.random.default_rng(0)
    history = grow(tmp_path, [(rng.integers(0, 12, (9, 2)), rng.integers(0, 12, 3)) for _ in range(6)])
    graph, model = gm.open(tmp_path), getattr(gm.nn, kind)(1, 8, 3, layers=2).eval()
    around, ids = SegmentSampler(history, 1, lambda *_: None), strings(graph.ids.tolist()[:2])
    blocks = around.blocks(ids, hash_ids(ids), [-1, -1], 0, 0)
    logits = model(blocks, torch.from_numpy(around.features[blocks[0].host.sources]))
    torch.testing.assert_close(logits, torch.as_tensor(gm.infer(model, graph))[:2])
