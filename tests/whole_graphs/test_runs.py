"""Training on whole graphs, and every command on such a run."""

import shutil

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx

import graphmill as gm
from graphmill.ingest.synthetic_molecules import molecule_tables
from graphmill.training.graphs.networks import GraphTrainer
from tests.serving import serving

pytestmark = pytest.mark.usefixtures("no_deadline")
FLAGS = {"graph_id": "molecule", "label": "active", "undirected": True}


def molecules(scale, seed, **flags):
    tables = molecule_tables(scale, seed)
    return gm.from_arrow(tables["bonds"], tables["atoms"], graphs=tables["molecules"], **FLAGS | flags)


@pytest.fixture(scope="module")
def run(tmp_path_factory, no_deadline):
    molecules(0.25, 0).save(store := tmp_path_factory.mktemp("molecules") / "store")
    return gm.train(store, store.with_name("run"), budget="5s")


def ring_or_two(size, two):
    return (
        nx.disjoint_union(nx.cycle_graph(size // 2), nx.cycle_graph(size - size // 2)) if two else nx.cycle_graph(size)
    )


@pytest.mark.parametrize("make", [ring_or_two, lambda size, kind: nx.circulant_graph(size + 10, [1, 4 + kind])])
def test_graphs_that_differ_only_in_structure_are_told_apart(make, tmp_path):
    """All nodes have the same degree, so no passing of messages alone could."""
    graphs = [make(16 + at // 2 % 12, at % 2) for at in range(120)]
    listed = [Data(None, from_networkx(one).edge_index, y=at % 2, num_nodes=len(one)) for at, one in enumerate(graphs)]
    found = gm.train(gm.from_pyg(listed), tmp_path / "run", model=["trees", "gin"], budget="1s", refit=False)
    by_name = {line["model"]: line["valid_auc"] for line in found["tried"]}
    assert found["test_accuracy"] == by_name["gin"] == by_name["trees"] == 1
    assert found["baselines"]["trees_without_graph"]["auc"] < 0.8


def test_predict_eval_info_and_report_agree_with_training(run, cli, tmp_path):
    assert run["test_auc"] > 0.85 > run["baselines"]["trees_without_graph"]["auc"]
    assert cli("eval", run["run"], "--json").json["test_auc"] == run["test_auc"]
    assert cli("predict", run["run"], "--split", "test", "--out", tmp_path / "test.csv").status == 0
    found = pd.read_csv(tmp_path / "test.csv").merge(
        molecule_tables(0.25, 0)["molecules"].to_pandas(), left_on="id", right_on="molecule"
    )
    assert len(found) == 50 and (found.prediction == found.active).mean() == run["test_accuracy"]
    one = gm.predict(run["run"], ids=[found.id[7]], embeddings=True).to_pylist()[0]
    assert one["probability"] == pytest.approx(found.probability[7], abs=1e-5) and len(one["embedding"]) == 64
    assert "for whole graphs" in cli("info", run["run"], "--verify").stdout
    page = cli("report", run["run"], "--out", tmp_path / "page.html", "--json")
    assert page.json["runs"][0]["errors"]["examples"] == 50 and "warning" not in page.stderr
    assert "does not apply" in cli("predict", run["run"], "--out", tmp_path / "no.csv", "--top-k", "3").error


def test_explanations_find_the_ring_and_its_nitrogen(run, cli):
    assert {line["column"] for line in cli("explain", run["run"], "--json").json["columns"][:2]} == {
        "edges",
        "nodes.element",
    }
    tables = {name: table.to_pandas() for name, table in molecule_tables(0.25, 0).items()}
    surest, hits = gm.predict(run["run"]).to_pandas().nlargest(3, "probability").id, 0
    for name in surest:
        graph = nx.from_pandas_edgelist(tables["bonds"][tables["bonds"].molecule == name])
        rings = {node for cycle in nx.cycle_basis(graph) if len(cycle) == 5 for node in cycle}
        hits += int(gm.explain(run["run"], name)["rows"][0]["id"]) in rings
    assert hits >= 2 and "neighbours" in cli("explain", run["run"], "--id", name).stdout


def test_another_store_is_read_as_the_runs_own_was(run, tmp_path):
    tables = molecule_tables(0.02, 0)  # the first of the run's own, listed once, without labels, and without chlorine
    atoms = tables["atoms"].to_pandas().query("molecule != 'none'")
    gm.from_arrow(tables["bonds"], atoms, graph_id="molecule").save(tmp_path / "again")
    again = gm.predict(run["run"], store=tmp_path / "again").to_pandas()
    expected = gm.predict(run["run"], ids=again.id).to_pandas()
    np.testing.assert_allclose(again.probability, expected.probability, atol=1e-5)

    molecules(0.1, 1).save(tmp_path / "others")  # with the same ids
    found = gm.evaluate(run["run"], store=tmp_path / "others")
    assert found["examples"] == {"test": 200} and found["test_auc"] > 0.85
    molecules(0.05, 0).save(tmp_path / "known")
    assert gm.evaluate(run["run"], store=tmp_path / "known")["examples"]["test"] < 25
    gm.from_arrow(tables["bonds"], graph_id="molecule").save(tmp_path / "bare")
    with pytest.raises(gm.InputError, match="has 0 features for each node"):
        gm.predict(run["run"], store=tmp_path / "bare")


def test_the_server_answers_for_ids_and_for_new_graphs(run):
    tables = {name: table.to_pandas().query("molecule == 'm3'") for name, table in molecule_tables(0.25, 0).items()}
    nodes = [{"id": f"a{row.atom}", "features": {"element": row.element}} for row in tables["atoms"].itertuples()]
    edges = [
        {"source": f"a{row.target}", "target": f"a{row.source}", "features": {"bond": row.bond}}
        for row in tables["bonds"].itertuples()
    ]
    with serving(run["run"]) as client:
        (known,) = client.ask("predict", ids=["m3"])["predictions"]
        new, lone = client.ask("predict", graphs=[{"nodes": nodes[::-1], "edges": edges}, {"nodes": nodes[:1]}])[
            "predictions"
        ]
        assert known == pytest.approx(gm.predict(run["run"], ids=["m3"]).to_pylist()[0])
        assert new == pytest.approx(known | {"id": 0}, abs=1e-4) and lone["id"] == 1
        for route, examples in client.get("/v1/model")["examples"].items():
            assert all(client.ask(route, **example) for example in examples)
        stray = [{"nodes": nodes, "edges": [edges[0] | {"source": "z"}]}]
        assert "graphs[0].edges[0]: 'z' is none of its nodes" in client.refusal("predict", graphs=stray)
        assert "no nodes" in client.refusal("predict", graphs=[{"nodes": []}])
        assert "whole graphs" in client.refusal("predict", nodes=[{}])
        assert client.ask("predict", graphs=[])["predictions"] == []


def test_one_network_resumes_to_the_same_weights(run, cli, tmp_path, monkeypatch):
    store, flags = gm.open(f"{run['run']}/../store").path, ["--epochs", 3, "--hidden", 32, "--n-layers", 1, "--json"]
    whole = cli("gnn", "train", store, "--out", tmp_path / "whole", *flags).json
    assert [line["model"] for line in whole["tried"]] == ["constant", "trees-without-graph", "gin"]
    step, taken = GraphTrainer.step, []

    def failing(self, rows):
        taken.append(rows)
        return step(self, rows) if len(taken) != 20 else (_ for _ in ()).throw(KeyboardInterrupt)

    monkeypatch.setattr(GraphTrainer, "step", failing)
    assert cli("gnn", "train", store, "--out", tmp_path / "broken", *flags).status == 130
    assert "other settings" in cli("gnn", "train", store, "--out", tmp_path / "broken", "--resume", "--lr", 1).error
    assert (
        cli("train", store, "--out", tmp_path / "broken", "--resume", "--json").json["test_loss"] == whole["test_loss"]
    )
    assert len(taken) == 20 + 26
    assert "--fanout: does not apply" in cli("gnn", "train", store, "--out", tmp_path / "no", "--fanout", "5,5").error
    shutil.rmtree(tmp_path / "whole/trials/gin")
    assert "gin" in cli("info", tmp_path / "whole", "--verify").error


@pytest.mark.parametrize(("model", "kind"), [("gat", "regression"), ("sage", "multi-label"), ("gcn", "multi-class")])
def test_other_networks_and_labels(model, kind, tmp_path):
    torch.manual_seed(0)
    listed = []
    for size in (np.arange(150) % 9 + 1).tolist():
        x, edges = torch.randn(size, 1), torch.randint(size, (2, size))
        total = x.sum()
        y = {
            "regression": total,
            "multi-label": torch.stack([total > 0, total > 1]),
            "multi-class": total.clamp(-1, 1).round() + 1,
        }
        listed.append(Data(x, edges, y=y[kind].float()))
    found = gm.train(gm.from_pyg(listed), tmp_path / "run", model=model, epochs=20, hidden=16, lr=0.02)
    assert found["model"] == model
    (network,) = (line for line in found["tried"] if line["kind"] == "network")
    figure, constant = (line[f"valid_{found['metric']}"] for line in (network, found["tried"][0]))
    assert figure < constant / 2 if kind == "regression" else figure > constant + 0.2
    assert len(found.predict()) == 150


def test_each_graph_goes_whole_to_a_part_and_a_lone_process_joins_them(run, cli, tmp_path):
    store, parts = f"{run['run']}/../store", tmp_path / "parts"
    assert "Leave --method out" in cli("partition", store, "--parts", 4, "--out", parts, "--method", "metis").error
    assert "from 1 to 500" in cli("partition", store, "--parts", 501, "--out", parts).error
    found = cli("partition", store, "--parts", 4, "--out", parts, "--json").json
    assert found["remote_share"] == 0 and max(found["node_balance"], found["edge_balance"]) < 1.03
    assert gm.predict(run["run"], store=parts) == gm.predict(run["run"])
