"""What import guesses of labels, ids and ends, and the inputs on which each guess must do nothing."""

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.ingest.column_names import kinds_of
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.sources.ids import IdIndex, match_rows
from graphmill.store import Categories, Text
from tests.ingest.helpers import edges_of, features_of, labels_of, typed_edges_of

EDGE = "from,to\n0,1\n"


def column(values):
    return "id,label\n" + "".join(f"{n},{value}\n" for n, value in enumerate(values))


def kind_of(graph):
    labels = graph.columns["label"]
    return labels.names.tolist() if isinstance(labels, Categories) else "numbers"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("yes no unknown", ["yes", "no", None]),
        ("spam NA ham N/A null", ["spam", None, "ham", None, None]),
        ("yes no -1", ["yes", "no", None]),
        ("0 1 2 -1 Unknown", [0, 1, 2, None, None]),
        ("1.0 0.0 NA", [1, 0, None]),
        ("1.0 2.0 3.0 -1.0", [1, 2, 3, None]),
        ("-1 1 NA", [-1, 1, None]),
        ("-2 -1 0 1 2", [-2, -1, 0, 1, 2]),
        ("K\u00f6ln Ko\u0308ln Rom", ["K\u00f6ln", "K\u00f6ln", "Rom"]),
        ("none mild severe", ["none", "mild", "severe"]),
        ("1.0 1.5 2.0", ["1.0", "1.5", "2.0"]),
    ],
)
def test_what_means_no_label(imported, written, meant):
    cells = written.split()
    assert labels_of(imported(edges=EDGE, nodes=column(cells))) == meant
    frame = pd.DataFrame({"id": range(len(cells)), "label": cells})
    assert labels_of(gm.from_pandas(pd.DataFrame({"from": [0], "to": [1]}), frame)) == meant
    assert labels_of(gm.from_arrays([0], [1], labels=cells)) == meant


@pytest.mark.parametrize(
    ("written", "doubtful"), [("EU AS NA AF", "NA"), ("-1 0 1", "-1"), ("fraud unknown", "unknown")]
)
def test_where_that_is_not_clear_import_asks(imported, refused, written, doubtful):
    files = {"edges": EDGE, "nodes": column(cells := written.split())}
    assert f"--unlabelled='{doubtful}'" in refused(**files)
    assert list(map(str, labels_of(imported("--unlabelled=", **files)))) == cells
    assert labels_of(imported(f"--unlabelled={doubtful}", **files))[cells.index(doubtful)] is None


def test_minus_one_in_arrays():
    assert labels_of(gm.from_arrays([0], [1], labels=[-1, 0, 1])) == [None, 0, 1]
    assert labels_of(gm.from_arrays([0], [1], labels=[-1, 0, 1], unlabelled="")) == [-1, 0, 1]
    assert labels_of(gm.from_arrays([0], [1], labels=[-2, -1, 0, 1])) == [-2, -1, 0, 1]


@pytest.mark.parametrize("pair", [("Red", "red"), ("1", "1.0")])
def test_two_spellings_of_a_class_are_refused(imported, refused, pair):
    assert "look like one class" in refused(edges=EDGE, nodes=column([*pair, 7]))
    assert len(kind_of(imported("--label-kind", "classes", edges=EDGE, nodes=column([*pair, 7])))) == 3


