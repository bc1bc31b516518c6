"""Wrong dates, honest gaps, and data that comes late or in pieces."""

import gzip
import sys
import threading
import time
from datetime import date, timedelta

import msgspec
import pytest

import graphmill as gm
from graphmill.stream.feeds import gaps
from graphmill.stream.feeds.arrivals import Waiting
from graphmill.stream.feeds.feed import Feed
from graphmill.stream.ledger import LEDGER, read_ledger
from graphmill.support.documents import write_document
from tests.stream.test_sources import taken
from tests.streams import KGE, configure, day, latest, put, put_days, stored, triples

STRAY = [("stray", "r0", "e1")]
FUTURE = f"{date.today().year + 36}0302"


@pytest.fixture
def drain(monkeypatch):
    """Runs a stream without `--until`, up to where it would wait for more. Gives the labels in its log."""
    following = Feed.next

    def next_or_end(feed, timeout):
        item = following(feed, timeout)
        return None if isinstance(item, Waiting) and item.reason else item

    monkeypatch.setattr(Feed, "next", next_or_end)
    return lambda config: [one["label"] for one in gm.stream.run(config)["slices"]]


def write(folder, source, slices):
    """As folders, or as one table. Returns the config's `data`."""
    if source == "folders":
        for label, rows in slices.items():
            put(folder, label, rows)
        return {}
    lines = ("\t".join([*row, f"{at[:4]}-{at[4:6]}-{at[6:]}"]) + "\n" for at, rows in slices.items() for row in rows)
    (folder / "all.tsv").write_text("".join(lines))
    return {"path": "all.tsv"}


def days(*numbers):
    return {day(number): triples(number, 20) for number in numbers}


def as_format_1(out):
    fields = msgspec.to_builtins(read_ledger(out))
    fields["cursor"] = {key: fields["cursor"][key] for key in ("index", "first", "taken", "features", "headings")}
    old = msgspec.defstruct("Old", [key for key in fields if key not in ("version", "fallback")])
    write_document(out / LEDGER, old(*map(fields.get, old.__struct_fields__)), "graphmill-stream", 1)


@pytest.mark.parametrize("source", ["folders", "table"])
@pytest.mark.parametrize("strays", [[FUTURE], [FUTURE, FUTURE[:-1] + "3"], ["20241102"], ["20241102", FUTURE]])
def test_a_stray_date_waits_with_a_notice(tmp_path, drain, caplog, source, strays):
    for count in 1, 3:
        data = write(tmp_path, source, days(*range(count)) | dict.fromkeys(strays, STRAY))
        assert drain(configure(tmp_path, data, ["nothing"])) == [*days(*range(count))]
    assert f"the slice {strays[0]}" in caplog.text and "so it waits" in caplog.text
    assert taken(tmp_path, strays[0], data)[-1] == (strays[0], 1)


@pytest.mark.parametrize("source", ["folders", "table"])
@pytest.mark.parametrize("numbers", [(0, 1, 9), (0, 1, 400), (0, 3000, 3001), (0, 1000, 2000, 3500)])
def test_an_honest_gap_stalls_nothing(tmp_path, drain, caplog, source, numbers):
    assert drain(configure(tmp_path, write(tmp_path, source, days(*numbers)), ["nothing"])) == [*days(*numbers)]
    assert "waits" not in caplog.text and "late" not in caplog.text.replace(str(tmp_path), "")


@pytest.mark.parametrize("offsets", [(-4000, 0), (-1, 0, 1, 2, 3), (9000, 9001, 9005)])
def test_todays_slice_and_a_stream_of_invented_dates_are_no_strays(tmp_path, drain, offsets):
    today = date(1970, 1, 1) + timedelta(seconds=time.time())
    slices = {f"{today + timedelta(offset):%Y%m%d}": STRAY for offset in offsets}
    assert drain(configure(tmp_path, write(tmp_path, "folders", slices), ["nothing"])) == [*slices]


def test_a_time_in_another_unit_or_for_never_is_a_stray_too(tmp_path):
    for out, times in ("a", [1414834200, 1414920600, 1414920600000]), ("b", ["2014-11-01", "2014-11-02", "9999-12-31"]):
        (tmp_path / "edges.csv").write_text("src,dst,time\n" + "".join(f"1,2,{time}\n" for time in times))
        assert taken(tmp_path, None, {"path": "edges.csv", "kind": "edges"}, out=out) == [(day(0), 1), (day(1), 1)]


