"""Edges that are kept apart, as a knowledge graph's validation and test triples are."""

from dataclasses import replace

import numpy as np

import graphmill as gm
from graphmill.store import EDGE, NODE, RELATION, Categories, EdgeList, EdgeSet, Graph, NodeSet, Text

NAMES = Text.of("pq")
EDGES = EdgeSet(
    np.array([0, 1, 1, 3]), np.array([2, 0, 1], np.int32), {RELATION: Categories(np.array([1, 0, 1], np.int32), NAMES)}
)
RELEASED_DIGEST = "e912ec8b0c200eee4b778a992e2a90c6"  # of these edges, from the release that had no held-out ones


def saved(edges, path):
    Graph({NODE: NodeSet(3, Text.of("abc"))}, {EDGE: edges}).save(path)
    return gm.open(path)


def test_a_store_without_them_keeps_the_digest_that_runs_recorded(tmp_path):
    graph = saved(EDGES, tmp_path / "store")
    assert (graph.digest, graph.edges.held_out) == (RELEASED_DIGEST, {})
    assert "held_out" not in (tmp_path / "store/manifest.json").read_text()


def test_they_come_back_and_are_counted_copied_and_verified(tmp_path, cli):
    test = EdgeList(np.int32([2, 0]), np.int32([1, 1]), {RELATION: Categories(np.int32([0, 1]), NAMES)})
    graph = saved(replace(EDGES, held_out={"test": test}), tmp_path / "store")
    back = graph.edges.held_out["test"]
    assert (back.sources.tolist(), back.targets.tolist()) == ([2, 0], [1, 1])
    assert (back.columns[RELATION].codes.tolist(), back.columns[RELATION].names.tolist()) == ([0, 1], ["p", "q"])
    graph.save(tmp_path / "copy")
    assert gm.open(tmp_path / "copy").digest == graph.digest != RELEASED_DIGEST
    summary = cli("info", graph.path, "--json", "--verify").json
    assert [summary[key] for key in ("nodes", "edges", "relations", "held_out")] == [3, 3, 2, {"test": 2}]

    file = next((tmp_path / "copy").glob("*/edge.test.targets.npy"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert "edge.test.targets.npy: was altered" in cli("info", tmp_path / "copy", "--verify").error
