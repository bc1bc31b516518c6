import gzip
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import graphmill as gm
from graphmill.stream.clock import Interval
from tests.ingest.helpers import edges_of
from tests.streams import KGE, configure, day, latest, put, put_days, triples


@gm.stream.register("nothing")
class Nothing(gm.stream.Executor):
    def run(self, slice, context):
        return None


def taken(folder, until, data=None, **keys):
    slices = gm.stream.run(configure(folder, data, ["nothing"], **keys), until=until)["slices"]
    return [(one["label"], one["examples"]) for one in slices]


@pytest.mark.parametrize(
    ("interval", "labels", "until", "expected"),
    [
        (
            "30m",
            ["20141101/0930", "20141101/1000", "20141102/0000"],
            "20141101/1000",
            ["20141101/0930", "20141101/1000"],
        ),
        ("1h", ["20141101/09", "20141101/23", "20141102/00"], "2014-11-01", ["20141101/09", "20141101/23"]),
        ("hourly", ["dt=2014-11-01/hour=9", "dt=2014-11-01/hour=10"], "201411011000", None),
        ("1d", ["2014/11/01", "2014/11/02"], "20141102", None),
        ("1y", ["1999", "2000"], "2000", None),
        ("1mo", ["2014-12", "2015-01"], "201501", None),
        (10, ["0", "10", "100"], "100", None),
    ],
)
def test_folders_as_people_name_them(tmp_path, interval, labels, until, expected):
    for label in labels:
        put(tmp_path, label, triples(0, 5))
    assert taken(tmp_path, until, interval=interval) == [(label, 5) for label in expected or labels]


def test_shorter_folders_and_loose_files_make_up_a_slice(tmp_path):
    for label in "20141103/0930", "20141103/1030", "20141109":
        put(tmp_path, label, triples(0, 5))
    put(tmp_path, "", triples(0, 7), "20141110.tsv")
    for name in "_SUCCESS", ".part.tsv.crc", "done", ".DS_Store":
        put(tmp_path, "20141109", [["junk"]], name)
    assert taken(tmp_path, "20141110", interval="1w") == [("20141103", 15), ("20141110", 7)]


def test_missing_empty_and_late_slices(tmp_path, cli):
    put(tmp_path, day(0), triples(0, 5))
    (tmp_path / "slices" / day(1)).mkdir()
    put(tmp_path, day(2), [])
    put(tmp_path, day(4), triples(4, 6))
    outcome = cli("stream", configure(tmp_path), "--until", day(4), "--json")
    assert [(one["examples"], one["published"]) for one in outcome.json["slices"]] == [(n, True) for n in (5, 0, 0, 6)]
    assert f"{day(3)}: missing" in outcome.stderr
    put(tmp_path, day(3), triples(3, 7))
    put(tmp_path, day(0), triples(9, 8), "more.tsv")
    for number in 5, 6:
        put(tmp_path, day(number), triples(number, 9))
    slices = cli("stream", tmp_path / "config.yaml", "--until", day(6), "--json").json["slices"]
    assert [(one["examples"], one["late_examples"]) for one in slices[4:]] == [(9, 15), (9, 0)]
    assert gm.open(tmp_path / "published/store").num_edges == 5 + 6 + 7 + 8 + 18


def test_it_waits_for_a_missing_slice_as_long_as_it_is_told(tmp_path):
    for number in 0, 2, 4:
        put(tmp_path, day(number), triples(number, 5))
    taken(tmp_path, day(0))
    late = threading.Timer(0.3, put, (tmp_path, day(1), triples(1, 3)))
    late.start()
    assert taken(tmp_path, day(2), {"wait": "1m", "settle": 0.1})[1] == (day(1), 3)
    assert taken(tmp_path, day(4), {"wait": 0.1})[-1] == (day(4), 5)


def test_a_file_that_is_still_being_written_is_not_taken(tmp_path):
    def write():
        for _ in range(4):
            with path.open("a") as file:
                file.write("a\tb\tc\n")
            time.sleep(0.1)

    path, writer = put(tmp_path, day(0), triples(0, 1)), threading.Thread(target=write)
    writer.start()
    assert taken(tmp_path, day(0), {"settle": 1.5}) == [(day(0), 5)]


def test_a_malformed_slice_stops_the_run_or_is_set_aside_whole(tmp_path, cli):
    put_days(tmp_path, 4)
    broken = put(tmp_path, day(1), [*triples(7, 40), ("only", "two"), *triples(8, 3)], "z.tsv")
    assert f"{broken}, line 41" in cli("stream", configure(tmp_path), "--until", day(2)).error
    out = tmp_path / "published"
    assert (cli("info", out, "--json").json["state"], gm.open(out / "store").num_edges) == ("failed", 120)
    config = configure(tmp_path, {"on_bad_slice": "set_aside"})
    slices = cli("stream", config, "--until", day(2), "--json").json["slices"]
    assert "line 41" in slices[1]["set_aside"][0] and not slices[2]["set_aside"]
    assert latest(out, 2) == latest(out, 1) and gm.open(out / "store").num_edges == 240
    put(tmp_path, day(1), triples(7, 40), "z.tsv")
    assert cli("stream", config, "--until", day(3), "--json").json["slices"][3]["late_examples"] == 160


