"""Streams of embeddings without labels, of a decoder that sees the pair, and of whole graphs."""

import shutil

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from tests.serving import listed, serving
from tests.streams import configure, day, latest
from tests.streams_of_tables import mean, payments, put_payments, put_table, run

COLUMNS = ["user", "shop", "time"]
GRAPHS = {"graph_id": "molecule", "label": "active", "undirected": True}


def friends(number, rows=200):
    """Ten circles, which three people join each day."""
    random = np.random.default_rng(number)
    some = random.integers(100 + 3 * number, size=rows)
    return pd.DataFrame({"source": some, "target": some % 10 + 10 * random.integers(10, size=rows)})


def test_embeddings_follow_the_slices_and_keep_their_axes(tmp_path, cli):
    for number in range(5):
        put_table(tmp_path, number, friends(number))
    data = {"undirected": True, "start": day(2), "history": "earlier"}
    executor = {"class": "gnn", "model": "node2vec", "hidden": 16, "window": 3, "budget": "1s", "refit_every": 3}
    slices = run(tmp_path, 4, data, executor)
    assert mean(slices, "auc") > 0.85 and mean(slices, "mrr") > 2 * mean(slices, "most_popular_mrr")
    before, after = (gm.stream.Subscriber(out := tmp_path / "published", version=at).model for at in (3, 4))
    old, new = before.rows("node"), after.lookup("node", before.ids("node"))
    assert before.notes["run"] != after.notes["run"] and np.corrcoef(old.ravel(), new.ravel())[0, 1] > 0.6
    written = gm.predict(out, version=3).to_pandas()
    np.testing.assert_array_equal(np.stack(written.embedding), before.lookup("node", written.id))
    assert gm.export(out, version=3) == gm.predict(out, version=3)
    assert cli("export", out, "--out", tmp_path / "exported").status == 0
    newest = str(max(friends(3).source))
    assert gm.stream.Subscriber(out, version=2).model.find("node", newest) < 0
    with serving(out) as client:
        np.testing.assert_array_equal(np.float32(client.vectors(ids=[newest])), after.lookup("node", newest))
        assert {int(one) % 10 for one in listed(client.ask("similar", ids=[3], k=3)["results"][0])[0]} == {3}
    assert {int(one["id"]) % 10 for one in gm.explain(out, newest, top=3, version=3)["similar"]} == {int(newest) % 10}
    for last in 2, 3, 4:
        run(tmp_path, last, data, executor, out="restarted")
    assert latest(tmp_path / "restarted") == latest(out)


def test_a_run_with_a_pair_decoder_starts_a_stream_that_scores_its_own_lists(tmp_path, cli):
    pd.concat(map(payments, range(5)))[COLUMNS].to_csv(tmp_path / "old.csv", index=False)
    cli("import", tmp_path / "store", "--edges", tmp_path / "old.csv", "--two-sided", "--time", "time")
    gm.train(tmp_path / "store", tmp_path / "run", model="lightgcn", decoder="pair", hidden=16, max_steps=10)
    put_payments(tmp_path, range(5, 8), COLUMNS)
    slices = run(tmp_path, 7, {}, {"class": "gnn", "warm_start": "run", "refit_every": 3, "budget": "1s"})
    assert mean(slices, "mrr") > 2 * mean(slices, "most_popular_mrr") and mean(slices, "most_recent_mrr") > 0.2
    wanted, out = payments(6).astype(str).groupby("user").shop.agg(set), tmp_path / "published"
    lists = gm.predict(out, version=2, keep_known=True).to_pandas().groupby("id").prediction.agg(set)
    recall = np.mean([len(own & lists.get(user, set())) / len(own) for user, own in wanted.items()])
    assert recall == pytest.approx(slices[2]["metrics"]["recall@10"])
    assert gm.evaluate(out, version=3)["test_mrr"] == pytest.approx(slices[3]["metrics"]["mrr"])
    with serving(out) as client:
        ids, scores = listed(client.ask("links", ids=[3], k=5, keep_known=True)["results"][0])
    written = gm.predict(out, ids=[3], top_k=5, keep_known=True)
    assert (ids, scores) == (written["prediction"].to_pylist(), pytest.approx(written["score"].to_pylist(), abs=1e-4))
    for key, value, said in ("target", "count(*)", "`target` does not apply"), ("model", "sgae", "sage"):
        wrong = {"class": "gnn", "decoder": "pair", key: value}
        assert said in cli("stream", configure(tmp_path, {}, [wrong], out="other")).error


