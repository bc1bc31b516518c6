"""Tables as other tools export them: in workbooks, in folders, under typed headers, through pipes and at URLs."""

import datetime
import functools
import http.server
import io
import json
import os
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from graphmill.prediction.kge.query_files import read_names, read_queries
from graphmill.sources.id_files import read_id_file
from graphmill.sources.ids import IdIndex
from graphmill.sources.vocabularies import Vocabulary
from graphmill.store import Text
from graphmill.support.errors import InputError
from tests.ingest.helpers import edges_of, features_of, labels_of, splits_of, typed_edges_of
from tests.ingest.table_files import WRITERS, delta_log, workbook

CHAIN, EDGES = "source,target\n1,2\n2,3\n", [(1, 2), (2, 3)]


def test_a_workbook_has_a_sheet_for_each_table(imported, refused, tmp_path):
    day = datetime.datetime(2024, 2, 1, 10, 30)
    edges = [[], [None, "Payments"], [None, "from", "to", "at"], [None, 1, "007", day], [None, "007", 3.0, day.date()]]
    nodes = [["id", "x", "ok"], [1, 1.234, True], ["007", 2, False], [3, 0.5, True], ["Total", 3.734]]
    book = workbook(tmp_path / "book.xlsx", Edges=edges, People=nodes)
    graph = imported("--edges", book, "--nodes", f"{book}#people", "--time", "at")
    assert edges_of(graph, "time") == [("007", "3", day.replace(hour=0, minute=0)), ("1", "007", day)]
    assert features_of(graph).tolist() == [[1, pytest.approx(1.234)], [0, 2], [1, 0.5]]
    assert "book.xlsx#Edges" in refused("--edges", book, "--nodes", book)
    assert "Did you mean 'People'" in refused("--edges", f"{book}#Peple")


def test_a_workbooks_first_words_are_its_header_unless_they_recur(imported, tmp_path):
    ring = list(zip("pqrs", "qrsp", strict=True))
    for rows in [[], [], ["a", "b"], *ring], ring:
        assert edges_of(imported("--edges", workbook(tmp_path / "e.xlsx", Sheet1=rows))) == ring


def test_a_fault_in_a_workbook_names_its_row(imported, refused, tmp_path):
    rows = [[], ["src", "dst", "note"], ["a", "b", "two\nlines"], ["b", None, "x"]]
    assert "book.xlsx, row 4, column 'dst': the id is blank" in refused(
        "--edges", workbook(tmp_path / "book.xlsx", A=rows)
    )
    rows = [["src", "dst"], [1234567890123456789, 1]]
    assert "floats cannot hold ids" in refused("--edges", workbook(tmp_path / "book.xlsx", A=rows))
    book = workbook(tmp_path / "book.xlsx", A=[["src", "dst", "w"], [1, 2, 1.234], [2, 3, "0,5"]])
    assert "row 3, column 'w': '0,5' is not a number" in refused("--edges", book, "--weight", "w")
    graph = imported("--edges", book, "--weight", "w", "--decimal", "comma")
    assert edges_of(graph, "weight") == [(1, 2, pytest.approx(1.234)), (2, 3, 0.5)]
    assert "cannot be read as a workbook" in refused(edges=("e.xlsx", CHAIN))


def test_json_lines_keep_ids_and_late_keys(imported, refused):
    rows = [{"id": 2**64 + n, "v": [n, 0.5]} for n in range(9000)] + [{"id": "2020-01-02", "v": [1, 2], "label": "b"}]
    rows[0]["label"] = "a"
    nodes = ("n.json", "\n".join(map(json.dumps, rows)))
    graph = imported("--memory", "1M", edges=("e.ndjson", f'{{"a": {2**64 + 1}, "b": "2020-01-02"}}'), nodes=nodes)
    assert edges_of(graph) == [(str(2**64 + 1), "2020-01-02")]
    assert (labels_of(graph)[-2:], features_of(graph)[2].tolist()) == ([None, "b"], [2, 0.5])
    assert "e.jsonl, line 3: is not a JSON object" in refused(edges=("e.jsonl", '{"a":1,"b":2}\n\n{"a":1,\n'))
    assert "line 2, column 'b': the id is blank" in refused(edges=("e.jsonl", '{"a":1,"b":2}\n{"a":1,"b":null}\n'))


