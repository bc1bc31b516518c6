"""A database's tables, references, times and columns in a store."""

import json
import resource
import sys
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.ingest.database.references import Reference
from graphmill.ingest.database.terms import bucket_of, hashed_terms, words_of
from graphmill.ingest.database.times import inherit_times
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.fields import Cycles, Terms, TextEmbedding
from graphmill.ingest.recoding import refit_encodings, with_encodings
from graphmill.ingest.workspace import Workspace
from graphmill.store import SparseMatrix
from graphmill.store.database import database_of, reference_edges
from graphmill.store.edge_types import reverse_name

CUSTOMERS = "id,joined\n1,2024-01-01\n2,2024-02-01\n3,\n"
ORDERS = {"id": "id", "time": "placed", "references": {"customer": "customers"}}


@pytest.fixture
def schema(write):
    """Each keyword is a table: its CSV text or its columns for Parquet, with or without its keys."""

    def save(**tables):
        entries = {}
        for name, table in tables.items():
            content, keys = table if isinstance(table, tuple) else (table, {})
            entries[name] = {"file": write(f"{name}.{'csv' if isinstance(content, str) else 'parquet'}", content).name}
            entries[name] |= keys
        return "--from", write("schema.json", {"tables": entries})

    return save


def csv(**columns):
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def days(graph, table):
    return np.datetime_as_string(graph.node_sets[table].columns["time"], "D").tolist()


def sources(graph, name):
    edges = graph.edge_sets[name]
    return [some.tolist() for some in np.split(edges.sources, edges.offsets[1:-1])]


def features(graph, table):
    found = graph.node_sets[table].columns["feat"]
    return found.dense() if isinstance(found, SparseMatrix) else found


def test_references_are_edges_in_order_of_time_and_unmatched_ones_are_counted(imported, schema):
    orders = "id,customer,placed\na,2,2024-05-01\nb,,2024-03-01\nc,2,2024-04-01\nd,9,2024-04-01\ne,2,2024-04-01\n"
    graph = imported(*schema(customers=(CUSTOMERS, {"id": "id"}), orders=(orders + "f,NULL,2024-04-02\n", ORDERS)))
    name = reference_edges("orders", "customer", "customers")
    assert graph.node_sets["orders"].columns["reference:customer"].tolist() == [1, -1, 1, -1, 1, -1]
    assert sources(graph, name) == [[], [2, 4, 0], []]
    assert sources(graph, reverse_name(name, "orders", "customers")) == [[1], [], [1], [], [1], []]
    assert not any(edges.columns for edges in graph.edge_sets.values())
    assert (imported.summary["blank_references"], imported.summary["dangling_references"]) == (2, 1)
    assert "'9' at " in imported.notices
    assert "orders.csv, line 5" in imported.notices
    assert graph.node_sets["orders"].ids.tolist() == list("abcdef")
    assert "time" not in graph.node_sets["customers"].columns
    assert "feat" not in graph.node_sets["customers"].columns
    assert imported.summary["format_version"] == 4


@pytest.mark.parametrize(("ids", "references"), [("3 4", "4.0 NaN 3.0"), ("3.0 4.0", "4 NA 3"), ("NA b", "b - NA")])
def test_ids_match_however_whole_numbers_and_gaps_are_spelled(imported, schema, ids, references):
    child = csv(n=range(3), parent=references.split()), {"references": {"parent": "parents"}}
    graph = imported(*schema(parents=(csv(id=ids.split()), {"id": "id"}), children=child))
    assert graph.node_sets["children"].columns["reference:parent"].tolist() == [1, -1, 0]
    assert graph.node_sets["children"].ids is None
    assert (imported.summary["blank_references"], imported.summary["dangling_references"]) == (1, 0)