def molecules(number, count=60):
    """A chain is active, and a ring is not. Their atoms tell nothing."""
    random, tables = np.random.default_rng(number), {"graphs": [], "nodes": [], "edges": []}
    for name in (f"m{number}-{at}" for at in range(count)):
        size, active = random.integers(4, 9), random.integers(2)
        tables["graphs"].append({"molecule": name, "active": active, "mass": random.random()})
        tables["nodes"] += [{"molecule": name, "id": at, "element": random.choice([*"CNO"])} for at in range(size)]
        ends = ({"source": at, "target": (at + 1) % size} for at in range(size - active))
        tables["edges"] += [{"molecule": name, **own, "bond": random.choice(["single", "double"])} for own in ends]
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}


def put_molecules(folder, number, tables):
    for name, rows in tables.items():
        path = put_table(folder, number, rows, f"{name}.csv")
    return path.parent


def test_whole_graphs_are_scored_when_their_labels_come_and_a_network_learns_from_them(tmp_path, cli):
    for number in 0, 1:
        put_molecules(tmp_path, number, molecules(number, 120 - 60 * number))
    late = molecules(2)
    put_molecules(tmp_path, 2, late | {"graphs": late["graphs"].drop(columns="active")})
    put_molecules(tmp_path, 3, molecules(1) | {"labels": late["graphs"].drop(columns="mass")})  # and some again
    executor = {"class": "train", "hidden": 32, "first_epochs": 12, "refit_every": "never"}
    slices, out = run(tmp_path, 3, GRAPHS, executor), tmp_path / "published"
    assert [entry["metrics"].get("examples") for entry in slices] == [None, 60, None, 60]
    assert mean(slices, "auc") > 0.95 > 0.7 > mean(slices, "constant_auc") and slices[3]["metrics"]["train_loss"]
    before, after = (gm.predict(out, ids=late["graphs"].molecule, version=at).to_pandas() for at in (3, 4))
    assert (before.probability != after.probability).any()
    assert np.mean(before.prediction.astype(int) == late["graphs"].active) == slices[3]["metrics"]["accuracy"]
    assert gm.evaluate(out, examples=put_molecules(tmp_path / "apart", 9, molecules(9)))["test_auc"] > 0.95
    assert gm.explain(out, "m2-3")["rows"] and len(gm.export(out)) == 240
    assert cli("export", out, "--out", tmp_path / "exported").status == 0
    with serving(out) as client:
        answer = client.ask("predict", ids=["m2-0"])
    assert (answer["version"], answer["predictions"][0]["probability"]) == (
        4,
        pytest.approx(after.probability[0], abs=1e-5),
    )
    for last in 1, 3:
        run(tmp_path, last, GRAPHS, executor, out="restarted")
    assert latest(tmp_path / "restarted") == latest(out)


def test_a_run_on_whole_graphs_starts_a_stream(tmp_path, cli):
    old = put_molecules(tmp_path / "old", 0, molecules(0, 120))
    files = [word for name in ("edges", "nodes", "graphs") for word in (f"--{name}", old / f"{name}.csv")]
    cli("import", tmp_path / "store", *files, "--graph-id", "molecule", "--label", "active", "--undirected")
    gm.train(tmp_path / "store", tmp_path / "run", model=["trees"], budget="5s")
    shutil.copytree(old, tmp_path / "slices" / day(1))
    for number in 2, 3:
        put_molecules(
            tmp_path, number, dict(zip(["molecules", "atoms", "bonds"], molecules(number).values(), strict=True))
        )
    executor = {"class": "train", "warm_start": "run", "refit_every": 2}
    assert "`graph_id`" in cli("stream", configure(tmp_path, {}, [executor])).error
    slices, out = run(tmp_path, 3, GRAPHS, executor), tmp_path / "published"
    assert [entry["metrics"].get("examples") for entry in slices] == [None, None, 60, 60] and mean(slices, "auc") > 0.95
    assert (
        gm.explain(out)["examples"] == 240
        and "`model: [trees, gin]`" in cli("export", out, "--out", tmp_path / "x").error
    )
    wanted = gm.predict(tmp_path / "run").to_pandas().set_index("id").probability
    for version in 1, 2:
        found = gm.predict(out, version=version).to_pandas().set_index("id").probability
        np.testing.assert_allclose(found[wanted.index], wanted, atol=1e-5)
