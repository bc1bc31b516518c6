"""Graphs pass to other libraries and back with nothing lost."""

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToSparseTensor

import graphmill as gm
from tests.graphs import dense_features
from tests.typed_graphs import BUYS, ends_of, market


def edges_by_id(graph, *columns):
    ids, values = graph.ids.tolist(), [graph.edges.columns[name].tolist() for name in columns]
    return sorted((ids[u], ids[v], *rest) for u, v, *rest in zip(*ends_of(graph.edges), *values, strict=True))


def test_pyg_data_keeps_its_edges_columns_labels_and_masks(tmp_path):
    masks = dict(zip(["train_mask", "val_mask", "test_mask"], torch.eye(4, dtype=torch.bool), strict=False))
    data = Data(
        torch.randn(4, 3),
        torch.tensor([[2, 0, 2, 3, 1], [1, 3, 1, 3, 0]]),
        edge_attr=torch.randn(5, 2),
        y=torch.tensor([7, 0, 7, -1]),
        edge_weight=torch.rand(5),
        time=torch.arange(5),
        pos=torch.randn(4, 2),
        title=["a", "b", "c", "nan"],
        **masks,
    )
    gm.from_pyg(data).save(tmp_path / "store")
    graph = gm.open(tmp_path / "store")
    assert not graph.edges.undirected and graph.splits["valid"].tolist() == [1]
    back = gm.to_pyg(graph)
    assert back.validate() and back.title == data.title
    for key in "x", "y", "pos", *masks:
        assert torch.equal(back[key], data[key])
    assert torch.equal(back.edge_index, data.edge_index[:, back.edge_time])
    for key in "edge_attr", "edge_weight":
        assert torch.equal(back[key], data[key][back.edge_time])


def test_pyg_sparse_features_measurements_and_symmetry_are_recognised():
    x, ring = torch.eye(100), torch.stack([torch.arange(100), torch.arange(100).roll(1)])
    graph = gm.from_pyg(Data(x.to_sparse(), torch.cat([ring, ring.flip(0)], 1), y=torch.rand(100)))
    assert graph.edges.undirected and graph.columns["label"].dtype == np.float32
    assert torch.equal(dense_features(graph), x) and len(graph.columns["feat"].values) == 100


def test_typed_graphs_pass_through_hetero_data():
    graph = market()
    data = gm.to_pyg(graph)
    assert data.validate() and data["shop"].num_nodes == 3 and data["item"].x.shape == (12, 40)
    back = gm.from_pyg(data)
    assert back.edge_sets.keys() == graph.edge_sets.keys() and "feat" not in back.node_sets["shop"].columns
    for name, edges in graph.edge_sets.items():
        other = back.edge_sets[name]
        assert np.array_equal(ends_of(other), ends_of(edges)) and other.source_type == edges.source_type
        assert all(np.array_equal(other.columns[key], column) for key, column in edges.columns.items())
    alone = HeteroData(
        {"paper": {"num_nodes": 2}, ("paper", "cites", "paper"): {"edge_index": torch.tensor([[0], [1]])}}
    )
    assert gm.to_pyg(gm.from_pyg(alone)).edge_types == alone.edge_types


@pytest.mark.parametrize("form", [sp.coo_array, sp.csr_matrix, sp.csc_array, sp.lil_matrix])
def test_scipy_rows_are_sources(form):
    matrix = form(sp.coo_array(([2.0, 1, 0.5, 0], ([0, 2, 2, 1], [1, 0, 0, 1])), (3, 3)))
    graph = gm.from_scipy(matrix, features=np.eye(3), ids=["a", "b", "c"])
    assert edges_by_id(graph, "weight") == [("a", "b", 2), ("c", "a", 1.5)]
    assert np.array_equal(gm.to_scipy(graph).toarray(), matrix.toarray())
    assert gm.from_scipy(matrix + matrix.T).edges.undirected
    counts = gm.to_scipy(market(), BUYS, weight=None)
    assert counts.shape == (20, 12) and counts.sum() == 150


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph, nx.MultiGraph, nx.MultiDiGraph])
def test_networkx_graphs_come_back_equal(kind):
    network = kind()
    network.add_nodes_from(
        [("007", {"label": "x", "split": "train"}), ("b", {"label": "y", "split": "test"}), "c", "d"]
    )
    network.add_weighted_edges_from([("007", "b", 2), ("c", "b", 0.5), ("c", "c", 1), ("007", "b", 3)])
    graph = gm.from_networkx(network)
    assert graph.edges.undirected != network.is_directed()
    back = gm.to_networkx(graph)
    assert type(back) is kind and nx.utils.graphs_equal(back, network)


def test_networkx_attributes_are_chosen_by_name():
    club = nx.karate_club_graph()
    nx.set_node_attributes(club, {node: {"degree": degree, "at": [node, 1]} for node, degree in club.degree})
    graph = gm.from_networkx(club, features=["degree", "at"], label="club")
    assert graph.num_edges == 156 and graph.columns["feat"][33].tolist() == [17, 33, 1]
    assert graph.columns["label"].names.tolist() == ["Mr. Hi", "Officer"]
    typed = gm.to_networkx(market())
    assert typed.number_of_edges() == 600 and typed.nodes["user", 3]["feat"].shape == (7,)


