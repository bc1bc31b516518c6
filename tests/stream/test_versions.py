"""A published version is a model like a run's, and stays what it was."""

import numpy as np
import pytest

import graphmill as gm
from tests.serving import serving
from tests.streams import KGE, configure, day, put, put_days

GNN = {"class": "gnn", "hidden": 16, "fanout": [5], "epochs": 20, "lr": 0.03, "is_dump_all_model": True}


def put_people(folder, number):
    """Forty new people, each with a friend among the first day's. Only `signal` tells the label."""
    random, names = np.random.default_rng(number), [f"p{40 * number + at}" for at in range(40)]
    rows = [(name, at % 2 + random.normal(0, 0.2), random.normal(), "ny"[at % 2]) for at, name in enumerate(names)]
    put(folder, day(number), [("id", "signal", "noise", "label"), *rows], "nodes.tsv")
    put(folder, day(number), [("src", "dst"), *((name, f"p{random.integers(40)}") for name in names)], "edges.tsv")
    return rows


def test_a_version_of_nodes_answers_as_it_did_and_is_scored_and_explained(cli, tmp_path):
    rows, out = [put_people(tmp_path, number) for number in range(4)], tmp_path / "published"
    config = configure(tmp_path, {"kind": "edges", "undirected": True}, ["evaluate", GNN])
    gm.stream.run(config, until=day(1))
    then, explained = gm.predict(out), gm.explain(out, "p1")
    gm.stream.run(config, until=day(2))
    assert gm.predict(out, version=2) == then and gm.predict(out).num_rows == then.num_rows + 40
    assert gm.explain(out, "p1", version=2) == explained

    logged, found = cli("info", out, "--json").json["slices"][-1]["metrics"], gm.evaluate(out, version=2)
    assert found["examples"] == {"test": 40} and found["test_accuracy"] == logged["accuracy"] > 0.8
    assert found["test_loss"] == pytest.approx(logged["loss"], rel=0.2)
    assert "Give an earlier --version" in cli("eval", out).error
    path = put(tmp_path / "apart", "", [("id", "label"), *((row[0], "ny"[row[3] == "n"]) for row in rows[2])])
    flipped = cli("eval", out, "--examples", path, "--json")
    assert flipped.json["test_accuracy"] < 0.2 and "has learned a label of 40" in flipped.stderr

    assert [line["column"] for line in gm.explain(out)["columns"]] == ["signal", "noise"]
    assert explained["columns"][0]["column"] == "signal" and explained["columns"][0]["effect"] > 0
    assert "signal" in cli("explain", out, "--id", "p1").stdout and gm.explain(out, "p45")["rows"]

    later = gm.predict(out)
    gm.stream.rollback(out, version=1)
    gm.stream.run(config, until=day(3))
    assert (gm.predict(out, version=2), gm.predict(out, version=3)) == (then, later)
    with serving(out, version=2) as client:
        answer = client.ask("predict", ids=then["id"].to_pylist()[:3])
        assert answer["version"] == 2 and answer["predictions"] == then.slice(0, 3).to_pylist()
        assert "no node has the id" in client.refusal("predict", 404, ids=["p100"])


def test_every_command_takes_a_version_of_triples(cli, tmp_path, shop):
    put_days(tmp_path, 3)
    config, out = configure(tmp_path, executor=["evaluate", KGE]), tmp_path / "published"
    commands = [
        ("predict", out, "--head", "e3", "--relation", "r0"),
        ("kge", "similar", out, "--entity", "e3"),
        ("explain", out, "--id", "e3"),
    ]
    gm.stream.run(config, until=day(1))
    then, rows = [cli(*words).stdout for words in commands], gm.kge.load(out).entity_embeddings.copy()
    gm.stream.run(config, until=day(2))
    for words, text in zip(commands, then, strict=True):
        assert cli(*words, "--version", 2).stdout == text != cli(*words).stdout
    assert cli("kge", "export", out, "--version", 2, "--out", tmp_path / "export").status == 0
    np.testing.assert_array_equal(np.load(next((tmp_path / "export").glob("entit*.npy"))), rows)

    logged = cli("info", out, "--json").json["slices"][-1]["metrics"]
    assert gm.evaluate(out, version=2)["test_mrr"] == pytest.approx(logged["mrr"])
    assert "version 1, on 240 examples" in cli("eval", out, "--version", 1).stdout
    assert cli("report", out, "--version", 2, "--out", tmp_path / "page.html").status == 0
    assert day(1) in (page := (tmp_path / "page.html").read_text()) and day(2) not in page

    assert "It keeps the versions 0 to 3" in cli(*commands[0], "--version", 9).error
    assert "has learned nothing" in cli(*commands[2], "--version", 0).error
    run = shop.run("two-sided", task="link", max_steps=1)["run"]
    for words in ("eval", run), ("explain", run), ("report", run), ("predict", run, "--out", tmp_path / "some.csv"):
        assert "no stream's folder" in cli(*words, "--version", 1).error