def test_hives_partitions_are_columns(imported, write):
    write("edges/day=2024-01-10/part-0.parquet", {"src": [2], "dst": [3]})
    folder = write("edges/day=2024-01-09/part-0.parquet", {"dst": [2], "src": [1]}).parents[1]
    days = [datetime.datetime(2024, 1, 9), datetime.datetime(2024, 1, 10)]
    for path in folder, folder / "*/*.parquet":
        assert edges_of(imported("--edges", path, "--time", "day"), "time") == [(1, 2, days[0]), (2, 3, days[1])]
    write("people/split=train/label=a%2Fb/p.csv", "id\n1\n")
    write("people/split=test/label=007/p.csv", "id\n2\n")
    write("people/split=test/label=__HIVE_DEFAULT_PARTITION__/p.csv", "id\n3\n")
    graph = imported("--edges", folder, "--nodes", folder.with_name("people"))
    assert dict(zip(graph.ids.tolist(), labels_of(graph), strict=True)) == {1: "a/b", 2: "007", 3: None}


@pytest.mark.parametrize(
    "parts",
    [
        ["", "src,dst\n", "src,dst\na,b\n", "dst,src\nc,b\n"],
        ["src,dst\na,b\n", "b,c\n"],
        ["a,b\n", "b,c\n"],
        ["who,whom\na,b\n", "who,whom\nb,c\n"],
    ],
)
def test_headers_of_parts(imported, write, parts):
    folder = [write(f"export/part-{number}.csv", text) for number, text in enumerate(parts)][0].parent  # noqa: RUF015
    assert edges_of(imported("--edges", folder)) == [("a", "b"), ("b", "c")]


def test_no_part_and_no_row_is_taken_for_something_else(imported, write):
    for name in "licenses-1.csv", "licenses-2.csv":
        folder = write(f"export/_kind=manifest/{name}", "a,b\nb,c\n").parents[1]
    write("export/README.md", "Two snapshots")
    assert edges_of(imported("--edges", folder)) == [("a", "b"), ("a", "b"), ("b", "c"), ("b", "c")]
    for number in range(2):
        folder = write(f"facts/part-{number}.csv", f"who,how,whom\ne{number},r,e{number + 1}\n").parent
    assert imported("--triples", folder, "--split", "none").ids.tolist() == ["e0", "e1", "e2"]


def test_lists_of_ids_and_queries_come_through_the_same_reader(tmp_path, monkeypatch):
    names = Text.of(["ann", "bo", "#3"])
    index, entities, relations = (
        IdIndex(names, "node"),
        Vocabulary("entity", names),
        Vocabulary("relation", Text.of(["r"])),
    )
    for form in "excel", "json lines", "feather", "spark csv", "two colons":
        ids = WRITERS[form](tmp_path / form, {"id": ["bo", "#3"] * 6, "note": ["x"] * 12})
        assert read_id_file(ids, ["node"], index)[0].tolist() == read_names(ids, entities).tolist() == [1, 2] * 6
        queries = WRITERS[form](tmp_path / f"{form} queries", {"relation": ["r"] * 12, "tail": ["bo"] * 12})
        assert read_queries(queries, [entities, relations, entities], None).tolist() == [[-1, 0, 1]] * 12
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"bo\ncy\n")))
    with pytest.raises(InputError, match=r"^standard input, line 2, column 1: no node has the id 'cy'"):
        read_id_file(Path("-"), ["node"], index)


def test_parts_are_in_the_order_of_their_numbers(imported, write):
    for number in range(12):
        folder = write(f"x/part.{number}.npy", np.float32([[number, 1]])).parent
    assert features_of(imported("--features", folder, edges="0,11\n"))[:, 0].tolist() == list(range(12))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges.csv": CHAIN, "nodes.csv": "id,label\n1,a\n"}, "nodes.csv: has other columns than"),
        ({"edges.txt": "1 2\n", "labels.txt": "1 0\n"}, "may be different tables"),
        ({"e.csv": CHAIN, "e.json": "{}"}, "files of several kinds"),
        ({"part-0.csv": CHAIN, "part-1.csv": CHAIN + "4\n"}, "part-1.csv, line 4: has 1 field"),
        ({"part-0.csv": CHAIN, "_temporary/0/part-1.csv": CHAIN}, "is not written yet"),
        ({"_SUCCESS": ""}, "has no files"),
        ({"data/a.parquet": {"a": [1], "b": [2]}, "metadata/v1.metadata.json": "{}"}, "an Iceberg table"),
        ({"a.parquet": {"a": [1], "b": [2]}, f"_delta_log/{3:020}.json": "{}"}, "Delta table whose log"),
        ({"a.parquet": {"a": [1]}, f"_delta_log/{0:020}.json": {"add": {"path": "b.parquet"}}}, "b.parquet: does not"),
        ({f"_delta_log/{0:020}.json": {"add": {"path": "a", "deletionVector": {"size": 1}}}}, "deletion vectors"),
    ],
)
def test_a_folder_that_is_not_one_table_is_refused(refused, write, tmp_path, files, message):
    for name, content in files.items():
        write(f"export/{name}", content)
    assert message in refused("--edges", tmp_path / "export")


