"""The schema that import proposes for a folder, a SQLite file or a DuckDB file; and the invented shop."""

import shutil
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pytest
import yaml

from graphmill.ingest.database.synthetic import shop_tables
from graphmill.store.database import database_of
from tests.ingest.test_databases import csv, days

SCRIPT = '''
CREATE TABLE "my ""people""" (pk INTEGER PRIMARY KEY, joined DATE, score DOUBLE, photo BLOB);
CREATE TABLE "a:b" (n INTEGER, "who; --" INTEGER, "select" INTEGER REFERENCES "my ""people""" (pk), at_ TIMESTAMP);
CREATE TABLE nothing_yet (n INTEGER);
CREATE VIEW everyone AS SELECT * FROM "my ""people""";
CREATE INDEX covering ON "a:b" ("select");
INSERT INTO "my ""people""" VALUES (7, '2024-01-01', 0.1, NULL), (8, '2024-01-02', NULL, NULL);
INSERT INTO "a:b" VALUES (1, 5, 8, '2024-02-01 10:00:00'), (2, 6, NULL, '2024-02-02 10:00:00'), (3, 6, 7, NULL);
'''


@pytest.fixture
def proposed(imported, write, tmp_path):
    """Import a folder of these tables, and return what was proposed for each, but for its file."""

    def run(**tables):
        for name, columns in tables.items():
            write(f"tables/{name}.csv", csv(**columns))
        run.graph = imported("--from", tmp_path / "tables")
        document = yaml.safe_load((tmp_path / imported.summary["schema"]).read_text())
        run.notices = imported.notices
        assert imported("--from", imported.summary["schema"]).digest == run.graph.digest
        return {name: {k: v for k, v in keys.items() if k != "file"} for name, keys in document["tables"].items()}

    return run


def dates(count, start="2024-01-01"):
    return (np.datetime64(start) + np.arange(count)).tolist()


def test_references_are_found_by_names_and_by_values(proposed):
    rows, cycle = range(60), [row % 20 + 1 for row in range(60)]
    found = proposed(
        users={
            "id": range(1, 21),
            "manager_id": ["", *range(1, 20)],
            "orders": range(1, 21),
            "last_order_id": range(20),
        },
        categories={"id": range(1, 21), "size": range(20)},
        items={"sku": [f"K{row}" for row in range(20)], "categoryId": range(1, 21), "a": [1] * 20},
        profiles={"user_id": range(1, 11), "age": range(1, 11)},
        orders={
            "order_id": rows,
            "order_number": rows,
            "buyer": cycle,
            "billing_user_id": cycle,
            "bought": [f"K{row % 15}" for row in rows],
            "quantity": cycle,
            "number": cycle,
            "status_id": [row % 3 + 1 for row in rows],
        },
    )
    assert found == {
        "categories": {"id": "id"},
        "items": {"id": "sku", "references": {"categoryId": "categories"}},
        "orders": {"id": "order_id", "references": {"buyer": "users", "billing_user_id": "users", "bought": "items"}},
        "profiles": {"references": {"user_id": "users"}},
        "users": {"id": "id", "references": {"manager_id": "users"}, "ignore": ["last_order_id"]},
    }


def test_the_time_is_a_creation_time_and_what_was_passed_over_is_said(proposed):
    ids, early, late = range(1, 21), dates(20), dates(20, "2025-01-01")
    seconds = [1_710_000_000 + 86400 * row for row in ids]
    found = proposed(
        customers={"id": ids, "birth_date": dates(20, "1980-01-01"), "last_order": late, "upgraded": late},
        orders={"id": ids, "customer_id": ids, "updated_at": early, "shipped": early, "created_at": early},
        parcels={"order_id": ids, "arrived": late, "packed": early, "loaded_at": early},
        clicks={"customer_id": ids, "ts": seconds, "last_seen": [1000 * second for second in seconds]},
    )
    times = {name: keys.get("time") for name, keys in found.items()}
    assert times == {"customers": None, "orders": "created_at", "parcels": "packed", "clicks": "ts"}
    assert days(proposed.graph, "clicks")[0] == "2024-03-10"
    clicks = proposed.graph.node_sets["clicks"].columns
    assert clicks["column:last_seen"].tolist() == clicks["time"].tolist()
    for name, reason in ("birth_date", "it is a birth"), ("last_order", "it changes"), ("upgraded", "it comes after"):
        assert f"{name!r} is passed over as the time: {reason}" in proposed.notices


