"""Other edge types, columns and a database's tables: they help, and give no held-out link away."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features.tables import Tables
from graphmill.prediction.links.conditions import matching
from graphmill.settings.auto import AutoSettings
from graphmill.sources.edge_lists import EdgePairs
from graphmill.tasks.examples.link_snapshots import all_links, snapshot_of
from graphmill.training.links.planning import link_problem
from tests.recommender.conftest import ITEMS, USERS, purchases, recommender
from tests.shop import read_rows, write_rows

RANDOM = np.random.default_rng(0)
NOISE = pd.DataFrame({"user": RANDOM.integers(200, size=2000), "item": RANDOM.integers(150, size=2000)})
DATED = NOISE.assign(time=range(2000))


def edges(source, target):
    return pd.DataFrame({"src": source, "dst": target})


def problem(tables, nodes=None, **flags):
    graph = gm.from_pandas({("user", "buys", "item"): {"table": DATED, "time": "time"}, **tables}, nodes)
    return link_problem(graph, AutoSettings(task="link", table="buys", **flags), 60, None)


@pytest.mark.parametrize("split", ["time", "last", "random"])
def test_undated_orders_and_their_lines_do_not_show_what_was_bought(split):
    rows, groups = np.arange(2000), edges(range(200), np.arange(200) % 5)
    tables = {("user", "placed", "order"): edges(NOISE.user, rows), ("line", "of", "order"): edges(rows, rows)}
    tables |= {("line", "has", "item"): edges(rows, NOISE.item), ("user", "in", "club"): groups}
    links = problem(
        tables | {("club", "lists", "item"): edges(np.arange(450) % 5, np.arange(450) // 3)}, split=split
    ).links
    held = {*links.held_out["test"].keys().tolist()}
    lines = EdgePairs.of(links.whole, "line:has:item")
    assert len(EdgePairs.of(links.graph, "line:has:item")) < len(lines) - len(held) / 2
    for known in snapshot_of(links, "test").known, all_links(links.whole, links.name, split):
        sizes = {name.split(":")[1]: len(own.sources) for name, own in known.edge_sets.items()}
        assert [sizes[name] for name in ("placed", "of", "has", "rev_has", "in", "lists")] == [0, 0, 0, 0, 200, 450]


def test_columns_that_tell_of_later_links_reach_neither_trees_nor_networks():
    genres = np.array([f"g{item % 6}" for item in range(150)])
    items = pd.DataFrame({"id": range(150), "genre": genres, "sold": np.bincount(NOISE.item)})
    last = NOISE.groupby("user").item.last()
    users = pd.DataFrame({"id": last.index, "shelf": genres[last], "taste": genres[last.index % 150]})
    found = problem({}, {"item": items, "user": users})
    assert {kind: [*names] for kind, names in found.left_out.items()} == {"user": ["shelf"], "item": ["sold"]}
    assert [one.name for one in (*found.plan.source_columns, *found.plan.target_columns)] == ["taste", "genre"]
    assert [found.graph.node_sets[kind].columns["feat"].shape[1] for kind in ("user", "item")] == [6, 6]


def test_a_time_that_no_table_would_get_is_refused():
    with pytest.raises(gm.InputError, match="time= is each table's own"):
        gm.from_pandas({("user", "buys", "item"): DATED}, time="time")


def test_conditions_see_the_values_as_they_were_written(cli, tmp_path):
    stock = np.where(np.arange(150) % 10 == 0, 1000 * np.arange(150) + 7, np.arange(150) % 3)
    genres, price = (
        np.array(["crime|horror", "crime", "drama", "", "horror"])[np.arange(150) % 5],
        np.arange(150) + 0.44,
    )
    write_rows(
        tmp_path / "items.csv",
        ["id", "stock", "genre", "price"],
        zip(range(150), stock, genres, price.round(2), strict=True),
    )
    write_rows(tmp_path / "edges.csv", ["src", "dst"], [(0, 1), (1, 2)])
    assert (
        cli("import", tmp_path / "store", "--edges", tmp_path / "edges.csv", "--nodes", tmp_path / "items.csv").status
        == 0
    )
    table = Tables(gm.open(tmp_path / "store"))["node"]
    for condition, wanted in {
        "stock>0": stock > 0,
        "stock=0,2": np.isin(stock, [0, 2]),
        "price<=3.44": price < 4,
        "price=140.44": np.arange(150) == 140,
        "genre=crime": np.isin(genres, ["crime", "crime|horror"]),
        "genre!=horror,western": np.isin(genres, ["crime", "drama"]),
    }.items():
        np.testing.assert_array_equal(matching(table, [condition]), wanted, condition)


def test_a_database_recommends_from_the_lines_of_its_orders(cli, tmp_path):
    (folder := tmp_path / "db").mkdir()
    rows, day = purchases(), np.datetime64("2024-01-01T00")
    write_rows(folder / "customers.csv", ["customer_id", "age"], [(f"u{at}", 20 + at % 40) for at in range(USERS)])
    write_rows(folder / "products.csv", ["product_id", "price"], [(f"i{at}", at + 0.5) for at in range(ITEMS)])
    orders = [(f"o{time}", user, str(day + time) + ":00") for user, _, time in rows]
    write_rows(folder / "orders.csv", ["order_id", "customer_id", "date"], orders)
    write_rows(folder / "lines.csv", ["order_id", "product_id"], [(f"o{time}", item) for _, item, time in rows])
    store = tmp_path / "store"
    assert cli("import", store, "--from", folder).status == 0
    words = "train", store, "--out", tmp_path / "run", "--task", "link"
    assert "--for customers --over orders" in cli(*words).error
    assert "and to what is recommended" in cli(*words, "--for", "customers", "--over", "orders").error
    for split, size in ("time", 192), ("last", USERS):
        results = recommender(
            store, tmp_path / split, table="customers", over="lines", **{"split": split} if split == "last" else {}
        )
        assert results["split_edges"]["test"] == size
        # The next item is one of four steps away, so nothing honest is right much over half of the time.
        assert (
            results["baselines"]["item_neighbors"]["ndcg@10"] < results["test_ndcg@10"] and results["test_hits@1"] < 0.5
        )
    assert results.evaluate()["test_mrr"] == results["test_mrr"]
    assert cli("predict", results["run"], "--where", "price<9", "-k", 1, "--out", tmp_path / "top.csv").status == 0
    assert {row["prediction"] for row in read_rows(tmp_path / "top.csv")} <= {f"i{at}" for at in range(9)}