def test_a_delta_table_is_its_newest_version(imported, write):
    for number in range(3):
        folder = write(f"table/part {number}.parquet", {"a": [number], "b": [number + 1]}).parent
    first = [("add", "part%200.parquet"), ("add", "part%201.parquet")]
    delta_log(folder, first, [("remove", "part%200.parquet"), ("add", "part%202.parquet")])
    assert edges_of(imported("--edges", folder)) == edges_of(imported("--edges", folder / "*.parquet")) == EDGES
    checkpoint = pa.Table.from_pylist([{action: {"path": path}} for action, path in first])
    pyarrow.parquet.write_table(checkpoint, folder / f"_delta_log/{0:020}.checkpoint.parquet")
    (folder / f"_delta_log/{0:020}.json").unlink()
    assert edges_of(imported("--edges", folder)) == EDGES


@pytest.mark.parametrize("file", ["--edges e.csv", "--edges e.parquet", "--triples t.txt.gz", "--from g.npz"])
def test_a_pointer_of_git_lfs_is_refused(refused, tmp_path, file):
    flag, name = file.split()
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n")
    assert "`git lfs pull`" in refused(flag, tmp_path / name)


def test_gephis_label_is_a_caption(imported):
    edges = "Source,Target,Type\n1,2,Undirected\n2,3,Undirected\n"
    for labels in ("Alder", "Birch", "Cedar"), "123", ("", "", ""):
        graph = imported(edges=edges, nodes="Id,Label\n1,{}\n2,{}\n3,{}\n".format(*labels))
        assert ("label" in graph.columns, "feat" in graph.columns, graph.num_edges) == (False, False, 4)
    assert labels_of(imported(edges=CHAIN, nodes="Id,Label\n1,a\n2,b\n3,a\n")) == ["a", "b", "a"]
    nodes = "id,label\n" + "".join(f"{node},name {node}\n" for node in range(30))
    assert "label" not in imported(edges=CHAIN, nodes=nodes).columns
    assert len(imported("--label", "label", edges=CHAIN, nodes=nodes).columns["label"].names) == 30


def test_neo4js_headers(imported):
    nodes = "name,pumpId:ID,age:int,:LABEL,old:IGNORE\nnorth,1,4,Pump,1\nsouth,2,9,Pump,2\neast,3,2,Pump,3\n"
    graph = imported(edges=":TYPE,:END_ID,:START_ID\nFEEDS,2,1\nFEEDS,3,2\n", nodes=nodes)
    assert (edges_of(graph), features_of(graph).tolist(), "label" in graph.columns) == (EDGES, [[4], [9], [2]], False)
    graph = imported(edges=CHAIN, nodes=":ID,v:float[]\n1,1;2\n2,3;4\n3,5;6\n")
    assert features_of(graph).tolist() == [[1, 2], [3, 4], [5, 6]]
    graph = imported(edges=":START_ID(Pump),:END_ID(Valve)\n1,1\n2,1\n")
    assert typed_edges_of(graph, "pump:to:valve") == [(1, 1), (2, 1)]


def test_recboles_headers(imported):
    edges = ("ml.inter", "user_id:token\titem_id:token\trating:float\n1\t1\t4\n2\t1\t5\n")
    for flag in "rating", "rating:float":
        assert typed_edges_of(imported("--weight", flag, edges=edges), "user:to:item", "weight") == [
            (1, 1, 4),
            (2, 1, 5),
        ]
    nodes = "id:token\tzip:token\tv:float_seq\n" + "".join(f"{n}\t{90210 + n % 2}\t{n} 2\n" for n in range(1, 5))
    assert features_of(imported(edges=CHAIN, nodes=nodes))[:2].tolist() == [[1, 2, 0, 1], [2, 2, 1, 0]]


DGL_NODES = "node_id,label,train_mask,val_mask,test_mask,feat\n" + "".join(
    f'{n},{n % 2},{n < 2},{n == 2},{n == 3},"{n}.5, 0.25, -{n}.0, 1, 2"\n' for n in range(4)
)