def test_numbered_files_and_folders_of_parts_are_tables(proposed, write):
    write("tables/visits/part-0.parquet", {"user_id": [1]})
    write("tables/visits/part-1.parquet", {"user_id": [2]})
    write("tables/notes/todo.csv", "a,b\n1,2\n")
    write("tables/README.md", "About")
    found = proposed(users={"id": [1, 2]}, orders_2023={"user_id": [1, 1]}, orders_2024={"user_id": [2]})
    assert found["orders"] == found["visits"] == {"references": {"user_id": "users"}}
    assert {name: nodes.count for name, nodes in proposed.graph.node_sets.items()} == {
        "orders": 3,
        "users": 2,
        "visits": 2,
    }


def test_an_edited_schema_is_never_replaced(proposed, imported, tmp_path):
    proposed(users={"id": [1, 2]}, orders={"user_id": [1, 1]})
    imported("--from", tmp_path / "tables")
    assert [file.name for file in tmp_path.glob("*.yaml")] == ["store.schema.yaml"]
    (tmp_path / "store.schema.yaml").write_text("mine")
    imported("--from", tmp_path / "tables")
    assert (tmp_path / "store.schema.yaml").read_text() == "mine"
    assert imported.summary["schema"].endswith("store.schema-2.yaml")
    assert sorted(file.name for file in (tmp_path / "tables").iterdir()) == ["orders.csv", "users.csv"]


@pytest.mark.parametrize("names", [("nodes", "edges"), ("part-0", "part-1")])
def test_a_graphs_tables_and_one_tables_parts_are_no_database(refused, write, tmp_path, names):
    for name in names:
        write(f"tables/{name}.csv", "a,b\n1,2\n")
    assert "use --edges and --nodes" in refused("--from", tmp_path / "tables")


@pytest.mark.parametrize("engine", ["sqlite", "duckdb"])
def test_a_database_file_is_read_by_its_declared_keys_and_not_changed(imported, refused, write, tmp_path, engine):
    file = tmp_path / "shop #1?.db"
    with closing(sqlite3.connect(file)) if engine == "sqlite" else duckdb.connect(tmp_path / "plain.db") as connection:
        (connection.executescript if engine == "sqlite" else connection.execute)(SCRIPT)
    if engine == "duckdb":
        file = (tmp_path / "plain.db").rename(tmp_path / "shop #1.db")
    before = file.read_bytes()
    graph = imported("--from", file)
    tables = database_of(graph)
    assert list(tables) == ["a_b", 'my "people"']
    assert (tables["a_b"].references, tables["a_b"].time) == ({"select": 'my "people"'}, "at_")
    assert (tables['my "people"'].id, tables['my "people"'].columns) == ("pk", {"score": "number"})
    assert graph.node_sets["a_b"].columns["reference:select"].tolist() == [1, -1, 0]
    assert graph.node_sets["a_b"].columns["column:who; --"].tolist() == [5, 6, 6]
    np.testing.assert_equal(graph.node_sets['my "people"'].columns["column:score"], [0.1, np.nan])
    assert days(graph, "a_b") == ["2024-02-01", "2024-02-02", "2024-01-01"]
    assert imported("--from", imported.summary["schema"]).digest == graph.digest
    assert file.read_bytes() == before
    assert "has no table 'everyone'" in refused("--from", write("s.json", {"tables": {"everyone": file.name}}))
    assert "cannot be read" in refused("--from", write("cut.db", before[:200]))


