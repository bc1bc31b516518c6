"""Runs of `gnn train` answer as `gnn predict` does, for known nodes and for new ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.runtime.run_folder import RunFolder
from graphmill.store import EDGE, NODE, Categories, Graph, NodeSet
from tests.graphs import to_sparse
from tests.serve.conftest import MORE_ODD_IDS, ODD_IDS
from tests.serving import listed, serving
from tests.shop import read_rows
from tests.typed_graphs import BOUGHT, FOLLOWS, edge_set, ends_of, market

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def assert_same_rows(served, offline):
    assert served == [pytest.approx(row, abs=1e-4) for row in offline]


def test_predictions_and_embeddings_are_those_of_the_file(nodes, node_run, tmp_path):
    gm.predict(node_run, tmp_path / "all.parquet", embeddings=True)
    table = pq.read_table(tmp_path / "all.parquet")
    ids = table["id"].to_pylist()
    assert_same_rows(nodes.ask("predict", ids=ids)["predictions"], table.drop_columns("embedding").to_pylist())
    np.testing.assert_allclose(nodes.vectors(ids=ids), table["embedding"].to_pylist(), **CLOSE)
    asked = [int(ODD_IDS[2]), "007", "007"]
    answer = nodes.ask("predict", ids=asked)
    assert [row["id"] for row in answer["predictions"]] == asked
    assert set(answer) == {"version", "predictions"} and answer["version"] == nodes.get("/healthz")["version"]


@pytest.mark.parametrize("similarity", ["cosine", "dot", "l2"])
def test_nearest_neighbours_are_exact(nodes, similarity):
    ids = [*ODD_IDS, *(f"n{number}" for number in range(5, 297)), *MORE_ODD_IDS]
    rows = np.array(nodes.vectors(ids=ids))
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    scores = {"cosine": unit @ unit[9], "dot": rows @ rows[9], "l2": -np.linalg.norm(rows - rows[9], axis=1)}[
        similarity
    ]
    order = [at for at in np.argsort(-scores) if at != 9]
    answer = nodes.ask("similar", ids=["n9"], k=5, similarity=similarity)
    assert listed(answer["results"][0]) == ([ids[at] for at in order[:5]], pytest.approx(scores[order[:5]], abs=1e-4))
    among = nodes.ask("similar", ids=["n9"], similarity=similarity, candidates=["n9", ids[order[40]], ids[order[7]]])
    assert answer["exact"] and listed(among["results"][0])[0] == [ids[order[7]], ids[order[40]]]


def grown(count, sparse):
    """The first 40 nodes are the same for any `count`. The later ones only have edges into them, or none."""
    random = np.random.default_rng(0)
    features = (random.standard_normal((43, 20)) * (random.random((43, 20)) < 0.4)).astype(np.float32)[:count]
    src = np.append(random.integers(40, size=160), [3, 3, 7, 39, 7])
    dst = np.append(random.integers(39, size=160), [40, 40, 40, 40, 42])
    weight, kept = random.integers(1, 5, len(src)).astype(np.float32), dst < count
    edges = edge_set(src[kept], dst[kept], count, weight=weight[kept], time=np.arange(len(src))[kept] % 160)
    columns = {"feat": to_sparse(features) if sparse else features}
    columns["label"] = Categories(np.arange(count, dtype=np.int32) % 3, np.arange(3))
    splits = dict(zip(("train", "valid", "test"), np.split(np.arange(39, dtype=np.int32), 3), strict=True))
    new = [
        {
            "id": node,
            "features": features[node].tolist(),
            "neighbors": [
                {"id": int(s), "weight": float(w)} for s, w in zip(src[dst == node], weight[dst == node], strict=True)
            ],
        }
        for node in range(40, count)
    ]
    return Graph({NODE: NodeSet(count, None, columns, splits)}, {EDGE: edges}), new


@pytest.mark.parametrize(
    ("sparse", "settings"),
    [
        (False, {"model": "sage", "scaling": "standard"}),
        (False, {"model": "sage", "fanout": [3]}),
        (True, {"model": "sage", "scaling": "rows", "aggregation": "sum", "norm": "batch", "residual": True}),
        (False, {"model": "sage", "aggregation": "max"}),
        (False, {"model": "sage", "edge_weights": True}),
        (True, {"model": "gcn", "scaling": "standard"}),
        (False, {"model": "gcn", "edge_weights": True}),
        (False, {"model": "gat"}),
        (False, {"model": "gin"}),
        (False, {"model": "gcn_ns", "self_loop": True}),
        (False, {"model": "graphsage_cv"}),
        (False, {"model": "rgcn"}),
        (False, {"model": "gcn", "learn_rows": "all"}),
        (False, {"model": "sage", "temporal": "recent", "as_of": "end", "fanout": [30, 30]}),
        (False, {"model": "gcn", "temporal": "recent", "as_of": "end", "fanout": [30, 30]}),
    ],
)
def test_a_new_node_equals_inference_with_it_added(tmp_path, sparse, settings):
    grown(40, sparse)[0].save(tmp_path / "store")
    larger, new = grown(43, sparse)
    larger.save(tmp_path / "larger")
    gm.train(tmp_path / "store", tmp_path / "run", **{"epochs": 2, "hidden": 8, "fanout": [3, 3, 3]} | settings)
    offline, ids = RunPredictor.open(tmp_path / "run", tmp_path / "larger"), [40, 41, 42]
    with serving(tmp_path / "run") as client:
        assert_same_rows(client.ask("predict", nodes=new)["predictions"], offline.predictions(ids).to_pylist())
        np.testing.assert_allclose(client.vectors(nodes=new), offline.embeddings(ids), **CLOSE)
        np.testing.assert_allclose(client.vectors(nodes=new[1:2]), offline.embeddings([41]), **CLOSE)
        np.testing.assert_allclose(client.vectors(ids=[0, 39]), offline.embeddings([0, 39]), **CLOSE)
        assert client.ask("predict", nodes=[])["predictions"] == []


@pytest.mark.parametrize("settings", [{}, {"learn_rows": "all"}])
def test_a_new_node_reads_the_features_of_its_edges(tmp_path, settings):
    """Offline its neighbours would pool the new edges too, so the weights by which it hears them are set to zero."""
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(41), "x": random.normal(size=41), "label": np.arange(41) % 2})
    edges = pd.DataFrame({"src": random.integers(40, size=200), "dst": [*random.integers(40, size=197), 40, 40, 40]})
    edges = edges.assign(amount=random.lognormal(size=200), way=random.choice(["web", "shop"], 200))
    for name, count, size in ("store", 40, 197), ("larger", 41, 200):
        gm.from_pandas(edges[:size], nodes[:count], edge_features="amount,way").save(tmp_path / name)
    gm.train(tmp_path / "store", tmp_path / "run", epochs=2, hidden=8, fanout=[-1], **settings)
    offline = RunPredictor.open(tmp_path / "run", tmp_path / "larger")
    offline.model.module.body.layers[0].weight.data.zero_()
    neighbors = [{"id": row.pop("src"), "features": row} for row in edges[197:].drop(columns="dst").to_dict("records")]
    folder = RunFolder(tmp_path / "run")
    folder.write_model(
        folder.read_model() | {"body.layers.0.weight": offline.model.module.body.layers[0].weight.data.numpy()}
    )
    with serving(tmp_path / "run") as client:
        new = {"features": {"x": nodes.x[40]}, "neighbors": neighbors}
        np.testing.assert_allclose(client.vectors(nodes=[new]), offline.embeddings([40]), **CLOSE)
        assert not np.allclose(client.vectors(nodes=[new | {"neighbors": neighbors[1:]}]), offline.embeddings([40]))
        assert "Give them by column name: amount, way" in client.refusal("predict", nodes=[new | {"neighbors": [3]}])


@pytest.mark.parametrize(
    "settings", [{"model": "sage"}, {"model": "rgcn"}, {"fanout": {"*": [-1, -1], "follows": [-1, 0], BOUGHT: [0, -1]}}]
)
def test_a_new_node_of_a_typed_graph(tmp_path, settings):
    graph = market()
    splits = dict(zip(("train", "valid", "test"), np.split(np.arange(18, dtype=np.int32), 3), strict=True))
    graph.node_sets["user"] = users = replace(graph.node_sets["user"], splits=splits)
    graph.save(tmp_path / "store")
    gm.train(tmp_path / "store", tmp_path / "run", epochs=2, hidden=8, **settings)
    features, label = np.arange(7, dtype=np.float32), users.columns["label"]
    columns = {
        "feat": np.vstack([users.columns["feat"], features]),
        "label": replace(label, codes=np.resize(label.codes, 21)),
    }
    graph.node_sets["user"] = NodeSet(21, None, columns, splits)
    for name, sources in (BOUGHT, [2, 5]), (FOLLOWS, [2]):
        (src, dst), edges = ends_of(graph.edge_sets[name]), graph.edge_sets[name]
        ends = np.append(src, sources), np.append(dst, [20] * len(sources))
        graph.edge_sets[name] = edge_set(*ends, 21, (edges.source_type, "user"))
    graph.save(tmp_path / "larger")
    neighbors = [{"id": 2, "edge_type": "follows"}, {"id": 2, "edge_type": BOUGHT}, {"id": 5, "edge_type": "rev_buys"}]
    offline = RunPredictor.open(tmp_path / "run", tmp_path / "larger")
    with serving(tmp_path / "run") as client:
        node = {"id": 20, "features": features.tolist(), "neighbors": neighbors}
        assert_same_rows(client.ask("predict", nodes=[node])["predictions"], offline.predictions([20]).to_pylist())
        np.testing.assert_allclose(client.vectors(ids=[1], type="shop"), offline.embeddings([1], "shop"), **CLOSE)
        assert len(client.vectors(nodes=[{}], type="shop")[0]) == 8
        assert client.vectors(nodes=[{"active": [1]}], type="item") == client.vectors(
            nodes=[{"features": np.eye(40)[1].tolist()}], type="item"
        )
        assert "needs an `edge_type`" in client.refusal("predict", nodes=[node | {"neighbors": [2]}])
        assert "Did you mean 'shop'?" in client.refusal("embed", ids=[1], type="shops")


def test_a_table_row_is_encoded_as_import_did(shop):
    """A copy of a user, with the same neighbours, gets that user's answer."""
    run, graph = shop.run("friends", epochs=3, hidden=8)["run"], gm.open(shop["friends"])
    rows, new = read_rows(shop.folder / "users.csv")[8:11], []
    for row in rows:
        at = [*map(str, graph.ids.tolist())].index(row["user_id"])
        neighbors = graph.ids[graph.edges.sources[graph.edges.offsets[at] : graph.edges.offsets[at + 1]]].tolist()
        new.append(
            {"id": row["user_id"], "features": {"age": row["age"], "country": row["country"]}, "neighbors": neighbors}
        )
    with serving(run) as client:
        known = client.ask("predict", ids=[row["user_id"] for row in rows])["predictions"]
        assert_same_rows(client.ask("predict", nodes=new)["predictions"], known)
        assert "nodes[1]: 'aeg' is not a feature" in client.refusal("predict", nodes=[new[0], {"features": {"aeg": 3}}])
        assert "by column name: age, country" in client.refusal("predict", nodes=[{"features": [30, 0, 0, 1, 0]}])
        assert "'old' is not a finite number" in client.refusal("predict", nodes=[{"features": {"age": "old"}}])


