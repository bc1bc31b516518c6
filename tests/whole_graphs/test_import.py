"""`import --graph-id`, in the forms in which people keep many small graphs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data

import graphmill as gm
from graphmill.ingest.synthetic_molecules import molecule_tables
from graphmill.models.graphs.data import GraphData
from graphmill.sampling.whole_graphs import WholeGraphs

FLAGS = "--graph-id", "molecule", "--label", "active", "--undirected"


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {name: table.to_pandas() for name, table in molecule_tables(0.015, 0).items()}
    return found["molecules"], found["atoms"], found["bonds"]


def imported(cli, *flags, **frames):
    for name, frame in frames.items():
        frame.to_csv(f"{name}.csv", index=False)
    return cli("import", "store", "--force", "--json", *(f"--{name}={name}.csv" for name in frames), *flags)


def contents(graph):
    """By id: each graph's label, and its edges as the features of their ends and their own."""
    whole, own, found = WholeGraphs(graph), graph.node_sets["graph"], {}
    labels = own.columns["label"]
    for at, name in enumerate(own.ids.tolist()):
        union, x, of_edges, _ = GraphData.of(whole, np.array([at]))
        edges = np.hstack([x[union.sources], x[union.targets], of_edges]).tolist()
        found[name] = labels.names[labels.codes[at]], union.nodes, sorted(edges)
    return found


def test_every_form_gives_the_same_graphs(cli, tables):
    molecules, atoms, bonds = tables
    summary = imported(cli, *FLAGS, edges=bonds, nodes=atoms, graphs=molecules).json
    assert summary["node_types"]["graph"]["splits"] == {"train": 24, "valid": 3, "test": 3}
    expected = contents(gm.open("store"))
    first = expected["m0"]
    assert first[:2] == (molecules.active[0], sum(atoms.molecule == "m0"))
    assert len(first[2]) == 2 * sum(bonds.molecule == "m0") and len(first[2][0]) == 12

    labelled = atoms.merge(molecules).sample(frac=1, random_state=0)
    labelled.loc[labelled.atom > 0, "active"] = ""  # Only one row of each has it.
    unique = {name: bonds.molecule + "-" + bonds[name].astype(str) for name in ("source", "target")}
    forms = [
        {"edges": bonds.sample(frac=1, random_state=0), "nodes": labelled},
        {"edges": bonds.merge(molecules), "nodes": atoms.merge(molecules), "graphs": molecules[::-1]},
        {
            "edges": bonds.assign(**unique).drop(columns="molecule"),
            "nodes": atoms.assign(atom=atoms.molecule + "-" + atoms.atom.astype(str)),
            "graphs": molecules.rename(columns={"molecule": "id"}),
        },
    ]
    for form in forms:
        assert imported(cli, *FLAGS, **form).status == 0
        assert contents(gm.open("store")) == expected
    flags = {"graph_id": "molecule", "label": "active", "undirected": True}
    assert contents(gm.from_pandas(bonds, atoms, graphs=molecules, **flags)) == expected
    assert contents(gm.from_pandas(bonds, atoms.merge(molecules), **flags)) == expected

    assert imported(cli, *FLAGS, edges=bonds.merge(molecules)).status == 0
    alone = contents(gm.open("store"))
    assert {key: (*one[:2], len(one[2])) for key, one in alone.items()} == {
        key: (*one[:2], len(one[2])) for key, one in expected.items()
    }


def test_ids_with_slashes_stay_apart(cli, tables):
    edges = pd.DataFrame(
        {"graph": ["a/b", "a", "c"], "src": ["c", "b/c", "x"], "dst": ["d", "b/d", "y"], "label": [0, 1, 0]}
    )
    assert imported(cli, "--graph-id", "graph", edges=edges).json["node_types"]["node"]["count"] == 6


def test_a_folder_of_dgls(cli, tables):
    molecules, atoms, bonds = tables
    names = {"molecule": "graph_id", "atom": "node_id", "source": "src_id", "target": "dst_id", "active": "label"}
    Path("dgl").mkdir()
    for name, frame in ("graphs", molecules), ("nodes", atoms), ("edges", bonds):
        frame.rename(columns=names).to_csv(f"dgl/{name}.csv", index=False)
    meta = (
        "node_data: [{file_name: nodes.csv}]\nedge_data: [{file_name: edges.csv}]\ngraph_data: {file_name: graphs.csv}"
    )
    Path("dgl/meta.yaml").write_text(f"dataset_name: molecules\n{meta}")
    assert cli("import", "theirs", "--from", "dgl", "--undirected").status == 0
    imported(cli, *FLAGS, edges=bonds, nodes=atoms, graphs=molecules)
    assert contents(gm.open("theirs")) == contents(gm.open("store"))


def test_no_held_out_graph_shapes_the_features_and_a_copy_of_the_label_is_none(cli, tables):
    molecules, atoms, bonds = tables
    molecules["split"] = ["train"] * 20 + ["valid", "test"] * 5
    held, other = atoms.molecule.isin(molecules.molecule[20:]), atoms.merge(molecules).active
    atoms["charge"] = np.random.default_rng(0).normal(size=len(atoms))
    found = []
    for factor in 1, 1000:
        changed = atoms.assign(charge=atoms.charge * np.where(held, factor, 1), outcome=other)
        summary = imported(cli, *FLAGS, edges=bonds, nodes=changed, graphs=molecules).json
        found.append(np.array(gm.open("store").node_sets["node"].columns["feat"])[~held])
    assert np.array_equal(*found) and "outcome" in [one["column"] for one in summary["report"]["columns_left_out"]]


def test_faults_name_their_place(cli, tables):
    molecules, atoms, bonds = tables
    torn = atoms.merge(molecules)
    torn.loc[2, "active"] = "maybe"
    assert "nodes.csv, line 4, column 'active': is 'maybe', and" in imported(cli, *FLAGS, edges=bonds, nodes=torn).error
    assert "no column 'molecule'" in imported(cli, *FLAGS, edges=bonds, nodes=atoms.drop(columns="molecule")).error
    nodes = pd.DataFrame({"id": [1, 2, 3], "molecule": ["a", "a", "b"], "active": [0, 0, 1]})
    error = imported(cli, *FLAGS, edges=pd.DataFrame({"src": [1, 2], "dst": [2, 3]}), nodes=nodes).error
    assert "edges.csv: an edge joins node '2' of graph 'a' to node '3' of graph 'b'" in error
    error = imported(cli, *FLAGS, edges=pd.DataFrame({"src": [1, 2], "dst": [2, 9]}), nodes=nodes).error
    assert "has the node '9', which nodes.csv lacks" in error
    assert "does not apply to whole graphs" in imported(cli, *FLAGS, "--edge-label", "bond", edges=bonds).error
    assert not Path("store").exists()


def test_from_pyg_takes_a_list_or_a_batch():
    graphs = [
        Data(torch.randn(3, 2), torch.tensor([[0, 1], [1, 2]]), y=torch.tensor([[at % 2, 1.0]])) for at in range(9)
    ]
    for given in graphs, Batch.from_data_list(graphs):
        own = gm.from_pyg(given).node_sets
        assert (own["node"].count, own["graph"].columns["label"].codes.shape) == (27, (9, 2))
    with pytest.raises(gm.InputError, match="graph 9: has no edge_index"):
        gm.from_pyg([*graphs, Data(torch.randn(1, 2), torch.tensor([[0], [1]]))])
    with pytest.raises(gm.InputError, match="x differ in shape"):
        gm.from_pyg([*graphs, Data(torch.randn(2, 3), torch.tensor([[0], [1]]))])
