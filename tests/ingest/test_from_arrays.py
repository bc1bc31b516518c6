import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import graphmill as gm
from graphmill.store import SparseMatrix
from tests.ingest.helpers import edges_of, features_of, labels_of, splits_of


def test_everything_comes_back_from_a_saved_graph(tmp_path):
    gm.from_arrays(
        [2, 0, 0, 1],
        [1, 1, 1, 1],
        features=[[1, 2], [3, 4], [5, 6], [7, 8]],
        labels=["yes", "No", float("nan"), "yes"],
        splits={"train": [1, 0], "val": [False, False, True, True]},
        ids=["a", "nan", "007", 2**70],
    ).save(tmp_path / "store")
    graph = gm.open(tmp_path / "store")
    assert graph.ids.tolist() == ["a", "nan", "007", str(2**70)]
    assert edges_of(graph) == [("007", "nan"), ("a", "nan"), ("a", "nan"), ("nan", "nan")]
    assert features_of(graph).tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert labels_of(graph) == ["yes", "No", None, "yes"]
    assert graph.columns["label"].names.tolist() == ["No", "yes"]
    assert splits_of(graph) == {"train": [0, 1], "valid": [3]}


def test_undirected_merges_repeats_and_keeps_a_loop_once():
    graph = gm.from_arrays([0, 1, 0, 2], [1, 0, 1, 2], undirected=True)
    assert edges_of(graph) == [(0, 1), (1, 0), (2, 2)]
    assert graph.edges.undirected


def test_only_a_symmetric_graph_is_marked_undirected():
    assert gm.from_arrays([0, 1], [1, 0]).edges.undirected
    assert not gm.from_arrays([0, 1, 2], [1, 2, 0]).edges.undirected
    assert not gm.from_arrays([0, 0, 1], [1, 1, 0]).edges.undirected


def test_a_graph_without_edges():
    assert gm.from_arrays([], [], num_nodes=3).edges.offsets.tolist() == [0, 0, 0, 0]


def test_tensors():
    torch = pytest.importorskip("torch")
    graph = gm.from_arrays(*torch.tensor([[0, 1], [1, 2]]), features=torch.ones(3, 2, requires_grad=True))
    assert edges_of(graph) == [(0, 1), (1, 2)]
    assert features_of(graph).sum() == 6


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.coo_matrix])
@pytest.mark.parametrize(("width", "density", "sparse"), [(64, 0.1, True), (63, 0.1, False), (64, 0.2, False)])
def test_features_are_sparse_by_their_content_not_their_form(form, width, density, sparse):
    random = np.random.default_rng(0)
    features = (random.random((200, width)) < density) * random.standard_normal((200, width))
    graph = gm.from_arrays([0], [1], features=form(features))
    assert isinstance(graph.columns["feat"], SparseMatrix) == sparse
    np.testing.assert_array_equal(features_of(graph), features.astype(np.float32))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, 9, -1], [10, 9, None]),
        ([1, -1, 1], [1, -1, 1]),
        ([1.0, np.nan, 0.0], [1, None, 0]),
        ([2, None, 10], [2, None, 10]),
        ([True, False, True], [True, False, True]),
        ([[4], [5], [4]], [4, 5, 4]),
    ],
)
def test_labels(labels, expected):
    graph = gm.from_arrays([0], [1], labels=labels)
    assert labels_of(graph) == expected
    assert graph.columns["label"].names.tolist() == sorted(set(expected) - {None})


def test_several_labels_a_node():
    labels = gm.from_arrays([0], [1], labels=[[1, 0], [np.nan, np.nan], [1, 1]]).columns["label"]
    assert labels.codes.dtype == np.int8
    assert labels.codes.tolist() == [[1, 0], [-1, -1], [1, 1]]


def test_the_random_split_is_seeded_and_covers_the_labelled_nodes():
    labels = [*[0, 1] * 50, None]
    first, again, other = (splits_of(gm.from_arrays([0], [1], labels=labels, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert [len(nodes) for nodes in first.values()] == [80, 10, 10]
    assert sorted(first["train"] + first["valid"] + first["test"]) == list(range(100))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src": [0, -1]}, "edge 1 .*-1 is not a node"),
        ({"src": [0, 2**32], "num_nodes": 3}, "edge 1 .*4294967296 is not a node"),
        ({"src": [0, 0.5]}, "0.5 is not a node"),
        ({"src": [0, np.nan]}, "nan is not a node"),
        ({"src": [0, 10**15]}, "cannot have"),
        ({"src": ["a", "b"]}, "Give node numbers"),
        ({"src": [0]}, "1 sources and 2 targets"),
        ({"src": [[0, 1]]}, "flat arrays"),
        ({"features": [[1], [2]]}, "2 is not a node"),
        ({"features": [[1], [2, 3], [4]]}, "features: cannot be read"),
        ({"features": [[1, 2], [3, np.nan], [5, 6]]}, "row 1, column 1 .*NaN"),
        ({"features": [[1], [1e300], [5]]}, "overflows float32"),
        ({"features": np.ones((3, 1)), "labels": [0, 1]}, "labels: has 2 rows, but there are 3"),
        ({"labels": [0, 0.5, 1]}, "not measurements"),
        ({"labels": [[0, 1], [0, 2], [1, 1]]}, "row 1, column 1 .*0 or 1"),
        ({"ids": [5, 6, 5]}, "'5' is repeated"),
        ({"splits": {"trian": [0]}}, "Did you mean 'train'"),
        ({"splits": {"train": [0, 1], "test": [1]}}, "node 1 is in both"),
        ({"splits": {"train": [0], "test": []}}, "test split is empty"),
        ({"splits": {"train": [3]}}, "3 is not a node"),
        ({"splits": {"train": [True]}}, "mask of 1 for 3"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(gm.InputError, match=message):
        gm.from_arrays(**({"src": [0, 1], "dst": [1, 2]} | arguments))


def test_needs_no_table_library_and_no_torch():
    code = "import sys, graphmill.ingest.arrays, graphmill.ingest.generate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"duckdb", "pyarrow", "torch"} & set(loaded)
