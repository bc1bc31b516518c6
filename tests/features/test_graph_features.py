"""`graphmill features`: each against pandas, and what an example must not see."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features import computing
from tests.databases import CHURN, day, shop, store_of


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    tables = shop(customers=120)
    store = store_of(tables, tmp_path_factory.mktemp("database"))
    return tables, store, gm.graph_features(store, **CHURN).to_pandas()


def days(lengths):
    return lengths / pd.Timedelta(days=1)


def test_features_of_a_database_are_those_of_the_rows_up_to_the_example(database):
    tables, _, features = database
    lines = tables["lines"].merge(tables["orders"]).merge(tables["products"])
    customers = tables["customers"].merge(tables["regions"]).set_index("customer_id")
    for _, row in features.sample(40, random_state=0).iterrows():
        orders, own = (
            rows[(rows.customer_id == row.id) & (rows.placed <= row.time)] for rows in (tables["orders"], lines)
        )
        month, quarter = (orders[days(row.time - orders.placed) < length] for length in (30, 90))
        last_three = orders[orders.placed >= orders.placed.nlargest(3).min()]
        shipped = orders[orders.shipped <= row.time]
        wanted = {
            "age": customers.age[row.id],
            "age(joined)": days(row.time - customers.joined[row.id]),
            "regions.rainfall": customers.rainfall[row.id],
            "count(orders, 30d)": len(month),
            "since_last(orders)": days(row.time - orders.placed.max()),
            "sum(orders.total, 30d)": month.total.sum(),
            "max(orders.total, 90d)": quarter.total.max(),
            "mean(orders.total, last 3)": last_three.total.mean(),
            "trend(orders.total, 30d against 360d)": month.total.mean() - orders.total.mean(),
            "mean(orders.channel = web)": (orders.channel == "web").mean(),
            "mean(orders.total is blank)": orders.total.isna().mean(),
            "count(orders.shipped)": len(shipped),
            "mean(delay(orders.shipped))": days(shipped.shipped - shipped.placed).mean(),
            "max(orders.lines.price)": own.price.max(),
            "mean(orders.lines.products.weight)": own.weight.mean(),
            "last(label = true)": float(month.empty) if days(row.time - customers.joined[row.id]) >= 30 else np.nan,
        }
        if row.time - pd.Timedelta(days=30) < features.time.min():  # No date of the calendar lies that far back.
            del wanted["last(label = true)"]
        np.testing.assert_allclose(row[list(wanted)].astype(float), list(wanted.values()), rtol=1e-5, atol=1e-4)


def test_pieces_threads_and_a_limit_on_memory_change_nothing(database, monkeypatch):
    _, store, features = database
    monkeypatch.setattr(computing, "_PIECE_PLACES", 200)
    monkeypatch.setattr(computing, "_CHUNK_BYTES", 1)
    gm.set_threads(3)
    pd.testing.assert_frame_equal(gm.graph_features(store, memory="100K", **CHURN).to_pandas(), features)


def test_the_command_writes_every_entity_at_a_time(database, cli, tmp_path):
    tables, store, _ = database
    out = tmp_path / "features.parquet"
    assert cli("features", store, "--for", "Customers", "--at", "2024-03-01", "-o", out, "--json").json["rows"]
    there = tables["customers"].customer_id[tables["customers"].joined <= "2024-03-01"]
    assert pd.read_parquet(out).id.tolist() == there.tolist()
    assert "already there" in cli("features", store, "--for", "customers", "-o", out).error
    assert "Name the one to predict for" in cli("features", store, "-o", tmp_path / "other.csv").error


def test_an_edge_has_both_ends_and_its_pair_from_strictly_earlier_edges(cli, tmp_path):
    random = np.random.default_rng(0)
    edges = pd.DataFrame({end: random.integers(12, size=600) for end in ("source", "target")})
    edges = edges.assign(
        time=random.integers(60, size=600), bad=random.integers(2, size=600), amount=random.random(600)
    )
    edges.to_csv(tmp_path / "edges.csv", index=False)
    flags = "--time", "time", "--edge-label", "bad", "--edge-features", "amount"
    cli("import", tmp_path / "store", "--edges", tmp_path / "edges.csv", *flags)
    features = gm.graph_features(tmp_path / "store", label_delay="5").to_pandas().set_index("id")
    for number, edge in edges.sample(40, random_state=0).iterrows():
        past = edges[edges.time < edge.time]
        back, known = past[(past.source == edge.target) & (past.target == edge.source)], past[past.time + 5 < edge.time]
        senders = past[past.target == edge.target]
        latest = senders.source[senders.time == senders.time.max()]
        contacts = [*past.target[past.source == edge.source], *past.source[past.target == edge.source]]
        wanted = {
            "count(target.in_edges[common neighbors])": senders.source.isin(contacts).sum(),
            "mean(all.label = 1, last 10)": known.bad[known.time >= known.time.nlargest(10).min()].mean(),
            "amount": edge.amount,
            "count(source.out_edges)": (past.source == edge.source).sum(),
            "count(pair)": ((past.source == edge.source) & (past.target == edge.target)).sum(),
            "mean(reverse_pair.amount)": back.amount.mean(),
            "mean(target.in_edges.label = 1)": known.bad[known.target == edge.target].mean(),
            "last(target.in_neighbors: count(out_edges))": latest.map(past.source.value_counts()).mean(),
        }
        np.testing.assert_allclose(features.loc[number, list(wanted)].astype(float), list(wanted.values()), atol=1e-4)


def test_without_times_no_label_reaches_its_own_features_nor_a_held_out_one_any():
    random = np.random.default_rng(0)
    ends, labels = random.integers(150, size=(2, 900)), random.integers(2, size=150)
    splits = {"train": np.arange(90), "valid": np.arange(90, 120), "test": np.arange(120, 150)}

    def features(flipped):
        own = np.where(np.isin(np.arange(150), flipped), 1 - labels, labels)
        graph = gm.from_arrays(*ends, labels=own, splits=splits, undirected=True)
        return gm.graph_features(graph).to_pandas().drop(columns="label")

    before, after = features([]), features([7])
    assert "mean(neighbors: mean(neighbors.label = 1))" in before
    pd.testing.assert_series_equal(before.loc[7], after.loc[7])
    assert not before.equals(after)
    pd.testing.assert_frame_equal(before, features(np.arange(90, 150)))


def test_columns_as_of_today_are_left_out_and_named_and_others_stay(cli, tmp_path):
    tables, random = shop(), np.random.default_rng(0)
    orders, customers = tables["orders"].groupby("customer_id"), tables["customers"].set_index("customer_id")
    spent = tables["lines"].merge(tables["orders"]).groupby("customer_id").price.sum()
    future = {  # Their names give nothing away.
        "a": orders.placed.max(),
        "b": spent * random.uniform(1.0, 1.2, len(spent)),
        "c": days(day(360) - orders.placed.max()),
        "d": (orders.placed.max() > day(300)).map({True: "in", False: "out"}),
        "e": orders.size(),
        "f": day(360 - random.integers(20, size=len(customers))),
        "last_login": customers.joined + pd.to_timedelta(random.integers(9, size=len(customers)), "D"),
    }
    past = {"first_order": orders.placed.min(), "born": day(-random.integers(7000, 20_000, len(customers)))}
    past["welcome_total"] = tables["orders"].sort_values("placed").groupby("customer_id").total.first()
    store = store_of(tables | {"customers": customers.assign(**future, **past).reset_index()}, tmp_path)
    question = "--for", "customers", "--target", "count(*) = 0", "--over", "orders", "--window", "30d"
    outcome = cli(
        "features", store, *question, "-o", tmp_path / "all.parquet", "--keep-column", "customers.e", "--json"
    )
    warned = {line.split()[1] for line in outcome.stderr.splitlines() if "is left out" in line}
    assert warned == {f"customers.{name}" for name in future.keys() - {"e"}}
    assert {"e", "age(first_order)", "age(born)", "welcome_total"} <= set(outcome.json["columns"])
    assert not {"age(a)", "b", "c", "d"} & set(outcome.json["columns"])
