"""Examples that `--target` makes, against SQL of our own, and those of a user's file."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features.tables import Tables
from graphmill.questions.asking import ask
from graphmill.questions.files import example_columns
from graphmill.questions.staleness import fit_gaps
from graphmill.settings.auto import QuestionFlags
from tests.databases import CHURN, KEYS, day, shop, store_of, until


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    tables = shop(customers=80)
    return tables, store_of(tables, tmp_path_factory.mktemp("database"))


def examples(store, most=10**6, **flags):
    question, made = ask(Tables(graph := gm.open(store)), QuestionFlags(**flags), 0, most)
    columns = example_columns(graph, question.subject, made, question.dated)
    return pd.DataFrame({name: column.to_pandas() for name, column in columns.items()})


@pytest.mark.parametrize(
    ("target", "over", "active", "theirs"),
    [
        ("count(*) = 0", "orders", "90d", "count(o.placed) = 0"),
        ("SUM(Total)", "orders", None, "coalesce(sum(total), 0)"),
        ("avg(orders.total) FILTER (channel = 'web')", "orders", None, "avg(total) FILTER (channel = 'web')"),
        ("max(channel) -- a class", "orders", "60d", "max(channel)"),
        ("count(DISTINCT sku) + sum(price)", "lines", None, "count(DISTINCT sku) + coalesce(sum(price), 0)"),
    ],
)
def test_labels_are_those_of_an_independent_query(database, target, over, active, theirs):
    tables, store = database
    made = examples(store, table="customers", target=target, over=over, window="30d", active=active)
    connection = duckdb.connect()
    connection.register("o", tables["orders"] if over == "orders" else tables["lines"].merge(tables["orders"]))
    connection.register("customers", tables["customers"])
    connection.register("dates", made[["time"]].drop_duplicates())
    recent = (
        f"FROM o p WHERE p.customer_id = c.customer_id AND p.placed <= time AND p.placed > time - INTERVAL '{active}'"
    )
    wanted = connection.sql(
        f"""SELECT c.customer_id AS id, time, {theirs} AS label FROM customers c JOIN dates ON joined <= time
        LEFT JOIN o ON o.customer_id = c.customer_id AND placed > time AND placed <= time + INTERVAL 30 DAY
        WHERE {f"EXISTS ({recent})" if active else "true"} GROUP BY ALL HAVING label IS NOT NULL ORDER BY 1, 2"""
    ).df()
    found = made.drop(columns="split").sort_values(["id", "time"], ignore_index=True)
    pd.testing.assert_frame_equal(found, wanted, check_dtype=False, rtol=1e-5)


@pytest.mark.parametrize("window", [7, 30, 84])
def test_no_window_reaches_into_the_next_split_or_past_the_end(database, window):
    tables, store = database
    times = examples(store, **CHURN | {"window": f"{window}d"}).groupby("split").time
    length = pd.Timedelta(days=window)
    assert times.max()["train"] + length <= times.min()["valid"]
    assert times.max()["valid"] + length <= times.min()["test"]
    assert times.max()["test"] + length == tables["orders"].placed.max()


def test_a_stray_future_row_does_not_make_everyone_leave(database, tmp_path):
    tables, store = database
    stray = tables["orders"].tail(1).assign(order_id=10**6, placed=day(14_000))
    other = store_of(tables | {"orders": pd.concat([tables["orders"], stray])}, tmp_path)
    pd.testing.assert_frame_equal(examples(other, **CHURN), examples(store, **CHURN))


def test_many_examples_are_those_of_a_sample_of_the_entities(database):
    whole, some = (examples(database[1], most, **CHURN).drop(columns="split") for most in (10**6, 200))
    assert 100 < len(some) < 300
    whole, some = whole[whole.id.isin(some.id) & whole.time.isin(some.time)], some[some.time.isin(whole.time)]
    assert whole.values.tolist() == some.values.tolist()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"target": "total"}, "is no aggregate"),
        ({"target": "sum(totl)"}, "totl"),
        ({"target": "count(*) FROM orders"}, "more than one expression"),
        ({"target": "count(*); SELECT 1"}, "more than one expression"),
        ({"target": "count(*), 2"}, "more than one expression"),
        ({"target": "(SELECT count(*) FROM 'orders.parquet')"}, "no subquery"),
        ({"target": "count(* = 0"}, "syntax error"),
        ({"target": "max(placed)"}, "gives timestamp"),
        ({"target": "1+" * 6000 + "1"}, "the limit is 10,000"),
        ({"over": "products"}, "is no table that refers to customers"),
        ({"window": "30"}, "is no length of time"),
        ({"window": "1M"}, "is no length of time"),
        ({"window": "200d"}, "Give a shorter window"),
        ({"window": None}, "needs --over TABLE"),
        ({"table": "customer"}, "Did you mean 'customers'"),
    ],
)
def test_a_question_that_cannot_be_asked_says_why(database, flags, cause):
    with pytest.raises(gm.InputError, match=cause):
        examples(database[1], **CHURN | flags)


def test_a_file_as_people_save_it_gives_the_clean_examples(database, tmp_path):
    rows = examples(database[1], **CHURN).assign(label=lambda rows: np.where(rows.label, "gone", "stays"))
    rows.to_csv(tmp_path / "clean.csv", index=False)
    saved = rows.assign(time=rows.time.dt.strftime("%d %b %Y"), split=rows.split.str.upper())
    saved.set_axis(["Customer ID", "Snapshot", "Churn", "Split"], axis=1).iloc[:, ::-1].to_csv(
        tmp_path / "saved.csv", sep=";"
    )
    for name in "clean.csv", "saved.csv":
        pd.testing.assert_frame_equal(examples(database[1], table="customers", examples=str(tmp_path / name)), rows)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,time,label\nc1,2024-05-01,1\nnobody,2024-05-01,0\n", "line 3.*no customers has the id 'nobody'"),
        ("id,time,label\nc1,2024-05-01,1\nc2,,0\n", "line 3.*the time is missing"),
        ("id,time,label\nc1,12,1\nc2,13,0\n", "the store's times are dates"),
        ("id,time,label\nc1,2024-05-01,1\nc1,2024-05-01,0\n", "'c1' at 2024-05-01 twice"),
        ("id,week,label\nc1,12,1\nc2,13,0\n", "has no column `time`, and column 'week'"),
        ("id,time\nc1,2024-05-01\n", "has no column of labels"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place(database, tmp_path, text, cause):
    (path := tmp_path / "examples.csv").write_text(text)
    with pytest.raises(gm.InputError, match=cause):
        examples(database[1], table="customers", examples=str(path))


def test_a_target_may_read_the_label_of_its_table(database, tmp_path):
    tables = database[0] | {"orders": database[0]["orders"].assign(Fraud=lambda rows: (rows.total > 60) * 1)}
    store = store_of(tables, tmp_path, KEYS | {"orders": KEYS["orders"] | {"label": "Fraud"}})
    found, wanted = (examples(store, **CHURN | {"target": sql}) for sql in ("sum(fraud)", "count_if(total > 60)"))
    pd.testing.assert_frame_equal(found, wanted)


def test_a_picked_id_is_a_class_and_the_kind_of_a_target_may_be_given(database):
    def classes(**flags):
        return ask(Tables(gm.open(database[1])), QuestionFlags(**CHURN | flags), 0, 10**6)[1].classes

    assert classes(target="mode(sku)", over="lines") == list(range(20))
    assert classes(target="least(count(*), 2)") == classes(label_kind="numbers") == []
    assert classes(target="least(count(*), 2)", label_kind="classes") == [0, 1, 2]


def test_examples_after_a_frozen_database_make_the_others_as_stale(database, tmp_path):
    tables, store = database
    rows = examples(store, **CHURN).drop(columns="split")
    split = np.select([rows.time < day(190), rows.time < day(260)], ["train", "valid"], "test")
    rows.assign(split=split).to_csv(path := tmp_path / "examples.csv")
    frozen = Tables(gm.open(store_of(until(tables, day(260)), tmp_path)))
    question, made = ask(frozen, QuestionFlags(table="customers", examples=str(path)), 0, 10**6)
    seen, splits = fit_gaps(frozen, question, made.examples, made.splits), made.splits
    np.testing.assert_array_equal(seen.times + seen.lags, made.examples.times)
    assert seen.lags[splits["train"]].mean() == pytest.approx(seen.lags[splits["test"]].mean(), rel=0.3)
    assert np.ptp(seen.times[splits["valid"]]) == 0
    assert seen.times[splits["valid"]].min() >= made.examples.times[splits["train"]].max()