def test_rows_inherit_times_and_no_event_has_always_been_there(imported, schema):
    orders = "id,customer,placed\n1,1,2024-03-01\n2,2,\n3,3,\n4,3,\n5,1,2024-09-01\n"
    graph = imported(
        *schema(
            customers=(CUSTOMERS, {"id": "id", "time": "joined"}),
            orders=(orders, ORDERS),
            lines=("n,order\n1,1\n2,3\n3,77\n4,\n", {"references": {"order": "orders"}}),
            payments=("order,paid\n4,2024-06-01\n4,2024-05-01\n", {"time": "paid", "references": {"order": "orders"}}),
        )
    )
    assert days(graph, "customers") == ["2024-01-01", "2024-02-01", "NaT"]
    assert days(graph, "orders") == ["2024-03-01", "2024-02-01", "2024-09-01", "2024-05-01", "2024-09-01"]
    assert days(graph, "lines") == ["2024-03-01", "2024-09-01", "2024-09-01", "NaT"]
    assert (imported.summary["blank_times"], imported.summary["unknown_times"]) == (4, 3)
    assert database_of(graph)["lines"].time is None


@given(st.integers(0, 2**32))
def test_inherited_times_are_the_fixed_point_through_any_cycles(seed):
    rng, names, rows = np.random.default_rng(seed), "abcd", 6
    own = {"a": np.where(np.arange(rows) < 3, rng.integers(9, size=rows), np.nan), "b": rng.integers(9, size=rows)}
    pairs = [("a", "a"), *((rng.choice([*"bcd"]).item(), rng.choice([*names]).item()) for _ in range(6))]
    none = np.empty(0, np.int32)
    references = [Reference(one, "x", other, rng.integers(-1, rows, rows), 0, none, "") for one, other in pairs]
    expected = {name: np.array(own.get(name, np.full(rows, np.nan)), float) for name in names}
    for one in references * (len(names) * rows):
        heirs = (one.rows >= 0) & np.isnan(own.get(one.table, np.nan))
        expected[one.table][heirs] = np.fmax(expected[one.table], expected[one.parent][one.rows])[heirs]
    found = inherit_times(own, dict.fromkeys(names, rows), references, Workspace())
    np.testing.assert_equal(found, {name: times for name, times in expected.items() if not np.isnan(times).all()})


def test_a_long_chain_inherits_whole_numbers_exactly(imported, schema):
    count, moment = 20_000, 2**60 + 1
    posts = csv(id=range(count), parent=["", *range(count - 1)], thread=[1] + [""] * (count - 1))
    keys = {"id": "id", "references": {"parent": "posts", "thread": "threads"}}
    graph = imported(*schema(threads=(f"id,at\n1,{moment}\n", {"id": "id", "time": "at"}), posts=(posts, keys)))
    assert set(graph.node_sets["posts"].columns["time"].tolist()) == {moment}


@pytest.mark.parametrize(("first", "kept"), [(0, True), (12, False)])
def test_a_reference_to_each_rows_latest_event_is_left_out(imported, schema, first, kept):
    customers = csv(id=range(12), order=range(first, first + 12)), {"id": "id", "references": {"order": "orders"}}
    orders = csv(id=range(24), customer=[*range(12)] * 2, placed=range(24)), ORDERS
    graph = imported(*schema(customers=customers, orders=orders))
    assert bool(database_of(graph)["customers"].references) == kept
    assert (len(graph.edge_sets), "time" in graph.node_sets["customers"].columns) == (2 + 2 * kept, kept)
    assert ("tells the future" in imported.notices) != kept


