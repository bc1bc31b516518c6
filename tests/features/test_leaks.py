"""Ways by which the future, or an example's own label, could reach it."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from tests.databases import day, store_of

CLAIMS = {"people": {"id": "id"}, "claims": {"time": "time", "references": {"person": "people"}}}
NEXT_CLAIM = {"table": "people", "target": "count(*) > 0", "over": "claims", "window": "30d"}


def test_a_column_that_says_whether_there_will_be_any_row_is_left_out(tmp_path):
    random = np.random.default_rng(0)
    risky = random.random(600) < 0.4
    claimed = np.where(risky, random.random(600) < 0.8, random.random(600) < 0.1)
    claims = pd.DataFrame({"person": np.flatnonzero(claimed), "time": day(random.integers(360, size=claimed.sum()))})
    future = {"a": claimed, "b": claimed * random.gamma(2, 5, 600), "has_claim": claimed ^ (random.random(600) < 0.05)}
    people = pd.DataFrame({"id": range(600), "risky": risky, **future})
    store = store_of({"people": people, "claims": claims}, tmp_path, CLAIMS)
    assert set(gm.graph_features(store, **NEXT_CLAIM).column_names) & {"risky", *future} == {"risky"}


def test_a_total_of_a_table_with_few_rows_is_left_out(tmp_path):
    random = np.random.default_rng(0)
    claims = pd.DataFrame({"person": random.integers(20, size=900), "time": day(random.integers(360, size=900))})
    people = pd.DataFrame({"id": range(20), "a": np.bincount(claims.person), "count": random.random(20)})
    store = store_of({"people": people, "claims": claims}, tmp_path, CLAIMS)
    assert set(gm.graph_features(store, **NEXT_CLAIM).column_names) & {"a", "count"} == {"count"}


def test_a_reference_to_a_later_row_is_as_a_blank_one(tmp_path):
    random = np.random.default_rng(0)
    days = random.integers(100, size=600)
    payments = pd.DataFrame(
        {"account": random.integers(5, size=600), "time": day(days), "bad": random.integers(2, size=600)}
    )
    payments["dispute"] = pd.Series(days // 20).where(payments.bad == 1).astype("Int64")
    tables = {
        "accounts": pd.DataFrame({"id": range(5)}),
        "disputes": pd.DataFrame({"id": range(5), "time": day(20 * np.arange(5) + 15)}),
        "payments": payments,
    }
    keys = {"accounts": {"id": "id"}, "disputes": {"id": "id", "time": "time"}}
    keys["payments"] = {"time": "time", "label": "bad", "references": {"account": "accounts", "dispute": "disputes"}}
    counts = gm.graph_features(store_of(tables, tmp_path, keys))["count(payments[same account, dispute])"].to_numpy()
    assert (np.isnan(counts) == ((payments.bad == 0) | (days % 20 < 15))).all()


@pytest.mark.parametrize(("step", "least", "most"), [(7, 60, 70), (60, 60, 60)])
def test_the_labels_of_a_file_do_not_look_into_the_next_split(tmp_path, step, least, most):
    claims = pd.DataFrame({"person": np.arange(721) % 10, "time": day(np.arange(721))})
    store = store_of({"people": pd.DataFrame({"id": range(10)}), "claims": claims}, tmp_path, CLAIMS)
    rows = [(person, day(at), (person + at) % 2) for person in range(10) for at in range(657, 0, -step)]
    pd.DataFrame(rows, columns=["id", "time", "label"]).to_csv(path := tmp_path / "examples.csv", index=False)
    times = gm.graph_features(store, table="people", examples=path).to_pandas().groupby("split").time
    for first, second in ("train", "valid"), ("valid", "test"):
        assert least <= (times.min()[second] - times.max()[first]).days <= most


def test_an_undirected_edge_that_is_listed_each_way_does_not_read_its_own_label(cli, tmp_path):
    random = np.random.default_rng(0)
    edges = pd.DataFrame(random.integers(60, size=(400, 2)), columns=["source", "target"]).query("source < target")
    edges = edges.drop_duplicates().assign(bad=lambda rows: random.integers(2, size=len(rows)))
    both = pd.concat([edges, edges.rename(columns={"source": "target", "target": "source"})])
    both.to_csv(tmp_path / "edges.csv", index=False)
    cli("import", tmp_path / "store", "--edges", tmp_path / "edges.csv", "--edge-label", "bad", "--undirected")
    features = gm.graph_features(tmp_path / "store").to_pandas().set_index("id").sort_index()
    assert features.split[: len(edges)].tolist() == features.split[len(edges) :].tolist()
    assert features.filter(regex=r"pair\.label").isna().all(axis=None)


def test_a_summary_is_left_out_wherever_it_is_kept(cli, tmp_path):
    random = np.random.default_rng(0)
    claims = pd.DataFrame({"person": random.integers(200, size=1200), "time": day(random.integers(360, size=1200))})
    claims["kind"], claims["plan"] = random.choice([*"xyz"], 1200), random.integers(3, size=200)[claims.person]
    counts = np.bincount(claims.person, minlength=200)
    tables = {
        "people": pd.DataFrame({"id": range(200), "a": np.bincount(claims.person, claims.kind == "x", 200)}),
        "claims": claims.assign(b=counts[claims.person]),
        "stats": pd.DataFrame({"person": range(200), "c": counts, "height": random.random(200)}),
    }
    store = store_of(tables, tmp_path, CLAIMS | {"stats": {"references": {"person": "people"}}})
    question = "--for", "people", "--target", "count(*) > 0", "--over", "claims", "--window", "30d"
    lines = cli("features", store, *question, "-o", tmp_path / "features.parquet").stderr.splitlines()
    assert {line.split()[1] for line in lines if "is left out" in line} == {"people.a", "claims.b", "stats.c"}


def test_a_cause_of_the_rows_stays_though_more_of_them_tell_it_better(tmp_path):
    random = np.random.default_rng(0)
    income, owners = random.lognormal(3, 1, 1000), random.integers(1000, size=5000)
    claims = pd.DataFrame({"person": owners, "time": day(random.integers(360, size=5000))})
    claims["amount"] = income[owners] * random.lognormal(0, 0.4, 5000)
    people = pd.DataFrame(
        {"id": range(1000), "income": income, "a": claims.groupby("person").amount.mean().reindex(range(1000))}
    )
    store = store_of({"people": people, "claims": claims}, tmp_path, CLAIMS)
    assert set(gm.graph_features(store, **NEXT_CLAIM).column_names) & {"income", "a"} == {"income"}
