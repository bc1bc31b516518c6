import io

import numpy as np
import pytest
import scipy.sparse

from graphmill.store import SparseMatrix
from tests.ingest.helpers import features_of

GRAPH = {"edges": "src,dst\na,b\nb,c\n", "nodes": "id\nb\na\nc\n"}
ROWS = [[1, 0], [0.5, 2], [0, -3]]


def saved(matrix):
    buffer = io.BytesIO()
    scipy.sparse.save_npz(buffer, matrix)
    return buffer.getvalue()


FORMS = {
    "npy": ("f.npy", np.array(ROWS)),
    "fortran float16": ("f.npy", np.asfortranarray(ROWS, np.float16)),
    "npz": ("f.npz", {"anything": ROWS}),
    "npz of several": ("f.npz", {"y": [1], "x": ROWS}),
    **{form: ("f.npz", saved(scipy.sparse.coo_array(ROWS).asformat(form))) for form in ("csr", "csc", "coo")},
    "json": ("f.json.gz", {"c": ROWS[2], "b": ROWS[0], "a": ROWS[1], "gone": [9, 9]}),
    "json array": ("f.json", ROWS),
    "table": "x,id,y,label\n0,c,-3,1\n1,b,0,1\n.5,a,2,0\n",
    "table without header": "c 0 -3\nb 1 0\na .5 2\n",
    "numbered columns": "key,0,1\nc,0,-3\nb,1,0\na,.5,2\n",
    "table without ids": "1,0\n0.5,2\n0,-3\n",
    "parquet": ("f.parquet", {"id": list("cba"), "x": [0, 1, 0.5], "y": [-3, 0, 2]}),
    "parquet lists": ("f.parquet", {"id": list("bac"), "vector": ROWS}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_matrix(imported, form):
    assert features_of(imported(**GRAPH, features=FORMS[form])).tolist() == ROWS


def test_lists_of_active_indices(imported):
    graph = imported(**GRAPH, features=("f.json", {"a": [99, 3, 3], "b": []}))
    assert isinstance(graph.columns["feat"], SparseMatrix)
    expected = np.zeros((3, 100))
    expected[1, [3, 99]] = 1
    np.testing.assert_array_equal(features_of(graph), expected)
    assert imported.summary["nodes_without_features"] == 1


def test_lists_of_one_length_are_vectors_unless_told(imported):
    features = "f.json", {"b": [0, 2], "a": [2, 1], "c": [1, 2]}
    assert features_of(imported(**GRAPH, features=features)).tolist() == [[0, 2], [2, 1], [1, 2]]
    told = imported("--feature-lists", "indices", **GRAPH, features=features)
    assert features_of(told).tolist() == [[1, 0, 1], [0, 1, 1], [0, 1, 1]]


def test_without_nodes_a_row_belongs_to_its_number(imported):
    graph = imported(edges="2,0\n", features=("f.npy", np.array([*ROWS, [7, 7]])))
    assert graph.nodes.ids is None
    assert features_of(graph).tolist() == [*ROWS, [7, 7]]


def test_without_nodes_every_id_with_features_is_a_node(imported):
    graph = imported(edges="src,dst\nz,b\n", features="id,x\nz,1\na,2\n")
    assert graph.ids.tolist() == ["a", "b", "z"]
    assert features_of(graph).tolist() == [[2], [0], [1]]


@pytest.mark.parametrize("density", [0.05, 0.5])
def test_shuffled_rows_in_little_memory(imported, density):
    random = np.random.default_rng(0)
    matrix = (random.random((1500, 70)) < density).astype(int)
    matrix[:, -1] = 1
    order = random.permutation(len(matrix))
    files = {
        "f.csv": "".join(f"{node},{','.join(map(str, matrix[node]))}\n" for node in order),
        "vectors.json": {str(node): matrix[node].tolist() for node in order},
        "indices.json": {str(node): np.flatnonzero(matrix[node]).tolist() for node in order},
    }
    nodes = "id\n" + "\n".join(map(str, range(len(matrix))))
    graphs = [imported("--memory", "1M", edges="0,1\n", nodes=nodes, features=file) for file in files.items()]
    np.testing.assert_array_equal(features_of(graphs[0]), matrix)
    assert len({graph.digest for graph in graphs}) == 1


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (("f.npy", np.ones((2, 4))), "f.npy: has 2 rows, but there are 3 nodes in"),
        (
            ("f.npy", np.array([[1, 2], [3, 4], [np.inf, 0]])),
            "f.npy, row 2, column 0 (counted from 0): the value is inf",
        ),
        (("f.npy", np.ones((3, 2, 2))), "has shape (3, 2, 2)"),
        (("f.npy", np.array(["a", "b", "c"])), "features are numbers"),
        (("f.npy", b"\x93NUMPY\x01\x00v\x00{'descr"), "truncated or damaged"),
        (("f.npz", FORMS["csr"][1][:-40]), "truncated, damaged"),
        (("f.npz", {"a": ROWS, "b": ROWS}), "Name the one to take"),
        (("f.npz", {"x": np.array([{}, {}, {}])}), "pickled"),
        (("f.npz", saved(scipy.sparse.csr_array([[0, 1], [0, 0], [0, np.nan]]))), "row 2, column 1"),
        (("f.json", '{"a": [1.5],\n"b": [NaN]}'), "key 'b': the value is NaN"),
        (("f.json", {"a": [1.5, 2], "b": [1.5], "c": [0, 0]}), "key 'b': has 1 values, and most have 2"),
        (("f.json", {"a": [1, 0, 0], "b": [1, 1], "c": [0, 0, 1]}), "key 'b': has 2 values"),
        (("f.json", {"a": [1, None]}), "key 'a': holds null"),
        (("f.json", {"a": [1], "b": [2, 10**12]}), "the limit is"),
        (("f.json", '{"a": [1],\n"b": [2'), "f.json, line 2"),
        (("f.json", '{"a": [1], "a": [2]}'), "the id 'a' is repeated"),
        (("f.json", '{"a": ' + "[" * 100_000), "nested too deeply"),
        (("f.json", {"A": [1]}), "none of its ids"),
        ("id,x\na,1\nb,\n", "line 3, column 'x': the value is missing"),
        ("id,x\na,1\na,2\n", "the id 'a' is repeated"),
        ("1.5,2\n", "has 1 rows, but there are 3"),
        (("f.parquet", {"id": ["a", "b"], "v": [[1, 2], [3]]}), "row 1 (counted from 0), column 'v': has 1 values"),
    ],
)
def test_faults_are_named_with_their_place(refused, features, message):
    assert message in refused(**GRAPH, features=features)


@pytest.mark.parametrize("stray", ["3", "x"])
def test_an_id_beyond_the_rows(refused, stray):
    message = refused(edges=f"src,dst\n1,2\n2,{stray}\n", features=FORMS["npy"])
    assert "has 3 rows, for the ids 0 to 2" in message
    assert stray in message.rpartition("has the id")[2]