def test_kinds_are_guessed_and_cells_are_kept_as_they_were(imported, schema):
    rows = range(120)
    table = csv(
        count=[2**53 + row for row in rows],
        price=["NA", *(row / 4 for row in rows[1:])],
        paid=["", *(("no", "Yes")[row % 2] for row in rows[1:])],
        left=["", "NULL", *(f"{row % 28 + 1}/02/2024" for row in rows[2:])],
        colour=[("red", "", "none")[row % 3] for row in rows],
        zip=[f"0{row % 3}100" for row in rows],
        status_id=[f"{row % 2 + 9}.0" for row in rows],
        note=[f"Box {row} came in good shape" for row in rows],
        first_name=[f"Ann{row % 30}" for row in rows],
        contact=[f"a.b.c{row % 30}@example.com" for row in rows],
        invoice_no=rows,
        token=[f"x{row}" for row in rows],
        place=[f"[{row}.5 1]" for row in rows],
        empty=[""] * 120,
        **{"odd: 'name' ;": [1] * 120},
    )
    graph = imported(*schema(things=table))
    described, cells = database_of(graph)["things"], graph.columns
    kinds = {
        kind: {name for name in described.columns if described.columns[name] == kind} for kind in ("number", "text")
    }
    assert kinds["number"] == {"count", "price", "invoice_no", "odd: 'name' ;"}
    assert kinds["text"] == {"note", "first_name", "contact", "token", "empty"}
    assert set(described.unused) == {"first_name", "contact", "token", "invoice_no", "empty"}
    assert cells["column:count"][:2].tolist() == [2**53, 2**53 + 1]
    np.testing.assert_equal(cells["column:price"][:2], [np.nan, 0.25])
    np.testing.assert_equal(cells["column:paid"][:3], [np.nan, 1, 0])
    assert cells["column:left"][:3].tolist() == [None, None, datetime(2024, 2, 3)]
    assert cells["column:colour"].codes[:3].tolist() == [1, -1, 0]
    assert cells["column:zip"].names.tolist() == ["00100", "01100", "02100"]
    assert cells["column:status_id"].names.tolist() == [10, 9]
    assert cells["column:token"][7] == "x7"
    assert cells["column:place"][2].tolist() == [2.5, 1]
    assert [name for name in cells if name.startswith("terms:")] == ["terms:note"]
    fields = {field.name for field in store_encodings(graph).nodes["things"].fields}
    assert fields == described.columns.keys() - {*described.unused, "left"}

    keys = {"columns": {"token": "category", "price": "text"}, "ignore": ["note"], "time": "left"}
    graph = imported(*schema(things=(table, keys)))
    described = database_of(graph)["things"]
    assert (described.columns["token"], described.columns["price"]) == ("category", "text")
    assert {"token", "note"}.isdisjoint(described.unused)
    assert "column:note" not in graph.columns


def test_typed_columns_keep_their_values_and_gaps(imported, schema):
    table = {
        "id": [Decimal(1), Decimal(2)],
        "cost": [Decimal("1.50"), None],
        "flag": [None, True],
        "seen": pa.array([0, None], pa.timestamp("s", "Asia/Tokyo")),
        "took": pa.array([1500, None], pa.duration("ms")),
        "place": [[1.0, 2.0], None],
        "tags": [["red", "big"], None],
        "photo": [b"\xff", b""],
        "nested": [{"a": 1}, None],
    }
    graph = imported(*schema(things=(table, {"id": "id"})))
    cells = {name.removeprefix("column:"): column for name, column in graph.columns.items() if "column:" in name}
    assert cells.pop("tags").tolist() == ["red, big", ""]
    assert cells.pop("seen").tolist() == [datetime(1970, 1, 1), None]
    nan = np.nan
    np.testing.assert_equal(
        cells, {"cost": [1.5, nan], "flag": [nan, 1], "took": [1.5, nan], "place": [[1, 2], [nan] * 2]}
    )
    assert graph.ids.tolist() == [1, 2]
    assert np.isfinite(features(graph, "things")).all()


def test_late_rows_decide_kinds_and_memory_changes_nothing(imported, schema):
    rng, count = np.random.default_rng(0), 30_000
    parents, times = rng.integers(50, size=count), rng.integers(100, size=count)
    late = ["" if row < count - 40 else f"2024-01-{row % 28 + 1:02}" for row in range(count)]
    table = csv(
        at=times,
        parent=[""] * 25_000 + [f"{parent}.0" for parent in parents[25_000:]],
        other=parents,
        amount=[*range(count - 1), 0.5],
        size=[row % 5 if row < 25_000 else f"XL{row % 9}" for row in range(count)],
        closed=late,
    )
    keys = {"time": "at", "references": {"parent": "parents", "other": "parents"}}
    flags = schema(parents=(csv(id=range(50)), {"id": "id"}), events=(table, keys))
    graph = imported(*flags, "--memory", "8M")
    assert database_of(graph)["events"].columns == {"amount": "number", "closed": "date", "size": "category"}
    assert graph.node_sets["events"].columns["column:amount"][-2:].tolist() == [count - 2, 0.5]
    assert imported.summary["dangling_references"] == 0
    assert graph.edge_sets["events:other:parents"].sources.tolist() == np.lexsort((times, parents)).tolist()
    assert graph.digest == imported(*flags).digest