@pytest.mark.parametrize("library", ["pandas", "arrow"])
def test_tables_keep_ids_as_written_and_come_back(library):
    when = pd.to_datetime(["2020-01-02", "2020-01-01", "2021-05-05"])
    edges = pd.DataFrame({"a": ["007", "nan", "7"], "b": ["7", "007", "007"], "stars": [1.0, 2, 3], "when": when})
    nodes = pd.DataFrame({"id": ["7", "007", "nan"], "age": [3, 4, 5], "kind": ["x", None, "y"]})
    nodes["split"] = ["train", None, "test"]
    tables = (edges, nodes.set_index("id")) if library == "pandas" else map(pa.Table.from_pandas, (edges, nodes))
    load, unload = getattr(gm, f"from_{library}"), getattr(gm, f"to_{library}")
    graph = load(*tables, src="a", dst="b", weight="stars", time="when", label="kind", feature_columns=["age"])
    assert edges_by_id(graph, "weight") == [("007", "7", 1), ("7", "007", 3), ("nan", "007", 2)]
    back = load(*unload(graph), weight="weight", time="time")
    assert edges_by_id(back, "weight", "time") == edges_by_id(graph, "weight", "time")
    assert np.array_equal(back.columns["feat"], graph.columns["feat"])
    assert back.columns["label"].codes.tolist() == [0, -1, 1] and back.splits["test"].tolist() == [2]


def test_tables_by_type_keep_user_1_apart_from_item_1():
    ratings = {"table": pd.DataFrame({"user": [1, 2], "item": [1, 1], "stars": [5, 3]}), "weight": "stars"}
    graph = gm.from_pandas(
        {("user", "rates", "item"): ratings}, {"item": pd.DataFrame({"id": [1, 9], "price": [2, 4]})}
    )
    assert {name: nodes.count for name, nodes in graph.node_sets.items()} == {"user": 2, "item": 2}
    edges, items = gm.to_pandas(graph, "rev_rates", "item")
    assert edges.to_numpy().tolist() == [[1, 1, 5], [1, 2, 3]] and items["id"].tolist() == [1, 9]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: gm.from_pyg([Data()]), "not a list"),
        (lambda: gm.from_pyg(Data(torch.ones(2, 1))), "no edge_index"),
        (lambda: gm.from_pyg(Data(torch.ones(2, 1), torch.tensor([[0], [2]]))), "edge 0: 2 is not a node"),
        (lambda: gm.from_pyg(Data(torch.ones(2, 1), torch.tensor([[0], [1]]), num_nodes=3)), "2 rows for 3 nodes"),
        (lambda: gm.from_scipy(sp.eye(2, 3)), "square"),
        (lambda: gm.from_networkx(nx.karate_club_graph(), label="clb"), "Did you mean 'club'"),
        (lambda: gm.from_networkx(nx.karate_club_graph(), features="club"), "the node 0 has the features 'Mr. Hi'"),
        (lambda: gm.from_pandas(pd.DataFrame({"a": [1], "b": [2]}), src="c"), "^the table of edges"),
        (lambda: gm.from_pandas(pd.DataFrame({"a": [1, "x"], "b": [2, 3]})), "one type in each column"),
        (lambda: gm.from_pandas(pd.DataFrame({"a": [1], "b": [2]}), source="a"), "not a flag"),
        (lambda: gm.from_pandas(pd.DataFrame({"a": [1], "b": [2]}), bipartite="a"), "two different names"),
        (lambda: gm.to_arrow(market()), "Name one with edge_type"),
    ],
)
def test_misuse_is_explained(convert, message):
    with pytest.raises(gm.InputError, match=message):
        convert()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("weights", [{}, {"edge_weight": torch.tensor([2.0, 3, 4])}])
def test_adj_t_gives_the_graph_of_its_edge_index(weights):
    data = Data(torch.ones(3, 1), torch.tensor([[2, 0, 1], [1, 2, 0]]), **weights)
    turned = ToSparseTensor(layout=torch.sparse_csr)(data)
    names = ["weight"] * len(weights)
    graph = gm.from_pyg(turned)
    assert edges_by_id(graph, *names) == edges_by_id(gm.from_pyg(data), *names) and list(graph.edges.columns) == names
    assert "adj_t" in turned and "edge_index" not in turned


@pytest.mark.parametrize("sides", [True, ("user", "item"), "user, item"])
def test_a_two_sided_table_keeps_user_1_apart_from_item_1(sides):
    graph = gm.from_pandas(pd.DataFrame({"user": [1, 2, 2], "item": [1, 1, 5]}), bipartite=sides)
    assert {name: nodes.ids.tolist() for name, nodes in graph.node_sets.items()} == {"user": [1, 2], "item": [1, 5]}
