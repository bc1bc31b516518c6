"""A run on a store that differs from its own, and on tables in memory."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features.tables import Tables
from graphmill.questions.base import Question
from graphmill.questions.staleness import present
from graphmill.sources.durations import format_time
from graphmill.sources.examples import Subject
from tests.databases import CHURN, KEYS, shop, store_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory, no_deadline):
    folder, tables = tmp_path_factory.mktemp("trained"), shop(customers=80)
    return tables, gm.train(store_of(tables, folder), folder / "run", **CHURN, model=["trees"], budget="4s")


def test_rows_that_are_dated_ahead_do_not_move_the_time_of_predictions(trained, tmp_path):
    tables, run = trained
    dues = tables["orders"][["customer_id"]].assign(due=tables["orders"].placed + pd.Timedelta(days=60))
    keys = KEYS | {"dues": {"time": "due", "references": {"customer_id": "customers"}}}
    store = store_of(tables | {"dues": dues}, tmp_path, keys)
    assert run.predict(store=store) == run.predict()
    from_file = Question(Subject("node", "customers"), "examples")
    assert format_time(present(Tables(gm.open(store)), from_file), True) == str(tables["orders"].placed.max().date())


def test_a_column_that_import_takes_for_another_kind_is_read_as_the_run_did(trained, tmp_path):
    tables, run = trained
    kinds = ["a", *(f"new{number}" for number in range(19))]  # They look like identifiers.
    changed = {"products": tables["products"].assign(kind=kinds), "orders": tables["orders"].assign(total=None)}
    declared = {"products": {"id": "sku", "columns": {"kind": "category"}}}
    declared["orders"] = KEYS["orders"] | {"columns": {"total": "number"}}
    found, wanted = (
        gm.graph_features(run["run"], store=store_of(tables | changed, tmp_path / name, keys)).to_pandas()
        for name, keys in (("guessed", KEYS), ("declared", KEYS | declared))
    )
    pd.testing.assert_frame_equal(found, wanted)
    assert np.isnan(found["mean(orders.total)"]).all()
    assert found["mean(orders.lines.products.kind = a)"].max() > 0


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"customers": {"id": "customer_id", "time": "joined"}}, "'customers' has no reference 'region_id'"),
        ({"lines": {"references": {"sku": "products"}}}, "'lines' has no reference 'order_id'"),
        ({"orders": {"id": "order_id", "references": {"customer_id": "customers"}}}, "'orders' has no times"),
    ],
)
def test_a_store_that_lacks_a_reference_or_a_time_is_refused(trained, tmp_path, changed, cause):
    with pytest.raises(gm.InputError, match=cause):
        trained[1].predict(store=store_of(trained[0], tmp_path, KEYS | changed))


def test_tables_in_memory_stand_for_files_and_stores(trained, tmp_path):
    _, run = trained
    store, path = f"{run['run']}/../store", f"{run['run']}/data/examples.parquet"
    frame, flags = pd.read_parquet(path), {"table": "customers", "model": ["trees"], "budget": "4s"}
    assert run.predict(examples=frame, store=gm.open(store)) == run.predict(examples=path)
    assert run.evaluate(examples=frame)["test_auc"] == pytest.approx(run["test_auc"])
    found = gm.train(store, tmp_path / "frame", examples=frame, window=pd.Timedelta(days=30), **flags)
    wanted = gm.train(store, tmp_path / "file", examples=path, window="30d", **flags)
    assert found.predict() == wanted.predict()
    with pytest.raises(gm.InputError, match=r"^the table of examples.*'nobody'"):
        run.predict(examples=frame.assign(id="nobody"))


def test_a_store_without_labels_gets_the_earlier_ones_from_the_run(tmp_path, no_deadline):
    tables, random = shop(customers=60), np.random.default_rng(0)
    orders = tables["orders"]
    bad = np.where(random.random(60) < 0.3, 0.9, 0.1)[orders.customer_id.str[1:].astype(int)]
    labelled = tables | {"orders": orders.assign(fraud=(random.random(len(orders)) < bad) * 1)}
    store = store_of(labelled, tmp_path / "old", KEYS | {"orders": KEYS["orders"] | {"label": "fraud"}})
    run = gm.train(store, tmp_path / "run", model=["trees"], budget="4s")
    assert "label" in run.explain()["columns"][0]["column"]
    assert run.predict(store=store_of(tables, tmp_path / "new")) == run.predict()
