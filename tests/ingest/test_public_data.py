"""Real files as they are published. The counts are those of the data's own description."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.store import SparseMatrix
from tests.ingest.helpers import features_of


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "train", "unlabelled"),
    [("cora", 2708, 5278, 140, 0), ("citeseer", 3327, 4552, 120, 15), ("pubmed", 19717, 44324, 60, 0)],
)
def test_planetoid(imported, shared, name, nodes, edges, train, unlabelled):
    folder = shared / "data/graphs" / name
    files = "--edges", folder / "edges.csv.gz", "--nodes", folder / "nodes.csv.gz"
    graph = imported(*files, "--features", folder / "features.npz", "--undirected")
    assert (graph.num_nodes, graph.num_edges) == (nodes, 2 * edges)
    assert [len(split) for split in graph.splits.values()] == [train, 500, 1000]
    assert imported.summary["nodes_without_labels"] == unlabelled
    assert isinstance(graph.columns["feat"], SparseMatrix)
    with np.load(folder / "features.npz") as saved:
        assert np.array_equal(features_of(graph), saved["features"])


def test_github(imported, shared):
    edges, nodes, features = (
        shared / f"data/graphs/github/musae_git_{name}.gz" for name in ("edges.csv", "target.csv", "features.json")
    )
    graph = imported("--edges", edges, "--nodes", nodes, "--features", features, "--label", "ml_target")
    assert (graph.num_nodes, graph.num_edges) == (37_700, 289_003)
    assert np.bincount(graph.columns["label"].codes).tolist() == [27_961, 9_739]
    matrix, lists = graph.columns["feat"], json.loads(gzip.decompress(features.read_bytes()))
    rows = [row.tolist() for row in np.split(matrix.indices, matrix.offsets[1:-1])]
    assert rows == [sorted(set(lists[str(node)])) for node in range(37_700)]


def test_tolokers(imported, shared):
    graph = imported("--from", shared / "data/graphs/tolokers/tolokers.npz", "--undirected")
    assert (graph.num_nodes, graph.num_edges) == (11_758, 2 * 519_000)
    assert [len(split) for split in graph.splits.values()] == [5_879, 2_939, 2_940]


@pytest.mark.parametrize("name", ["tolokers", "minesweeper"])
def test_no_column_of_a_real_table_is_taken_for_a_leak(shared, name):
    with np.load(shared / f"data/graphs/{name}/{name}.npz") as saved:
        features, labels = saved["node_features"], saved["node_labels"]
    nodes = {"id": np.arange(len(labels)), "label": labels} | {f"x{at}": one for at, one in enumerate(features.T)}
    graph = gm.from_arrow(pa.table({"from": [0], "to": [1]}), pa.table(nodes))
    assert np.array_equal(features_of(graph), features)
    assert graph.columns["label"].names.tolist() == [0, 1]


def test_ratings_from_minus_ten_to_ten_stay_as_they_are(imported, shared):
    graph = imported("--edges", shared / "data/temporal/bitcoin_alpha/ratings.csv.gz", "--edge-label", "rating")
    assert (graph.num_nodes, graph.edges.columns["label"].names.tolist()) == (3_783, [*range(-10, 0), *range(1, 11)])


def test_ogbl_ddi(imported, shared):
    graph = imported("--from", shared / "data/graphs/ogbl_ddi")
    assert (graph.num_nodes, graph.num_edges) == (4_267, 2 * 1_067_911)


def test_college_messages(imported, shared):
    graph = imported("--edges", shared / "data/temporal/collegemsg/CollegeMsg.txt.gz", "--time", "3")
    assert (graph.num_nodes, graph.num_edges, imported.summary["duplicates"]) == (1_899, 59_835, 59_835 - 20_296)