def test_a_table_a_remote_folder_and_files_as_people_save_them_give_one_model(tmp_path):
    odd = [("007", "nan", "1e5"), ("true", 'r, "x"', "é")]
    days = [[*triples(number, 30), *odd] for number in range(3)]
    remote, lines = fsspec.filesystem("memory"), []
    for number, rows in enumerate(days):
        put(tmp_path, day(number), rows)
        text = "Exported\r\n\r\nHead\tRelation\tTail\r\n" + "".join("\t".join(row) + "\r\n" for row in rows)
        remote.pipe(f"{tmp_path}/{day(number)}/part.tsv.gz", gzip.compress(text.encode("utf-16")))
        lines = [*("\t".join([*row, f"2014-11-0{number + 1} 12:00"]) + "\n" for row in rows), *lines]
    (tmp_path / "all.tsv").write_text("".join(lines))
    for out, path in ("local", "slices"), ("remote", f"memory://{tmp_path}"), ("table", "all.tsv"):
        gm.stream.run(configure(tmp_path, {"path": path}, [KGE], out=out), until=day(2))
    assert latest(tmp_path / "local") == latest(tmp_path / "remote") == latest(tmp_path / "table")
    assert {"007", "1e5", "true", "é"} <= set(latest(tmp_path / "table")[0]["entities"])
    remote.pipe(f"{tmp_path}/{day(3)}/part.tsv", b"a\tb\tc\n" * 5 + b"d\n")
    with pytest.raises(gm.InputError, match=f"memory://{tmp_path}/{day(3)}/part.tsv, line 6"):
        gm.stream.run(configure(tmp_path, {"path": f"memory://{tmp_path}"}, [KGE], out="remote"), until=day(3))
    remote.rm(str(tmp_path), recursive=True)


def test_the_first_header_settles_the_columns_of_later_slices(tmp_path):
    slices = [("payer", "payee"), ("a1", "a2"), ("a2", "a3"), ("a3", "a4")], [("payee", "payer"), ("bo", "cy")]
    for number, rows in enumerate([*slices, [("payer", "payee")]]):
        put(tmp_path, day(number), rows)
        gm.stream.run(configure(tmp_path, {"kind": "edges"}, ["nothing"]), until=day(number))
    assert edges_of(gm.open(tmp_path / "published/store")) == [*slices[0][1:], ("cy", "bo")]


def test_advice_names_the_configs_keys_and_not_imports_flags(tmp_path, cli):
    put(tmp_path, day(0), []).write_bytes("Zoë\tknows\tBo\n".encode("cp1252"))
    config = configure(tmp_path, {"delimiter": "tab"}, ["nothing"])
    assert "as in `data.encoding: cp1252`" in cli("stream", config, "--until", day(0)).error
    config = configure(tmp_path, {"delimiter": "tab", "encoding": "Windows-1252"}, ["nothing"])
    assert cli("stream", config, "--until", day(0), "--json").json["slices"][0]["examples"] == 1


def test_slices_come_from_a_web_server_whose_password_stays_out_of_messages(tmp_path):
    pytest.importorskip("aiohttp")
    put_days(tmp_path, 2, rows=10)
    put(tmp_path, day(2), [*triples(2, 10), ("alone",)])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            place = f"127.0.0.1:{server.server_port}/slices"
            config = configure(tmp_path, {"path": f"http://ann:secret@{place}"}, ["nothing"])
            assert [one["examples"] for one in gm.stream.run(config, until=day(1))["slices"]] == [10, 10]
            with pytest.raises(gm.InputError, match=f"^http://ann@{place}/{day(2)}/part.tsv, line 11"):
                gm.stream.run(config, until=day(2))
        finally:
            server.shutdown()


def test_a_broken_connection_is_made_anew(tmp_path):
    class Fragile(MemoryFileSystem):
        protocol, made = "fragile", 0

        def __init__(self, **options):
            super().__init__(**options)
            self.number = Fragile.made = Fragile.made + 1

        def ls(self, *arguments, **options):
            if self.number == 1:
                raise EOFError("the server closed the connection")
            return super().ls(*arguments, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("fragile://"))

    fsspec.register_implementation("fragile", Fragile, clobber=True)
    fsspec.filesystem("memory").pipe(f"{tmp_path}/{day(0)}/part.tsv", b"a\tb\tc\n")
    config = configure(tmp_path, {"path": f"fragile://{tmp_path}", "poll": 0.01}, ["nothing"])
    assert gm.stream.run(config, until=day(0))["slices"][0]["examples"] == 1


@pytest.mark.parametrize(
    ("times", "interval", "labels"),
    [
        ([1999, 2001], "1y", ["1999", "2001"]),
        ([20141101, 20141102], "1d", ["20141101", "20141102"]),
        ([1414834200, 1414837800], "1h", ["20141101/0900", "20141101/1000"]),
        ([1414834200000, 1414920600000], "1d", ["20141101", "20141102"]),
        ([3, 25.5], 10, ["0", "20"]),
    ],
)
def test_the_times_of_a_table(tmp_path, times, interval, labels):
    (tmp_path / "edges.csv").write_text("src,dst,time\n" + "".join(f"1,2,{time}\n" for time in times))
    assert taken(tmp_path, None, {"path": "edges.csv", "kind": "edges"}, interval=interval) == [(x, 1) for x in labels]


@pytest.mark.parametrize("data", [{}, {"path": "all.tsv"}])
def test_what_lies_before_the_start_can_be_one_first_slice(tmp_path, data):
    put_days(tmp_path, 4, rows=5)
    (tmp_path / "all.tsv").write_text("".join(f"a\tr\tb\t2014-11-0{1 + n % 4}\n" for n in range(20)))
    data |= {"start": day(2), "end": day(3)}
    assert taken(tmp_path, None, data, out="without") == [(day(2), 5), (day(3), 5)]
    assert taken(tmp_path, None, data | {"history": "earlier"}) == [("history", 10), (day(2), 5), (day(3), 5)]


@pytest.mark.parametrize("written", ["1d", "6h", "90s", "2w", "3mo", "1y", 7])
def test_a_label_names_its_own_slice(written):
    interval = Interval.parse(written)
    for index in range(-3, 40):
        assert interval.index(interval.span(interval.label(index)).start) == index
