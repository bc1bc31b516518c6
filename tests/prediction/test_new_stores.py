"""A trained run on another store of the same schema."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import graphmill as gm
from graphmill.store import NODE, Graph
from tests.graphs import learnable_graph, to_sparse
from tests.shop import read_rows, write_rows


@pytest.fixture
def later(shop, tmp_path):
    """A copy of the shop's files, with every table upside down, which renumbers the nodes."""
    (folder := tmp_path / "later").mkdir()
    for path in shop.folder.glob("*.csv"):
        rewrite(path, folder, lambda rows: rows[::-1])
    shutil.copy(shop.folder / "schema.yaml", folder)
    return folder


def rewrite(path, folder, change):
    rows = change(read_rows(path))
    write_rows(folder / path.name, list(rows[0]), [row.values() for row in rows])


@pytest.fixture
def answers(cli, tmp_path):
    def run(results, *importing, flags=(), refused=False):
        if importing:
            assert cli("import", tmp_path / "store", "--force", *importing).status == 0
            flags = "--store", tmp_path / "store", *flags
        outcome = cli("gnn", "predict", results["run"], "--out", tmp_path / "out.csv", "--force", "--json", *flags)
        if refused:
            return outcome.error
        assert outcome.status == 0, outcome.stderr
        return {(row["id"], row["prediction"]): float(row["score"]) for row in read_rows(tmp_path / "out.csv")}

    return run


def test_features_and_learned_rows_follow_the_ids(shop, later, answers):
    run = shop.run("typed", epochs=3, learn_rows="all")
    assert answers(run, "--from", later) == pytest.approx(answers(run), abs=1e-5)


def test_new_nodes_without_labels_change_nobody_elses_encoding(shop, later, answers):
    """They move the mean age and bring a new country, so the new store's own features differ in every row."""
    run, new = shop.run("friends", epochs=3), {"user_id": "new", "age": 900, "country": "at"}
    rewrite(later / "users.csv", later, lambda rows: [new, *({key: row[key] for key in new} for row in rows)])
    files = "--edges", later / "follows.csv", "--nodes", later / "users.csv", "--weight", "strength", "--undirected"
    before, translated = answers(run), answers(run, *files)
    assert {key: translated[key] for key in before} == pytest.approx(before, abs=1e-5)
    assert len(translated) == len(before) + 1
    assert answers(run, *files, "--encoding-from", run["run"]) == pytest.approx(translated, abs=1e-5)
    assert "has no category feature 'country'" in answers(run, *files, "--categorical", "", refused=True)


def test_a_new_user_is_recommended_what_goes_with_their_purchases(shop, later, answers, tmp_path):
    run = shop.run("two-sided", task="link", epochs=12, batch_size=256)
    new = [{"id": f"n{item}", "user_id": "zoe", "item_id": item} for item in (2, 6, 10, 14)]
    rewrite(later / "buys.csv", later, lambda rows: rows + [rows[0] | one for one in new])
    ids = write_rows(tmp_path / "ids.csv", ["user"], [["zoe"]])
    found = answers(run, "--edges", later / "buys.csv", "--two-sided", flags=("--ids", ids, "--top-k", 4))
    assert [(user, int(item) % 4, int(item) > 14) for user, item in found] == [("zoe", 2, True)] * 4


def test_transactions_without_labels(shop, later, answers):
    run = shop.run("fraud", epochs=2, split="random")
    rewrite(later / "buys.csv", later, lambda rows: [{k: v for k, v in row.items() if k != "fraud"} for row in rows])
    files = "--edges", later / "buys.csv", "--two-sided", "--time", "when"
    assert "--encoding-from RUN" in answers(run, *files, refused=True)
    assert answers(run, *files, "--encoding-from", run["run"]) == pytest.approx(answers(run), abs=1e-5)


def test_a_store_that_forgot_the_reverse_edges_is_refused(shop, cli, tmp_path):
    tables = "--edges", shop.folder / "follows.csv", "--nodes", shop.folder / "users.csv", "--label", "taste"
    for flags in (["--undirected"], []):
        assert cli("import", tmp_path / "store", "--force", *tables, *flags).status == 0
        words = "--store", tmp_path / "store", "--out", tmp_path / "out.csv", "--force"
        outcome = cli("gnn", "predict", shop.run("friends", epochs=1)["run"], *words)
        assert (outcome.status, "go both ways" in outcome.stderr) == ((0, False) if flags else (2, True))


def test_another_schema_is_refused(shop, answers):
    def refusal(trained, store):
        return answers(shop.run(trained, epochs=1), flags=("--store", shop[store]), refused=True)

    assert "has the node types item, user, and" in refusal("typed", "two-sided")
    assert "has the node types item, seller, user" in refusal("friends", "typed")
    assert "Import it again with --undirected" in refusal("friends", "follows")


@pytest.mark.parametrize("settings", [{}, {"learn_rows": "all"}])
def test_features_that_were_dense_in_training_may_be_stored_sparse(tmp_path, answers, settings):
    graph = learnable_graph()
    graph.columns["feat"][:] += 3
    graph.save(tmp_path / "dense")
    columns = graph.columns | {"feat": to_sparse(graph.columns["feat"])}
    Graph({NODE: replace(graph.nodes, columns=columns)}, graph.edge_sets).save(tmp_path / "sparse")
    run = gm.train(tmp_path / "dense", tmp_path / "run", epochs=2, scaling="standard", **settings)
    assert answers(run, flags=("--store", tmp_path / "sparse")) == pytest.approx(answers(run), abs=1e-5)
    assert np.ptp(list(answers(run).values())) > 0.01