def test_words_are_hashed_once_each():
    assert words_of("Late, LATE! Cafe\u0301 n°5 日本") == ["late", "café", "n", "5", "日", "本"]
    texts = ["b a b", "", "?!", "Über a"]
    terms = hashed_terms(pa.array(["cut off", *texts])[1:])
    found = [some.tolist() for some in np.split(terms.indices, terms.offsets[1:-1])]
    assert found == [sorted(map(bucket_of, words_of(text))) for text in texts]
    assert (terms.width, set(terms.values)) == (2**20, {1})
    assert bucket_of("late") == 93092  # Stores hold it.


def events(count, later=0):
    """With `later` more rows, of other sizes and kinds."""
    amounts = np.random.default_rng(0).lognormal(3, 2, count).round(2).tolist() + [1e9, ""] * (later // 2)
    rows = range(count + later)
    return {
        "at": [str(np.datetime64("2024-01-01T06") + 24 * row) for row in rows],
        "amount": amounts,
        "age": [20 + row % 50 if row < count else 5000 for row in rows],
        "kind": ["ab"[row % 2] if row < count else "c" for row in rows],
        "note": [f"parcel number {row} was late" for row in rows],
    }


def test_features_have_robust_scales_cycles_and_terms_and_a_new_row_gets_the_same(imported, schema):
    columns = events(300)
    graph = imported(*schema(events=(csv(**columns), {"time": "at"})))
    encoding, table = store_encodings(graph).nodes["events"], features(graph, "events")
    at = {field.name: (start, field) for start, field in encoding.places()}
    assert (at["age"][1].knee, at["note"][1], at["at"][1]) == (None, Terms("note", 64), Cycles("at", 6))
    amounts = table[:, at["amount"][0]]
    assert np.abs(amounts).max() < 5
    assert np.subtract(*np.quantile(amounts, [0.75, 0.25])) > 1
    np.testing.assert_allclose(
        table[0, at["at"][0] :][:6], [0, 1, 0, 1, 1, 0], atol=1e-6
    )  # a Monday in January, at six
    rows = [{name: cells[row] for name, cells in columns.items()} for row in (0, 150)]
    np.testing.assert_allclose(encoding.encode(rows), table[[0, 150]], atol=1e-5)


def test_later_rows_move_no_scale(imported, schema, tmp_path):
    early = imported(*schema(events=(csv(**events(300)), {"time": "at"})))
    early.save(tmp_path / "early")
    flags = schema(events=(csv(**events(300, later=60)), {"time": "at"}))
    whole = imported(*flags)
    refitted = with_encodings(whole, refit_encodings(whole, {"events": np.arange(300)}, {}))
    np.testing.assert_allclose(features(refitted, "events")[:300], features(early, "events"), atol=1e-4)
    fixed = imported(*flags, "--encoding-from", tmp_path / "early")
    np.testing.assert_allclose(features(fixed, "events"), features(refitted, "events"), atol=1e-3)


def test_a_labelled_table_trains_without_the_copies_of_its_label(imported, schema, cli, tmp_path):
    rows = range(200)
    customers = csv(
        id=rows,
        left=[row % 2 for row in rows],
        state=[("here", "gone")[row % 2] for row in rows],
        closed=[f"2024-01-{row % 28 + 1:02}" * (row % 2) for row in rows],
        age=[row % 7 for row in rows],
    )
    orders = csv(customer=[*rows] * 2, total=[row % 2 * 5 + row % 3 for row in rows] * 2)
    references = {"references": {"customer": "customers"}}
    graph = imported(*schema(customers=(customers, {"id": "id", "label": "left"}), orders=(orders, references)))
    assert database_of(graph)["customers"].unused == ["closed", "state"]
    assert [field.name for field in store_encodings(graph).nodes["customers"].fields] == ["age"]
    assert "no features" not in imported.notices
    assert "column:left" not in graph.node_sets["customers"].columns
    flags = "--epochs", 15, "--hidden", 16, "--lr", 0.03, "--json"
    assert cli("gnn", "train", graph.path, "--out", tmp_path / "run", *flags).json["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("orders", "keys", "words"),
    [
        ("id,customer\n1,1\n1,2\n", {"id": "id"}, "orders.csv, line 3, column 'id': the id '1' is repeated"),
        ("id,customer\n1,1\n,2\n", {"id": "id"}, "line 3, column 'id': the id is blank"),
        ("id,c\n1,C1\n2,C2\n", {"references": {"c": "customers"}}, "none of its ids, such as 'C1'"),
        ("id,c\n1,1\n", {"references": {"c": "customer"}}, "'customer' is not a table"),
        ("id,c\n1,1\n", {"references": {"c": "orders"}}, "'orders' has no 'id'"),
        ("id,c\n1,1\n", {"references": {"buyer": "customers"}}, "has no column 'buyer'"),
        ("id,a:b\n1,1\n", {"references": {"a:b": "customers"}}, "'a:b' cannot name edges"),
        ("id,a,rev_a\n1,1,1\n", {"id": "id", "references": {"a": "orders", "rev_a": "orders"}}, "the reverse of"),
        ("id,c\n1,1\n", {"columns": {"c": "categorical"}}, "'categorical' is not a kind"),
        ("id,c\n1,1\n", {"id": "id", "ignore": "id"}, "cannot ignore it"),
        ("id,c\n1,1\n", {"reference": {}}, "'reference' is not a key"),
        ("id,at\n1,5\n", {"time": "at"}, "are dates and"),
        ("id,at\n1,\n", {"time": "at"}, "every time is blank"),
        ("id,at\n1,01/02/2024\n", {"time": "at"}, "may have the day or the month first"),
        (csv(n=range(31), size=[*range(30), "big"]), {}, "line 32, column 'size': 'big' is not a number"),
        ("id,c\n", {}, "has no rows"),
    ],
)
def test_bad_input_is_refused_with_its_place(refused, schema, orders, keys, words):
    assert words in refused(*schema(customers=(CUSTOMERS, {"id": "id", "time": "joined"}), orders=(orders, keys)))


def test_a_tables_own_keys_say_how_it_is_written(imported, schema):
    keys = {"time": "at", "time_format": "%d/%m/%Y", "delimiter": "|", "decimal": "comma"}
    graph = imported(
        *schema(a=("at|cost\n01/02/2024|1.200\n", keys), b=("at\n86400\n", {"time": "at", "time_format": "%s"}))
    )
    assert (days(graph, "a"), days(graph, "b")) == (["2024-02-01"], ["1970-01-02"])
    assert graph.node_sets["a"].columns["column:cost"].tolist() == [1200]


def test_more_columns_than_a_process_may_open_at_first(imported, schema):
    flags = schema(wide=csv(**{f"x{at}": [1, 2] for at in range(80)}))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
        path = imported(*flags).path
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
        assert len(gm.open(path).columns) == 81
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_info_speaks_of_tables(imported, schema, cli):
    orders = "id,customer,placed,total\n1,1,2024-03-01,5\n2,,2024-04-01,6\n"
    graph = imported(*schema(customers=(CUSTOMERS, {"id": "id"}), orders=(orders, ORDERS)))
    text = cli("info", graph.path).stdout
    assert "2 tables, 5 rows, 1 reference," in text
    assert "orders: 2 rows, id id, time placed, from 2024-03-01 to 2024-04-01\n" in text
    assert "customer refers to customers, 1 blank\n    number: total\n" in text
    assert "tables" in json.loads((graph.path / "manifest.json").read_text())["report"]["digest_covers"]


def test_a_text_model_needs_its_extra(refused, schema, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert "graphmill[text]" in refused(*schema(customers=CUSTOMERS), "--text-model", "some-model")


def test_a_sentence_model_embeds_free_text(imported, schema):
    pytest.importorskip("sentence_transformers", reason="needs the extra graphmill[text]")
    model, notes = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["It arrived broken", "Damaged on delivery", "I love tea", ""],
    )
    graph = imported(*schema(reviews=csv(stars=range(4), note=notes)), "--text-model", model)
    vectors, encoding = graph.columns["embedding:note"], store_encodings(graph).nodes["reviews"]
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
    assert np.isnan(vectors[3]).all()
    assert (encoding.fields[0], imported.summary["report"]["text_model"]) == (TextEmbedding("note", 384, model), model)
    np.testing.assert_array_equal(features(graph, "reviews")[:, :384], np.nan_to_num(vectors))
    np.testing.assert_allclose(encoding.encode([{"note": notes[0]}])[0, :384], vectors[0], atol=1e-5)
    assert "terms:note" in graph.columns
