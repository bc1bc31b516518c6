"""What the columns of edge and node tables mean."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from tests.ingest.helpers import edges_of, features_of, labels_of, splits_of

EDGES = "src,dst\na,b\nb,c\n"
REPEATS = "src,dst,w,t\n1,2,4,9\n2,1,1,7\n1,2,2,8\n3,3,8,5\n3,3,16,6\n"


def test_nodes_keep_their_order_and_others_follow_sorted(imported):
    nodes = "ID,Label,Split,age,name,score\nc,10,Train,1,x,.5\nb,,test,2,y,1e1\nq,9,VAL,3,z,-2\n"
    graph = imported(edges=EDGES + "z,a\n", nodes=nodes + "r,9,test,0,z,0\n")
    assert graph.ids.tolist() == ["c", "b", "q", "r", "a", "z"]
    assert edges_of(graph) == [("a", "b"), ("b", "c"), ("z", "a")]
    assert labels_of(graph) == [10, None, 9, 9, None, None]
    assert splits_of(graph) == {"train": [0], "valid": [2], "test": [3]}
    assert features_of(graph).tolist() == [[1, 0.5], [2, 10], [3, -2], [0, 0], [0, 0], [0, 0]]
    assert "'age', 'score'" in imported.notices
    counts = {"ids_only_in_edges": 2, "nodes_without_features": 2, "nodes_without_labels": 3, "unlabelled_in_splits": 1}
    assert counts.items() <= imported.summary.items()
    assert counts.items() <= imported.summary["report"].items()


def test_ids_that_are_the_node_numbers_are_not_stored(imported):
    assert imported(edges="2,0\n1,2\n").nodes.ids is None
    assert imported(edges="2,0\n10,2\n").ids.tolist() == [0, 2, 10]


@pytest.mark.parametrize(
    ("flags", "expected", "duplicates"),
    [
        ("", [(1, 2), (1, 2), (2, 1), (3, 3), (3, 3)], 2),
        ("--duplicates merge", [(1, 2), (2, 1), (3, 3)], 2),
        ("--undirected", [(1, 2), (2, 1), (3, 3)], 3),
        ("--undirected --self-loops drop", [(1, 2), (2, 1)], 3),
        ("--undirected --duplicates keep", [(1, 2)] * 3 + [(2, 1)] * 3 + [(3, 3)] * 2, 3),
    ],
)
def test_duplicates_and_self_loops(imported, flags, expected, duplicates):
    assert edges_of(imported(*flags.split(), edges=REPEATS)) == expected
    assert (imported.summary["duplicates"], imported.summary["self_loops"]) == (duplicates, 2)


def test_edge_columns_follow_their_edges(imported):
    flags = "--weight", "w", "--time", "t", "--undirected"
    both = [(u, v, w, t) for u, v in ((1, 2), (2, 1)) for w, t in ((1, 7), (2, 8), (4, 9))]
    assert edges_of(imported(*flags, edges=REPEATS), "weight", "time") == [*both, (3, 3, 8, 5), (3, 3, 16, 6)]
    merged = imported(*flags, "--duplicates", "merge", edges=REPEATS)
    assert edges_of(merged, "weight", "time") == [(1, 2, 7, 7), (2, 1, 7, 7), (3, 3, 24, 5)]


@pytest.mark.parametrize(
    ("first", "second", "flags"),
    [
        ("2024-02-01", "2024-02-13", ()),
        ("2024-02-01T01:00:00+01:00", "2024-02-13 00:00:00", ()),
        ("01/02/2024", "13/02/2024", ()),
        ("2/1/2024 12:00 AM", "2/13/2024", ()),
        ("01.02.2024", "13.02.2024 00:00", ()),
        ("1 Feb 2024", "13 Feb 2024", ()),
        ("20240201", "20240213", ("--time-format", "%Y%m%d")),
    ],
)
def test_dates(imported, first, second, flags):
    graph = imported("--time", "t", *flags, edges=f"src,dst,t\n1,2,{first}\n2,3,{second}\n")
    assert edges_of(graph, "time") == [(1, 2, datetime(2024, 2, 1)), (2, 3, datetime(2024, 2, 13))]


def test_dates_survive_the_disk(imported):
    rows = [(row % 90, row % 7, datetime(2020, 1, 1 + row % 28)) for row in range(9000)]
    edges = "".join("{},{},{}\n".format(*row) for row in rows)
    assert edges_of(imported("--time", "3", "--memory", "512K", edges=edges), "time") == sorted(rows)


def test_times_that_turn_fractional_late(imported):
    graph = imported("--time", "3", "--memory", "1M", edges="1 2 5\n" * 9000 + "1 2 5.5\n")
    assert graph.edges.columns["time"].tolist() == [5] * 9000 + [5.5]


def test_split_by_node_time_keeps_equal_times_together(imported):
    years = [2003, 2001, 2001, 2001, 2001, 2001, 2001, 2002, 2002, 2003, ""]
    nodes = "id,label,year\n" + "".join(f"{node},{node % 2},{year}\n" for node, year in enumerate(years))
    graph = imported("--time", "year", edges="0,1\n", nodes=nodes)
    assert splits_of(graph) == {"train": [1, 2, 3, 4, 5, 6], "valid": [7, 8], "test": [0, 9]}
    assert "feat" not in graph.columns


def test_split_by_each_nodes_first_edge(imported):
    files = {"edges": "src,dst,t\nc,d,1\nb,c,2\na,b,3\nd,a,9\n", "nodes": "id,label\na,0\nb,1\nc,0\nd,1\n"}
    assert splits_of(imported("--time", "t", "--split", "time", **files)) == {
        "train": [2, 3],
        "valid": [1],
        "test": [0],
    }


def test_random_split_says_so_and_can_replace_a_column(imported):
    nodes = "id,label,split\n" + "".join(f"{node},{node % 2},train\n" for node in range(50))
    graph = imported("--split", "random", "--split-fractions", "60/20/20", edges="0,1\n", nodes=nodes)
    assert [len(nodes) for nodes in graph.splits.values()] == [30, 10, 10]
    imported("--seed", "3", edges="0,1\n", nodes=nodes.replace(",split", "").replace(",train", ""))
    assert "80/10/10 at random, with seed 3" in imported.notices


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["10", "9", "-2"], [-2, 9, 10]),
        (["010", "9", "1.5"], ["1.5", "9", "010"]),
        (["TRUE", "false", "TRUE"], ["false", "TRUE"]),
        (["none", "Oceania", "EU"], ["EU", "none", "Oceania"]),
    ],
)
def test_labels_come_back_as_written(imported, labels, names):
    graph = imported(edges=EDGES, nodes="id,label\na,{}\nb,{}\nc,{}\n".format(*labels))
    assert graph.columns["label"].names.tolist() == names
    assert list(map(str, labels_of(graph))) == labels


def test_a_word_for_no_label(imported):
    assert labels_of(imported("--unlabelled", "NA", edges=EDGES, nodes="id,label\na,1\nb,NA\nc,0\n")) == [1, None, 0]


@pytest.mark.parametrize(
    ("flags", "nodes", "names"),
    [
        (("--label", "x,y"), "id,x,y\na,1,1\nb,,\nc,0,True\n", ["x", "y"]),
        (("--label-separator", ";"), "id,label\na,y; x\nb,\nc,y\n", ["x", "y"]),
        ((), ("n.parquet", {"id": list("abc"), "labels": [["y", "x"], None, ["y"]]}), ["x", "y"]),
        ((), ("n.parquet", {"id": list("abc"), "labels": [[7, 3], None, [7]]}), [3, 7]),
        ((), ("n.parquet", {"id": list("abc"), "labels": [[1, 1], None, [0, 1]]}), [0, 1]),
    ],
)
def test_several_labels_a_node(imported, flags, nodes, names):
    graph = imported(*flags, edges=EDGES, nodes=nodes)
    assert graph.columns["label"].codes.tolist() == [[1, 1], [-1, -1], [0, 1]]
    assert graph.columns["label"].names.tolist() == names
    assert "feat" not in graph.columns


@pytest.mark.parametrize(
    "edges",
    [
        ("e.parquet", {"target": [2, 30, 1], "source": pa.array([1, 2, 30], pa.uint64())}),
        ("e.parquet", {"a": [1.0, 2.0, 30.0], "b": pa.array(["2", "30", "1"]).dictionary_encode()}),
        ("e.parquet", {"a": pa.array(["1", "2", "30"], pa.large_string()), "b": [b"2", b"30", b"1"]}),
        ("e.npy", np.array([[1, 2, 30], [2, 30, 1]], ">i2")),
        ("e.npy", np.array([["1", "2"], ["2", "30"], ["30", "1"]])),
        ("e.npz", {"dst": [2, 30, 1], "src": [1, 2, 30]}),
        ("e.npz", {"edge_index": [[1, 2, 30], [2, 30, 1]], "x": [0]}),
    ],
)
def test_typed_tables_match_text_ids(imported, edges):
    graph = imported(edges=edges, nodes="id\n30\n2\n1\n")
    assert graph.ids.tolist() == [30, 2, 1]
    assert edges_of(graph) == [(1, 2), (2, 30), (30, 1)]


def test_a_folder_of_parquet_parts(imported, write):
    write("parts/0.parquet", {"src": [1], "dst": [2], "at": [datetime(2020, 1, 2)]})
    folder = write("parts/1.parquet", {"src": [2], "dst": [3], "at": [datetime(2020, 1, 1)]}).parent
    graph = imported("--edges", folder, "--time", "at")
    assert edges_of(graph, "time") == [(1, 2, datetime(2020, 1, 2)), (2, 3, datetime(2020, 1, 1))]


@pytest.mark.parametrize(
    ("flags", "files", "message"),
    [
        ("--src sorce", {"edges": "source,target\n1,2\n"}, "edges.csv: has no column 'sorce', which --src names. Did"),
        ("--time 3", {}, "has no column '3'"),
        ("--time when", {"nodes": "id\na\n"}, "neither has a column 'when'"),
        ("--label y", {}, "Give that table with --nodes"),
        ("--src a", {"edges": "a,a,b\n1,2,3\n"}, "columns 1 and 2 are both called 'a'"),
        ("--weight w", {"edges": "src,dst,w\n1,2,1\n1,2,heavy\n"}, "line 3, column 'w': 'heavy' is not a number"),
        ("--weight w", {"edges": "src,dst,w\n1,2,\n"}, "line 2, column 'w': the weight is missing"),
        ("--time t", {"edges": "src,dst,t\n1,2,01/02/2024\n"}, "line 2, column 't': '01/02/2024' may have the day"),
        ("--time t", {"edges": "src,dst,t\n1,2,2024-01-01\n1,2,\n"}, "line 3, column 't': the time is missing"),
        ("--time t", {"nodes": "id,label,t\na,0,1\nb,1,1\nc,1,2\n"}, "too few different times"),
        ("", {"nodes": "id,label\n"}, "nodes.csv: has no rows"),
        ("", {"nodes": "id\na\nb\na\n"}, "nodes.csv, line 4, column 'id': the id 'a' is repeated"),
        ("", {"nodes": "id\n0\n1\n1\n"}, "line 4, column 'id': the id '1' is repeated"),
        ("", {"nodes": "id\nA\nB\n"}, "none of its ids, such as 'a', is among those of"),
        ("", {"nodes": "id,label\na,\n"}, "every label is blank"),
        ("", {"nodes": "id,label,split\na,0,train\nb,1,tset\n"}, "line 3, column 'split': 'tset' is not a split"),
        ("", {"nodes": "id,label,split\na,0,test\n"}, "column 'split': the train split is empty"),
        ("", {"nodes": "id,label,split\na,0,train\nb,,test\n"}, "test split is empty: none of its nodes has a label"),
        ("", {"nodes": "id,x,y\na,1,2\nb,3,inf\n"}, "line 3, column 'y': the value is infinite"),
        ("", {"nodes": "id,x\na,1\nb,2\nc,3x\n"}, "line 4, column 'x': '3x' is not a number"),
        ("--label x,y", {"nodes": "id,x,y\na,1,2\n"}, "line 2, column 'y': '2' is not 0 or 1"),
        ("", {"edges": ("e.parquet", {"a": [1, None], "b": [1, 2]})}, "row 1 (counted from 0), column 'a': the id is"),
        ("", {"edges": ("e.parquet", b"PAR1 and no more")}, "e.parquet: is truncated"),
        ("", {"edges": ("e.npy", np.array([[1, None]]))}, "pickled"),
        ("", {"edges": ("e.npy", np.arange(4))}, "has shape (4,)"),
        ("--weight target", {"edges": "source,target,x\n1,2,3\n"}, "which --weight names, is an end"),
        ("--src a --dst b --time b", {"edges": "a,b,t\n1,2,3\n"}, "which --time names, is an end"),
        ("--weight -3", {"edges": "1,2,3\n"}, "has no column '-3'"),
        ("--src 1 --dst 2", {"edges": ",0,1\n0,5,6\n1,6,7\n"}, "one is a name and the other a position"),
        ("--id key", {"features": "id,x\na,1\n"}, "features.csv: has no column 'key', which --id names"),
        ("--id key", {}, "names a column of --nodes or --features"),
        ("--feature-columns 1", {"features": ("x.npy", np.ones((3, 2)))}, "has no columns for --feature-columns"),
        ("", {"edges": ("e.parquet", {"a": [2.0**53, 2.0**53 + 1], "b": [1.0, 2.0]})}, "floats cannot hold ids"),
        (
            "",
            {"edges": ("e.npy", np.float32([[1, 2, 2**24], [2, 3, 4]]))},
            "row 2 (counted from 0), column 1: 16777216",
        ),
        (
            "",
            {"nodes": "id,label,train_mask,test_mask\na,0,1,0\nb,1,1,1\n"},
            "line 3, column 'test_mask': the row is in",
        ),
        ("", {"edges": "Source,Target,Type\n1,2,Directed\n2,3,Undirected\n"}, "--undirected or --directed"),
        ("--nodes absent.csv", {}, "absent.csv: does not exist"),
    ],
)
def test_faults_are_named_with_their_place(refused, flags, files, message):
    assert message in refused(*flags.split(), **({"edges": EDGES} | files))