RNG = np.random.default_rng(0)
NUMBERS = {
    "prices": (RNG.integers(90_000, 700_000, 600), "numbers"),
    "small prices": (RNG.integers(0, 500, 600), "numbers"),
    "round prices": (1000 * RNG.integers(90, 130, 600), "numbers"),
    "ages": (RNG.integers(18, 80, 600), "numbers"),
    "few rows": (RNG.integers(100, 9000, 14), "numbers"),
    "fractions far down": (np.r_[RNG.integers(0, 3, 30_000), RNG.random(50)], "numbers"),
    "prices far down": (np.r_[np.zeros(30_000, int), RNG.integers(5, 9000, 300)], "numbers"),
    "codes from 0": (np.arange(600) % 150, list(range(150))),
    "codes from 1, one unused": (np.delete(np.arange(1, 41), 7).repeat(9), [n for n in range(1, 41) if n != 8]),
    "a code a row": (np.arange(300), list(range(300))),
    "stars": (np.arange(600) % 5 + 1, [1, 2, 3, 4, 5]),
    "a few large codes": (np.array([200, 404, 500] * 50), [200, 404, 500]),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_amounts_are_a_regression_and_codes_are_classes(imported, name):
    labels, kind = NUMBERS[name]
    table = pa.table({"id": np.arange(len(labels)), "label": labels})
    graphs = [
        imported(edges=EDGE, nodes=column(labels)),
        gm.from_arrow(pa.table({"from": [0], "to": [1]}), table),
        gm.from_arrays([0], [1], labels=labels),
    ]
    for graph in graphs:
        assert kind_of(graph) == kind
        found = graph.columns["label"] if kind == "numbers" else labels_of(graph)
        np.testing.assert_allclose(found, labels, rtol=1e-6)


def test_amounts_with_gaps_on_edges_and_past_the_limit_of_classes(imported, monkeypatch):
    monkeypatch.setattr("graphmill.ingest.table_labels.MAX_CLASSES", 30)
    prices = ["-1", "unknown", "NA", *range(1003, 9000, 97)]
    graph = imported("--edge-label", "price", edges="a,b,price\n" + "".join(f"0,1,{price}\n" for price in prices))
    np.testing.assert_array_equal(graph.edges.columns["label"], [np.nan] * 3 + prices[3:])
    assert kind_of(gm.from_arrays([0], [1], labels=[None, *prices[3:]])) == "numbers"


def test_scattered_numbers_that_repeat_may_be_either(imported, refused):
    codes = np.random.default_rng(0).choice(np.arange(1000, 9999), 30, replace=False).repeat(12)
    assert "--label-kind classes" in refused(edges=EDGE, nodes=column(codes))
    assert len(kind_of(imported(edges=EDGE, nodes=column(f"0{code}" for code in codes)))) == 30


@pytest.mark.parametrize(
    ("edges", "nodes"),
    [
        ("from,to\n7.0,8\n8.0,9\n", "id,x\n7,1\n8,2\n9,3\n"),
        ("from,to\n7,8\n8,9\n", "id,x\n7.0,1\n8.0,2\n9.0,3\n"),
        ("from,to\n7.0,8.0\n8.0,9.0\n", ("n.parquet", {"id": [7.0, 8.0, 9.0], "x": [1, 2, 3]})),
        ("from,to\n7,8.0\n8,9.0\n", None),
    ],
)
def test_a_whole_column_of_ids_spelled_as_floats_matches_the_others(imported, edges, nodes):
    graph = imported(edges=edges, **({"nodes": nodes} if nodes else {}))
    assert (graph.ids.tolist(), edges_of(graph)) == ([7, 8, 9], [(7, 8), (8, 9)])


def test_likewise_in_a_schema_and_in_a_table_of_features(imported, write):
    write("buys.csv", "user,item\n1.0,1.0\n2.0,3.0\n")
    write("users.csv", "id,x\n1,5\n2,6\n")
    schema = write("s.yaml", "nodes: {user: users.csv}\nedges:\n- {file: buys.csv, source: user, target: item}\n")
    assert typed_edges_of(imported("--from", schema), "user:to:item") == [(1, "1.0"), (2, "3.0")]
    assert features_of(imported(edges=EDGE, features="id,x\n1.0,5\n0.0,6\n")).tolist() == [[6], [5]]


@pytest.mark.parametrize(
    ("edges", "ids"),
    [
        ("1.0,2.0\n2.0,3.0\n", ["1.0", "2.0", "3.0"]),
        ("1.0,1\n1.5,1\n", ["1", "1.0", "1.5"]),
        ("1.0,1\n2.0,1.0\n", ["1", "1.0", "2.0"]),
        ("1.0,1\n" * 40_000 + "1.1,1\n", ["1", "1.0", "1.1"]),
    ],
    ids=["all alike", "versions", "collision", "a late version"],
)
def test_other_ids_stay_as_written(imported, edges, ids):
    assert imported(edges="from,to\n" + edges).ids.tolist() == ids


def test_edges_that_spell_the_tables_ids_otherwise_are_refused(imported, refused):
    nodes, edges = "id\n" + "".join(f"{n:02}\n" for n in range(30)), "".join(f"{n},20\n" for n in range(30))
    assert "the id '00' where the edges have '0'" in refused(edges=edges, nodes=nodes)
    assert "have '1.0E+01'" in refused(edges="".join(f"{n:.1E},20\n" for n in range(10, 20)), nodes=nodes)
    assert imported(edges="".join(f"{n},20\n" for n in range(40, 70)), nodes=nodes).num_nodes == 60


def test_lists_of_ids_and_learned_rows_match_either_spelling():
    plain, floats = np.array([3, 4]), Text.of(["4.0", "3.0"])
    assert IdIndex(plain, "node").numbers(pd.Series([4.0, 3.0])).tolist() == [1, 0]
    assert IdIndex(floats, "node").numbers([4, 3]).tolist() == [0, 1]
    assert IdIndex(Text.of(["3", "3.0", "4"]), "node").find(pa.array(["3.0", "4.0"])).tolist() == [1, -1]
    assert (
        match_rows(plain, floats, "node", "new").tolist() == match_rows(floats, plain, "node", "new").tolist() == [1, 0]
    )
    assert (match_rows(plain, np.arange(1000), "node", "new") >= 0).sum() == 2
    with pytest.raises(gm.InputError, match="such as 'u3', the run learned a row for 0"):
        match_rows(plain, Text.of(["u3", "u4"]), "node", "new")


RATINGS = "1,1\n1,2\n2,1\n3,2\n"


@pytest.mark.parametrize("header", ["user_id,item_id", "userId,movieId", "customer,product", "AuthorID,PaperID"])
def test_two_kinds_of_node_are_not_merged(imported, header):
    graph = imported(edges=f"{header}\n{RATINGS}")
    assert sorted(nodes.count for nodes in graph.node_sets.values()) == [2, 3]
    assert imported("--one-sided", edges=f"{header}\n{RATINGS}").nodes.count == 3
    frame = pd.DataFrame([[1, 1], [2, 1]], columns=header.split(","))
    assert (gm.from_pandas(frame).num_nodes, gm.from_pandas(frame, one_sided=True).num_nodes) == (3, 2)


@pytest.mark.parametrize(
    "header",
    """follower_id,followee_id payer,payee source,target citing,cited user1,user2 user_id,friend_id id_1,id_2 a,b
    from_user,to_user employee_id,manager_id parent_id,child_id paper_id,cited_paper_id caller_id,callee_id
    buyer_id,seller_id user,other_user protein_a,protein_b reporter_id,assignee_id winner,loser nameOrig,nameDest
    citing_id,cited_id sender_id,receiver_id""".split(),  # noqa: SIM905
)
def test_two_roles_of_one_kind_are(imported, header):
    assert kinds_of(*header.split(",")) == "one"
    assert edges_of(imported(edges=f"{header}\n{RATINGS}")) == [(1, 1), (1, 2), (2, 1), (3, 2)]


def test_where_the_kinds_are_not_clear_import_asks_if_an_id_is_in_both(imported, refused):
    assert "--two-sided" in refused(edges=f"pump_id,valve_id\n{RATINGS}")
    assert "schema" in refused(edges=f"user_id,item_id\n{RATINGS}", nodes="id,x\n1,1\n2,2\n3,3\n")
    assert imported(edges="user_id,item_id\nu1,i1\nu2,i1\n").nodes.count == 3
    assert imported(edges="pump_id,valve_id\n1,11\n2,11\n").nodes.count == 3


@pytest.mark.parametrize(
    "header",
    [
        "transaction_id,payer,payee",
        "id,user1,user2",
        "ref_id,left,right",
        "order_id,from,account",
        "txn_id,from_account,to_account",
    ],
)
@pytest.mark.parametrize("rows", ["t1,a,b\nt2,b,c\nt3,c,a\nt4,a,c\n", "11,1,2\n12,2,3\n13,3,1\n14,1,3\n"])
def test_the_id_of_a_row_is_no_end(imported, header, rows):
    graph = imported(edges=f"{header}\n{rows}")
    assert (graph.num_nodes, graph.num_edges) == (3, 4)
    first = header.split(",")[0]
    assert imported.summary["report"]["columns_left_out"] == [
        {"column": first, "of": "edges", "reason": "no flag names it"}
    ]
    assert repr(first) in imported.notices


@pytest.mark.parametrize(
    "header", ["id,parent,depth", "employee_id,manager_id,years", "message_id,reply_to_message_id,likes", "a,b,weight"]
)
def test_a_first_column_without_repeats_may_be_an_end(imported, header):
    assert edges_of(imported(edges=f"{header}\n2,1,7\n3,1,7\n4,3,9\n")) == [(2, 1), (3, 1), (4, 3)]


def test_features_of_edges_are_stored_without_a_label(imported, write):
    edges = "from,to,fee,kind\n0,1,1,x\n1,2,3,y\n"
    assert imported("--edge-features", "fee", edges=edges, nodes=column("aba")).edges.columns["feat"].tolist() == [
        [-1],
        [1],
    ]
    assert imported("--categorical", "kind", "--split-fractions", "1,0,0", edges=edges).edges.columns[
        "feat"
    ].tolist() == [[1, 0], [0, 1]]
    frame = pd.read_csv(write("e.csv", edges))
    typed = gm.from_pandas({("a", "pays", "b"): {"table": frame, "feature_columns": "fee"}}, split_fractions=(1, 0, 0))
    assert typed.edge_sets["a:pays:b"].columns["feat"].tolist() == [[-1], [1]]


DATED = "id,joined,judged,left,label\n" + "".join(
    f"{n},2020-01-{n + 1:02},2021-01-{20 - n:02},{'2022-05-01' * (n % 3 == 0)},{n % 2}\n" for n in range(20)
)


def test_as_of_a_column_orders_the_split_and_other_dates_are_kept(imported):
    graph = imported("--time", "joined", "--as-of", "judged", edges=EDGE, nodes=DATED)
    assert graph.splits["test"].tolist() == [0, 1]
    assert list(graph.columns) == ["as_of", "date:left", "label", "time"]
    assert graph.columns["date:left"][:2].astype("datetime64[D]").astype(str).tolist() == ["2022-05-01", "NaT"]
    assert imported.summary["report"]["time_columns"] == {"node": {"time": "joined", "as_of": "judged"}}


@pytest.mark.parametrize("moment", ["end", "2021-06-30"])
def test_as_of_one_time_is_kept_in_the_report(imported, moment):
    graph = imported("--time", "joined", "--as-of", moment, edges=EDGE, nodes=DATED)
    assert (imported.summary["report"]["as_of"], graph.splits["test"].tolist()) == (moment, [18, 19])


def test_times_that_cannot_be_compared_are_refused(refused, write):
    assert "are dates and the times of the edges are numbers" in refused(
        "--time", "joined", edges="a,b,joined\n0,1,5\n", nodes=DATED
    )
    assert "are dates. Give one like them" in refused("--time", "joined", "--as-of", "7", edges=EDGE, nodes=DATED)
    assert "Did you mean 'judged'" in refused("--as-of", "judge", edges=EDGE, nodes=DATED)
    write("a.csv", "u,v,t\n1,2,2020-01-01\n")
    write("b.csv", "u,v,t\n1,2,17\n")
    entries = (f"- {{file: {name}.csv, source: p, relation: {name}, target: q, time: t}}\n" for name in "ab")
    message = refused("--from", write("s.yaml", "edges:\n" + "".join(entries)))
    assert "'p:a:q' are dates and the times of the edges 'p:b:q' are numbers" in message


def test_force_leaves_the_users_own_files(imported, tmp_path):
    segment = next(imported(edges=EDGE).path.glob("segment-*"))
    notes = [tmp_path / "store/notes.txt", segment / "notes.txt"]
    for note in notes:
        note.write_text("mine")
    assert imported(edges="from,to\n1,2\n2,3\n").num_edges == 2
    assert [note.read_text() for note in notes] == ["mine", "mine"]
    assert not list(segment.glob("*.npy"))


def test_networkx_features_keep_their_names(tmp_path):
    network = nx.path_graph(4)
    nx.set_node_attributes(network, {n: {"a": n, "b": 10 * n, "label": n % 2} for n in network})
    for name in ("ab", "ba"):
        gm.from_networkx(network, features=list(name)).save(tmp_path / name)
    gm.train(tmp_path / "ab", tmp_path / "run", epochs=1)
    first, second = (
        RunPredictor.open(tmp_path / "run", tmp_path / name).predictions(range(4)) for name in ("ab", "ba")
    )
    assert first == second
