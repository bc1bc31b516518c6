"""`eval`, `explain`, `info` and `gnn predict` take a run of any kind."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.store import Text
from tests.graphs import learnable_graph, make_graph
from tests.kge.conftest import family, family_run  # noqa: F401
from tests.searches import churn, searched  # noqa: F401
from tests.shop import read_rows
from tests.triples import family_triples
from tests.typed_graphs import ends_of

# ruff: noqa: F811

_SHORT = {"max_steps": 10, "hidden": 8}


def test_a_moved_search_is_used_as_the_run_of_a_network_was(cli, searched, tmp_path):
    graph, table = gm.open(searched / "data/store"), gm.predict(searched, embeddings=True)
    classes = np.array(graph.columns["label"].names.tolist())
    assert classes[gm.infer(gm.load_model(searched), graph).argmax(1)].tolist() == table["prediction"].to_pylist()
    assert cli("gnn", "predict", searched, "-o", tmp_path / "p.parquet", "--split", "test", "--procs", 2).status == 0
    assert pyarrow.parquet.read_table(tmp_path / "p.parquet") == gm.predict(searched, split="test")
    assert "a run of `graphmill train`" in cli("gnn", "train", graph.path, "--out", searched, "--resume").error
    assert cli("partition", searched / "data/store", "--parts", 2, "-o", tmp_path / "parts").status == 0
    assert gm.predict(searched, store=tmp_path / "parts") == gm.predict(searched)


def test_import_takes_the_encoding_of_a_search(cli, churn, tmp_path):
    for name, flags in {"own": [], "run": ["--encoding-from", churn / "run"]}.items():
        assert cli("import", tmp_path / name, "--from", churn / "early.schema.yaml", *flags).status == 0
    own, run, store = (
        gm.open(path)._report["encoding"] for path in (tmp_path / "own", tmp_path / "run", churn / "store")
    )
    assert run == store != own


@pytest.mark.parametrize(
    "name", ["trials/trees.json", "data/features.json", "data/examples.parquet", "trials/*/model.*"]
)
def test_info_describes_a_search_and_verifies_all_its_files(cli, searched, tmp_path, name):
    run = shutil.copytree(searched, tmp_path / "run")
    assert "trees-without-graph" in cli("info", run, "--verify").stdout
    content = bytearray((path := min(run.glob(name))).read_bytes())
    content[len(content) // (8 if name.endswith("parquet") else 2)] ^= 1
    path.write_bytes(content)
    assert cli("info", run).status == 0 and path.name in cli("info", run, "--verify").error


@pytest.mark.parametrize(("store", "flags"), [("typed", {}), ("fraud", {}), ("timed", {"task": "link"})])
def test_eval_of_one_network_repeats_its_test(cli, shop, store, flags):
    trained = shop.run(store, **_SHORT, **flags)
    found = cli("eval", trained["run"], "--json").json
    assert trained.keys() <= found.keys() and found["baselines"] and found["tried"] == trained["tried"]
    tested = {name: value for name, value in trained.items() if name.startswith("test_")}
    assert {name: found[name] for name in tested} == pytest.approx(tested, abs=1e-5)
    assert "examples that the run has not learned from" in cli("eval", trained["run"]).stdout


def test_eval_leaves_out_the_nodes_that_a_network_learned_from(cli, tmp_path):
    graph = learnable_graph(120, ids=Text.of(f"n{number}" for number in range(120)))
    graph.save(tmp_path / "store")
    trained, labels, splits = (
        gm.train(tmp_path / "store", tmp_path / "run", **_SHORT),
        graph.columns["label"],
        graph.splits,
    )
    back, (sources, targets) = np.arange(120)[::-1], ends_of(graph.edges)  # Other numbers, and all are to be tested.
    columns = {"feat": graph.columns["feat"][back], "label": replace(labels, codes=labels.codes[back])}
    ids = Text.of(f"n{number}" for number in back)
    make_graph(
        back[sources], back[targets], 120, ids=ids, splits={"test": back[::-1].astype(np.int32)}, **columns
    ).save(tmp_path / "new")
    rows = [f"n{node},{labels.names[code]}\n" for node, code in enumerate(labels.codes)]
    (tmp_path / "all.csv").write_text("id,label\n" + "".join(rows))
    for found in trained.evaluate(store=tmp_path / "new"), trained.evaluate(examples=tmp_path / "all.csv"):
        assert found["examples"] == {"test": 30} and found["test_loss"] == pytest.approx(trained["test_loss"], abs=1e-3)
    commonest = np.bincount(labels.codes[splits["train"]]).argmax()
    assert found["baselines"]["constant"]["accuracy"] == (labels.codes[splits["test"]] == commonest).mean()
    (tmp_path / "seen.csv").write_text("id,label\n" + "".join(rows[node] for node in splits["valid"]))
    assert "learned from all" in cli("eval", tmp_path / "run", "--examples", tmp_path / "seen.csv").error
    shutil.rmtree(tmp_path / "store")
    assert "cannot be left out" in cli("eval", tmp_path / "run", "--store", tmp_path / "new").error


@pytest.mark.parametrize(("store", "flags"), [("fraud", {}), ("timed", {"task": "link"})])
def test_eval_on_a_newer_store_scores_the_old_test_and_the_new_edges(cli, shop, tmp_path, store, flags):
    trained, buys = shop.run(store, **_SHORT, **flags), read_rows(shop.folder / "buys.csv")
    later = [
        buys[0] | {"id": f"x{at}", "user_id": "900", "item_id": buys[at]["item_id"], "when": "2031-01-01"}
        for at in (0, 1)
    ]
    assert later[0]["item_id"] != later[1]["item_id"]
    rows = [*later, *buys[::-1]]
    (tmp_path / "buys.csv").write_text("\n".join(",".join(row) for row in [buys[0], *(row.values() for row in rows)]))
    words = [
        "--edges",
        tmp_path / "buys.csv",
        "--two-sided",
        "--time",
        "when",
        *["--edge-label", "fraud"] * (not flags),
    ]
    assert cli("import", tmp_path / "new", *words).status == 0
    assert trained.evaluate(store=tmp_path / "new")["examples"]["test"] == trained.evaluate()["examples"]["test"] + 2


def test_the_effect_of_a_neighbour_is_what_a_store_without_it_predicts(tmp_path):
    graph = learnable_graph(120, ("no", "yes"))
    graph.save(tmp_path / "store")
    trained = gm.train(tmp_path / "store", tmp_path / "run", precision="fp32", **_SHORT)
    found, (sources, targets) = trained.explain(7), ends_of(graph.edges)
    kept = ~((sources == found["rows"][0]["id"]) & (targets == 7))
    make_graph(sources[kept], targets[kept], 120, **graph.columns).save(tmp_path / "less")
    chances = np.array([found["probability"], trained.predict(store=tmp_path / "less")["probability"][7].as_py()])
    with_it, without = np.log(chances / (1 - chances))
    assert found["rows"][0]["effect"] == pytest.approx(with_it - without, abs=1e-3) and not kept.all()


def test_edges_and_links_are_explained(cli, shop):
    fraud, links = shop.run("fraud", **_SHORT), shop.run("timed", **_SHORT, task="link")
    assert {line["column"] for line in fraud.explain()["columns"]} == {"amount", "channel"}
    found, wanted = fraud.explain("t1100"), fraud.predict().to_pylist()[1100]
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=1e-5) and found["rows"]
    found, (wanted,) = links.explain(5, top=3), links.predict(ids=[5], top_k=1).to_pylist()
    bought = {int(row["item_id"]) for row in read_rows(shop.folder / "buys.csv") if row["user_id"] == "5"}
    assert found["prediction"] == wanted["prediction"] and len(found["similar"]) == 3
    assert set() < {line["target"] for line in found["support"]} <= bought
    assert "known, and like the prediction" in cli("explain", links["run"], "--id", 5).stdout


def test_triples_are_evaluated_and_explained(cli, family_run):
    trained, found = RunFolder(family_run).read_record().results, cli("eval", family_run, "--json").json
    assert {*trained, "model", "tried", "baselines"} <= found.keys() and found["mrr"] == pytest.approx(trained["mrr"])
    assert f"mrr {trained['mrr']:.4f}" in cli("eval", family_run).stdout
    relations = gm.explain(family_run, top=100)["relations"]
    assert np.average(
        [one["mrr"] for one in relations], weights=[one["triples"] for one in relations]
    ) == pytest.approx(trained["mrr"])
    train, *held_out = ({*map(tuple, rows)} for rows in family_triples(60))
    head = min(train)[0]
    found = gm.explain(family_run, head)
    best = tuple(found["triple"].values())
    assert best[0] == head and best not in train.union(*held_out)
    assert found["score"] == pytest.approx(gm.kge.load(family_run).score(*best)[0], abs=1e-4)
    support = {(one["head"], one["relation"], one["tail"]) for one in found["support"]}
    assert set() < support <= train and all(sum(map(str.__eq__, one, best)) == 2 for one in support)
    assert "tail mrr" in cli("explain", family_run).stdout and "->" in cli("explain", family_run, "--id", head).stdout
    assert "--examples: does not apply" in cli("eval", family_run, "--examples", "x.csv").error