def test_dgls_csv_files(imported, refused, write):
    edges, nodes = write("dgl/e.csv", "src_id,dst_id\n0,1\n1,2\n2,3\n"), write("dgl/n.csv", DGL_NODES)
    write("dgl/meta.yaml", "dataset_name: x\nedge_data:\n- file_name: e.csv\nnode_data:\n- file_name: n.csv\n")
    for flags in ("--edges", edges, "--nodes", nodes), ("--from", edges.parent):
        graph = imported(*flags)
        assert features_of(graph).tolist() == [[n + 0.5, 0.25, -n, 1, 2] for n in range(4)]
        assert (splits_of(graph), labels_of(graph)) == ({"train": [0, 1], "valid": [2], "test": [3]}, [0, 1, 0, 1])
    assert features_of(imported("--edges", edges, "--features", nodes)).shape == (4, 5)
    write("dgl/i.csv", "graph_id,key\n0,3\n0,2\n0,1\n")
    types = "node_data:\n- {file_name: n.csv, ntype: user}\n- {file_name: i.csv, ntype: item, node_id_field: key}\n"
    meta = write(
        "dgl/meta.yaml", f"dataset_name: x\n{types}edge_data:\n- {{file_name: e.csv, etype: [user, likes, item]}}\n"
    )
    assert typed_edges_of(imported("--from", meta), "user:likes:item") == [(0, 1), (1, 2), (2, 3)]
    write("dgl/i.csv", "graph_id,key\n0,1\n1,1\n")
    assert "holds several graphs" in refused("--from", meta)


@pytest.mark.parametrize(
    ("cells", "features"),
    [
        (["[1. 2.5]", "[ 3 -4e-1 ]", "[5, 6]"], [[1, 2.5], [3, pytest.approx(-0.4)], [5, 6]]),
        (["0.5 1.0", "1.5 2.0", "0.5 3.0"], [[0.5, 1], [1.5, 2], [0.5, 3]]),
        (["1,5", "2,5", "3,5"], [[1.5], [2.5], [3.5]]),
        (["030 12 34", "040 56 78", "089 10 11"], None),
        (["1,2,3", "4,5,6,7", "8,9,10"], None),
    ],
)
def test_vectors_in_cells(imported, cells, features):
    graph = imported(edges=CHAIN, nodes="id,v\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells, 1)))
    assert (features_of(graph).tolist() if "feat" in graph.columns else None) == features


def test_standard_input_and_pipes(imported, refused, monkeypatch, tmp_path):
    def piped(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))

    columns = {"a": [1, 2], "b": [2, 3]}
    for form in "csv", "parquet", "json lines":
        piped(WRITERS[form](tmp_path / "e", columns).read_bytes())
        assert edges_of(imported("--edges", "-")) == EDGES
    piped(b"src,dst\n1,2\n3\n")
    assert "error: standard input, line 3: has 1 field" in refused("--edges", "-")
    assert "one table only" in refused("--edges", "-", "--nodes", "-")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[CHAIN], daemon=True).start()
    assert edges_of(imported("--edges", pipe)) == EDGES
    assert f"{pipe}: edges go from" in imported.notices


@pytest.fixture
def site(tmp_path):
    """The address of a web server for the folder `www`."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Quiet, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_urls(imported, refused, write, site, tmp_path):
    write("www/e.csv.gz", CHAIN), write("www/x.npy", np.float32([[1], [2], [3], [4]]))
    write("www/parts/day=1/p.parquet", {"a": [1], "b": [2]}), write("www/parts/day=2/p.parquet", {"a": [2], "b": [3]})
    write("www/one.csv", "a,b\n1,2\n"), write("www/other.csv", "a,b\n2,3\n"), write("www/bad.csv", CHAIN + "4\n")
    workbook(tmp_path / "www/book.xlsx", A=[[5, 6], [7, 8]], B=EDGES)
    with zipfile.ZipFile(archive := tmp_path / "www/both.zip", "w") as file:
        file.writestr("data/e.csv", CHAIN), file.writestr("README", "")
    urls = [f"{site}/{name}" for name in ("e.csv.gz?signature=1", "parts", "parts/", "o*.csv", "book.xlsx#B")]
    for url in (*urls, f"zip://data/e.csv::{archive}", f"file://{tmp_path}/www/e.csv.gz"):
        assert edges_of(imported("--edges", url)) == EDGES, url
    assert edges_of(imported("--edges", f"{site}/parts", "--time", "day"), "time") == [(1, 2, 1), (2, 3, 2)]
    assert imported("--edges", urls[0], "--features", f"{site}/x.npy").num_nodes == 4
    for schema in write("s.yaml", f"edges: [{{file: '{site}/e.csv.gz', source: a, target: a}}]"), f"{site}/s.yaml":
        write("www/s.yaml", "edges: [{file: e.csv.gz, source: a, target: a}]")
        assert typed_edges_of(imported("--from", schema), "a:to:a") == EDGES
    assert f"error: {site}/bad.csv, line 4: has 1 field" in refused("--edges", f"{site}/bad.csv?signature=secret")
    message = refused("--edges", site.replace("//", "//ann:secret@") + "/none.csv?signature=secret")
    assert "none.csv: cannot be read" in message and "secret" not in message
    assert f"zip://data/e.csv::{archive}" in refused("--edges", archive)
    assert "Protocol not known" in refused("--edges", "nothing://e.csv")
