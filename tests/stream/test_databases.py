"""Streams of a database's tables, and of a typed graph's."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import graphmill as gm
from tests.databases import CHURN, KEYS, shop, store_of, until
from tests.streams import configure
from tests.streams_of_tables import LABELS, LINKS, mean, payments, put_table, run

QUESTION = {{"table": "for"}.get(key, key): value for key, value in CHURN.items()}


def write_schema(folder, tables, keys=KEYS):
    for name, rows in tables.items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    schema = {name: {"file": f"{name}.csv", **keys[name]} for name in tables}
    (folder / "schema.yaml").write_text(json.dumps({"tables": schema}))


def put_months(folder, tables, months):
    for month in months:
        first, after = pd.Timestamp(2024, month, 1), pd.Timestamp(2024, month, 1) + pd.offsets.MonthBegin()
        own = {
            name: tables[name][tables[name][time].between(first, after, "left")]
            for name, time in (("customers", "joined"), ("orders", "placed"))
        }
        own["lines"] = tables["lines"][tables["lines"].order_id.isin(own["orders"].order_id)]
        (folder / f"slices/2024{month:02}").mkdir(parents=True)
        for name, rows in own.items():
            rows.to_csv(folder / f"slices/2024{month:02}/{name}-0.csv", index=False)


def stream(folder, data, executor, last=202412, **keys):
    return gm.stream.run(configure(folder, data, ["evaluate", executor], interval="1mo", **keys), until=last)["slices"]


def test_a_run_on_a_database_goes_on_with_its_new_rows(tmp_path, cli):
    tables = shop()
    tables["orders"] = tables["orders"].drop(columns="shipped")
    cut = until(shop(), pd.Timestamp("2024-08-31"))
    old = store_of(cut | {"orders": cut["orders"].drop(columns="shipped")}, tmp_path / "old")
    gm.train(old, tmp_path / "run", **CHURN, model=["trees"], budget="10s")
    put_months(tmp_path, tables, range(9, 13))
    slices = stream(tmp_path, {}, {"class": "train", "warm_start": "run", "refit_every": "never"})
    assert mean(slices, "auc") > 0.6 and "auc" not in slices[0]["metrics"]
    ours, theirs = (
        gm.predict(tmp_path / "published"),
        gm.predict(tmp_path / "run", store=store_of(tables, tmp_path / "new")),
    )
    ours, theirs = ours.sort_by("id"), theirs.sort_by("id")
    assert ours["id"].to_pylist() == theirs["id"].to_pylist() and len(ours) > 50
    np.testing.assert_allclose(ours["probability"], theirs["probability"], atol=1e-5)
    assert gm.explain(tmp_path / "published", ours["id"][0].as_py())["features"]

    (tmp_path / "slices/202501").mkdir()
    tables["orders"][:3].to_csv(tmp_path / "slices/202501/purchases.csv", index=False)
    assert (
        "Name it after one of customers, lines, orders"
        in cli("stream", tmp_path / "config.yaml", "--until", 202501).error
    )


def test_a_schema_is_replayed_and_no_version_knows_a_later_row(tmp_path):
    tables, data = shop(), {"path": "schema.yaml", "start": 202409, "history": "earlier"}
    write_schema(tmp_path, tables)
    slices = stream(tmp_path, data, LABELS | QUESTION)
    assert mean(slices, "auc") > 0.6
    counts = {name: one.count for name, one in gm.open(tmp_path / "published/store").node_sets.items()}
    assert counts == {name: len(rows) for name, rows in tables.items()}
    stream(tmp_path, data, LABELS | QUESTION, 202409, out="shorter")
    known = until(tables, pd.Timestamp("2024-09-30"))
    assert {name: one.count for name, one in gm.open(tmp_path / "shorter/store").node_sets.items()} == {
        name: len(rows) for name, rows in known.items()
    }
    assert gm.predict(tmp_path / "shorter") == gm.predict(tmp_path / "published", version=2)


def test_rows_of_a_database_have_labels_and_links(tmp_path):
    tables = shop()
    large = tables["orders"].total.fillna(40) + np.random.default_rng(0).normal(0, 20, len(tables["orders"])) > 50
    tables["orders"] = tables["orders"].assign(returned=large * 1)
    write_schema(tmp_path, tables, KEYS | {"orders": KEYS["orders"] | {"label": "returned"}})
    data = {"path": "schema.yaml", "start": 202410, "history": "earlier"}
    assert mean(stream(tmp_path, data, LABELS), "auc") > 0.75
    slices = stream(tmp_path, data, LINKS | {"for": "customers", "over": "lines"}, out="lists")
    assert mean(slices, "recall@10") > 0.3
    assert set(gm.predict(tmp_path / "lists", where="kind=a")["prediction"].to_pylist()) == {"0", "4", "8", "12", "16"}


def test_a_run_on_a_file_of_examples_takes_later_ones_as_labels(tmp_path):
    tables = shop()
    orders, customers = tables["orders"], tables["customers"]

    def examples(month):
        time = pd.Timestamp(2024, month, 1)
        there = customers.customer_id[customers.joined <= time]
        back = orders.customer_id[orders.placed.between(time, time + pd.Timedelta("30D"), "right")]
        return pd.DataFrame({"id": there, "time": time, "label": there.isin(back) * 1})

    old = store_of(until(tables, pd.Timestamp("2024-08-31")), tmp_path / "old")
    given = pd.concat(map(examples, range(2, 9)))
    gm.train(old, tmp_path / "run", table="customers", examples=given, window="30d", model=["trees"], budget="10s")
    put_months(tmp_path, tables, range(9, 13))
    for month in 9, 10, 11:
        examples(month).to_csv(tmp_path / f"slices/2024{month + 1}/labels.csv", index=False)
    slices = stream(tmp_path, {}, {"class": "train", "warm_start": "run", "refit_every": 3, "budget": "5s"})
    assert slices[2]["metrics"]["examples"] == len(customers) and mean(slices, "auc") > 0.7
    assert slices[3]["delta_bytes"] > 10 * slices[2]["delta_bytes"]


@pytest.mark.parametrize("replayed", [True, False])
def test_a_typed_graph_keeps_its_types_and_gains_its_catalogue(tmp_path, replayed):
    shops = pd.DataFrame({"shop": range(41), "town": [f"t{at // 8}" for at in range(41)]})
    shops[:40].to_csv(tmp_path / "shops.csv", index=False)
    pd.DataFrame({"user": range(40), "club": np.arange(40) % 5}).to_csv(tmp_path / "members.csv", index=False)
    days = [payments(number)[["user", "shop", "time"]] for number in range(5)]
    edges = [{"source": "user", "relation": "pays", "target": "shop", "file": "payments.csv", "time": "time"}]
    edges += [{"source": "user", "relation": "joins", "target": "club", "file": "members.csv"}]
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump({"nodes": {"shop": "shops.csv"}, "edges": edges}))
    for number, rows in enumerate([pd.concat(days)] if replayed else days):
        rows.to_csv(tmp_path / "payments.csv", index=False) if replayed else put_table(
            tmp_path, number, rows, "pays.csv"
        )
    data = {"path" if replayed else "schema": "schema.yaml"}
    run(tmp_path, 2, data, LINKS | {"for": "pays"})
    shops.to_csv(tmp_path / "shops.csv", index=False)
    assert mean(run(tmp_path, 4, data, LINKS | {"for": "pays"})[2:], "recall@10") > 0.7
    graph = gm.open(tmp_path / "published/store")
    assert {name: len(one.sources) for name, one in graph.edge_sets.items() if "rev" not in name} == {
        "user:pays:shop": 750,
        "user:joins:club": 40,
    }
    assert graph.node_sets["shop"].count == 41
    assert set(gm.predict(tmp_path / "published", ids=[3], where="town=t5")["prediction"].to_pylist()) == {"40"}


@pytest.mark.parametrize("wrong", [{"target": "sum(nothing) > 0"}, {"over": "ordrs"}, {"for": "people"}])
def test_a_question_that_fits_no_table_stops_the_stream(tmp_path, wrong):
    write_schema(tmp_path, shop())
    [(key, value)] = wrong.items()
    with pytest.raises(gm.InputError, match=rf"executor\[1\]: {key} '?{value[:3]}"):
        stream(tmp_path, {"path": "schema.yaml", "start": 202409, "history": "earlier"}, LABELS | QUESTION | wrong)