@pytest.mark.parametrize(
    ("store", "settings"), [("two-sided", {}), ("follows", {}), ("follows", {"model": "node2vec"})]
)
def test_links_are_those_of_predict(shop, store, settings):
    run = shop.run(store, task="link", epochs=2, hidden=16, **settings)["run"]
    offline = RunPredictor.open(run)
    with serving(run) as client:
        for options in {}, {"keep_known": True}, {"candidates": [1, 2, 3, 5, 8]}:
            results = client.ask("links", ids=[4, 9], k=4, **options)["results"]
            rows = [
                {"id": one["id"], "prediction": m["id"], "score": m["score"]} for one in results for m in one["matches"]
            ]
            assert_same_rows(rows, offline.top_k([4, 9], 4, **options).drop_columns("rank").to_pylist())
        assert_same_rows(client.ask("predict", ids=[4, 9])["predictions"], offline.predictions([4, 9]).to_pylist())
        (pair,) = client.ask("predict", edges=[{"source": 4, "target": 7}])["predictions"]
        assert pair["score"] == pytest.approx(offline.link_scores([4], [7])[0], abs=1e-5)
        if settings:
            assert "cannot answer for new nodes" in client.refusal("links", nodes=[{}])
        else:
            new = {"nodes": [{"neighbors": [1, 2]}], "candidates": [1, 2, 3]}
            assert listed(client.ask("links", **new)["results"][0])[0] == [3]
            assert sorted(listed(client.ask("links", **new, keep_known=True)["results"][0])[0]) == [1, 2, 3]