@pytest.mark.parametrize("source", ["folders", "table"])
@pytest.mark.parametrize("stray", [day(365), FUTURE])
def test_a_misdated_slice_that_was_learned_is_undone_when_the_data_goes_on(tmp_path, drain, monkeypatch, source, stray):
    keys = {"executor": [KGE], "store": {"expire_after": 30} if stray != FUTURE else {}}
    config = configure(tmp_path, write(tmp_path, source, days(0, 1) | {stray: STRAY}), **keys)
    with monkeypatch.context() as patch:
        if stray == FUTURE:  # as the release did
            patch.setattr(gaps, "why_it_waits", lambda *_: None)
        assert drain(config)[-1] == stray
    if stray == FUTURE:
        as_format_1(tmp_path / "published")
    for count in 3, 4:
        data = write(tmp_path, source, days(*range(count)) | {stray: STRAY})
        assert drain(config)[3:] == [*days(*range(2, count))]
    gm.stream.run(configure(tmp_path, data, out="clean", **keys), until=day(3))
    assert stored(tmp_path / "published") == stored(tmp_path / "clean")
    assert latest(tmp_path / "published") == latest(tmp_path / "clean")


def test_a_stream_that_began_with_a_misdated_slice_begins_again(tmp_path, drain):
    put(tmp_path, FUTURE, STRAY)
    config = configure(tmp_path, executor=[KGE])
    assert drain(config) == []
    gm.stream.run(config, until=FUTURE)
    put_days(tmp_path, 2)
    assert drain(config) == [FUTURE, day(0), day(1)] and STRAY[0] not in stored(tmp_path / "published")


@pytest.mark.parametrize("source", ["folders", "table"])
def test_a_slice_older_than_the_first_is_learned_or_named(tmp_path, caplog, source):
    taken(tmp_path, day(40), write(tmp_path, source, days(40)))
    data = write(tmp_path, source, days(40, 38, 1, 41))
    last = gm.stream.run(configure(tmp_path, data, ["nothing"]), until=day(41))["slices"][-1]
    assert last["late_examples"] == 20 and len(last["left_out"]) == 1
    assert "over 24 slices late" in caplog.text


def test_a_longer_late_learns_nothing_twice(tmp_path, caplog):
    put_days(tmp_path, 6, rows=5)
    taken(tmp_path, day(4), {"late": 1})
    taken(tmp_path, day(5))
    assert len(stored(tmp_path / "published")) == 30 and "came" not in caplog.text


@pytest.mark.parametrize("source", ["folders", "table"])
def test_rows_that_are_added_to_a_learned_file_are_learned_once(tmp_path, source):
    rows = triples(0, 30)
    taken(tmp_path, day(0), write(tmp_path, source, {day(0): rows[:12]}))
    for count in 2, 3:
        taken(tmp_path, day(count - 1), write(tmp_path, source, days(*range(count)) | {day(0): rows}))
    assert stored(tmp_path / "published") == sorted(rows + triples(1, 20) + triples(2, 20))
    data = write(tmp_path, source, days(0, 1, 2, 3) | {day(0): triples(9, 31)})
    last = gm.stream.run(configure(tmp_path, data, ["nothing"]), until=day(3))["slices"][-1]
    assert last["late_examples"] == 0 and "rewritten" in last["left_out"][0]


@pytest.mark.parametrize("how", ["open", "mid-line", "compressed", "table", "history"])
def test_a_writer_that_pauses_is_waited_for(tmp_path, how):
    if how in ("open", "table", "history") and sys.platform != "linux":
        pytest.skip("only Linux tells that a file is open")
    line = b"a\tr\tbcd\t2014-11-01\n" if how == "table" else b"a\tr\tbcd\n"
    content = gzip.compress(line * 10) if how == "compressed" else line * 10
    path = put(tmp_path, day(0), [], "part.tsv.gz" if how == "compressed" else "part.tsv")
    put(tmp_path, day(1), [])
    cut = len(content) // 2 - 2 * (how == "mid-line")
    file = path.open("wb", buffering=0)
    file.write(content[:cut])
    if how in ("mid-line", "compressed"):
        file.close()

    def finish():
        with file if not file.closed else path.open("ab") as rest:
            rest.write(content[cut:])

    threading.Timer(0.7, finish).start()
    data = {"table": {"path": str(path)}, "history": {"start": day(1), "history": "earlier"}}.get(how, {})
    taken(tmp_path, day(how == "history"), data | {"settle": 0.25})
    assert stored(tmp_path / "published") == [("a", "r", "bcd")] * 10