def test_sqlites_rows_keep_one_order_and_its_columns_any_types(imported, tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript("""
            CREATE TABLE t (id TEXT PRIMARY KEY, n, other TEXT UNIQUE) WITHOUT ROWID;
            CREATE TABLE u (t_other REFERENCES t (other));
            INSERT INTO t VALUES ('a', 1, 'z'), ('b', '2.5', 'y'), ('c', 3.0, 'x');
            INSERT INTO u VALUES ('x');
        """)
    graph = imported("--from", tmp_path / "a.db")
    assert graph.node_sets["t"].ids.tolist() == ["z", "y", "x"]
    assert graph.node_sets["t"].columns["column:n"].tolist() == [1, 2.5, 3]
    assert graph.node_sets["u"].columns["reference:t_other"].tolist() == [2]


def test_the_proposal_for_formula_1_is_its_schema(imported, shared, tmp_path):
    folder = shared / "data" / "relational" / "f1"
    (tmp_path / "f1").mkdir()
    for file in folder.glob("*.csv.gz"):
        shutil.copyfile(file, tmp_path / "f1" / file.name)
    assert imported("--from", tmp_path / "f1").digest == imported("--from", folder / "schema.yaml").digest


def test_the_shop_imports_as_it_is_and_replaces_only_itself(cli, imported, tmp_path):
    command = "generate", tmp_path / "shop", "--like", "shop", "--scale", 0.05
    rows = cli(*command, "--json").json["rows"]
    graph = imported("--from", tmp_path / "shop")
    assert {name: nodes.count for name, nodes in graph.node_sets.items()} == rows
    tables = database_of(graph)
    assert sum(len(table.references) for table in tables.values()) == 6
    assert (tables["customers"].unused, tables["reviews"].columns["text"]) == (["email", "name"], "text")
    assert imported.summary["blank_references"] == imported.summary["dangling_references"] == 0
    assert "--force" in cli(*command).error
    assert cli(*command, "--force").status == 0
    assert imported("--from", tmp_path / "shop").digest == graph.digest
    (tmp_path / "shop" / "orders.csv").write_text("mine\n")
    assert "did not write it" in cli(*command, "--force").error


def test_the_shops_customers_leave_after_late_deliveries_and_bad_reviews():
    tables = {name: table.to_pandas() for name, table in shop_tables(0.5, 0).items()}
    orders = tables["orders"].merge(tables["deliveries"])
    last = tables["orders"].groupby("customer_id").placed.max()
    orders = orders.assign(left=orders.placed == orders.customer_id.map(last)).query("placed < '2025-09-01'")
    assert orders.left[orders.days_late > 0].mean() > 3 * orders.left[orders.days_late == 0].mean()
    assert orders.left[orders.category == "electronics"].mean() > 2 * orders.left[orders.category == "groceries"].mean()
    reviews = tables["reviews"].query("written < '2025-09-01'")
    left, broken = reviews.written > reviews.customer_id.map(last), reviews.text.str.contains("broken")
    assert left[broken].mean() > 3 * left[~broken].mean()


def test_times_that_are_no_dates(proposed):
    events = {"user_id": [1, 2, 1], "created_at": [45359, 45360, 45361]}
    assert proposed(users={"id": [1, 2]}, events=events)["events"]["time"] == "created_at"
    assert "time" not in proposed(users={"id": [1, 2], "joined": dates(2)})["events"]
    assert "'created_at' is passed over as the time: it holds no dates" in proposed.notices


def test_ids_with_wide_gaps_are_found_by_their_values_alone(proposed):
    numbers = list(range(500_000, 530_000, 1000))
    found = proposed(accounts={"acct": numbers}, transfers={"amount": [7] * 30, "a": numbers, "b": numbers[:15] * 2})
    assert found == {"accounts": {"id": "acct"}, "transfers": {"references": {"a": "accounts", "b": "accounts"}}}