def test_edges_by_id_and_new_ones(cli, shop, tmp_path):
    cli("import", tmp_path / "store", "--edges", shop.folder / "buys.csv", "--two-sided", "--edge-label", "fraud")
    run = gm.train(tmp_path / "store", tmp_path / "run", epochs=2, hidden=16)["run"]
    gm.predict(run, tmp_path / "all.parquet")
    offline, bought = pq.read_table(tmp_path / "all.parquet").to_pylist()[5:8], read_rows(shop.folder / "buys.csv")[5:8]
    with serving(run) as client:
        assert_same_rows(client.ask("predict", ids=[row["id"] for row in offline])["predictions"], offline)
        pairs = [
            {
                "source": int(row["user_id"]),
                "target": int(row["item_id"]),
                "features": {name: row[name] for name in ("amount", "channel")},
            }
            for row in bought
        ]
        again = [row | {"id": at} for at, row in enumerate(offline)]
        assert_same_rows(client.ask("predict", edges=pairs)["predictions"], again)
        assert "does not answer /v1/links" in client.refusal("links", ids=[1])


def test_numbers_and_several_labels_have_the_columns_of_predict(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "graphmill.prediction.gnn.layer_cache.machine_memory", lambda: 4096
    )  # So they are kept in files.
    graph, _ = grown(40, False)
    several = Categories((np.arange(120).reshape(40, 3) % 4 == 0).astype(np.int8), np.arange(3))
    for name, label in ("numbers", np.linspace(5, 9, 40, dtype=np.float32)), ("several", several):
        graph.columns["label"] = label
        graph.save(tmp_path / name)
        run = gm.train(tmp_path / name, tmp_path / f"{name}-run", epochs=2, hidden=8)["run"]
        with serving(run) as client:
            assert_same_rows(
                client.ask("predict", ids=[3, 1])["predictions"], RunPredictor.open(run).predictions([3, 1]).to_pylist()
            )


def test_a_wild_value_is_clipped_or_else_refused(nodes, tmp_path):
    wild, wilder = ([{"features": [value] * 12}] for value in (1e6, 3e38))
    assert nodes.vectors(nodes=wild) == nodes.vectors(nodes=wilder)
    grown(40, False)[0].save(tmp_path / "store")
    gm.train(tmp_path / "store", tmp_path / "run", epochs=1, scaling="none")
    with serving(tmp_path / "run") as client:
        assert "too large" in client.refusal("predict", nodes=[{"features": [3e38] * 20}])
