"""Streams of labelled edges, of several labels and of numbers, whose labels may come late."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features.tables import Tables
from graphmill.sources.segment_rows import SegmentRows
from graphmill.stream.tasks.base import StreamTask
from graphmill.stream.versions import OpenVersion, slice_end
from tests.serving import serving
from tests.streams import configure, day, latest
from tests.streams_of_tables import LABELS, mean, payments, put_payments, put_table, run

DATA = {"two_sided": True, "edge_label": "fraud"}
ONCE = LABELS | {"refit_every": "never"}
LATER = {"start": day(4), "history": "earlier"}


def imported(cli, folder, rows, *flags):
    rows.to_csv(folder / "old.csv", index=False)
    assert cli("import", folder / "store", "--edges", folder / "old.csv", "--time", "time", *flags).status == 0
    return folder / "store"


@pytest.mark.parametrize("sides", [["--two-sided"], ["--one-sided"], ["--one-sided", "--undirected"]])
def test_a_run_goes_on_as_a_stream_and_answers_as_it_would_on_the_newer_store(cli, tmp_path, sides):
    flags = "--src", "user", "--dst", "shop", "--edge-label", "fraud", *sides
    store = imported(cli, tmp_path, pd.concat(map(payments, range(5))), *flags)
    gm.train(store, tmp_path / "run", model=["trees"], budget="10s")
    put_payments(tmp_path, [5, 6])
    data = {"edge_label": "fraud", "src": "user", "dst": "shop", "one_sided": len(sides) > 1 or "one" in sides[0]}
    slices = run(tmp_path, 6, data, ONCE | {"warm_start": "run"})
    assert mean(slices, "auc") > 0.8 > mean(slices, "constant_auc")

    (tmp_path / "newer").mkdir()
    newer = imported(cli, tmp_path / "newer", pd.concat(map(payments, range(7))), *flags, "--encoding-from", store)
    ours, theirs = gm.predict(tmp_path / "published"), gm.predict(tmp_path / "run", store=newer)
    assert ours["id"].to_pylist() == theirs["id"].to_pylist()
    np.testing.assert_allclose(ours["probability"], theirs["probability"], atol=1e-5)


def test_labels_that_come_late_are_unknown_until_then_however_they_are_given(tmp_path):
    """In files of their own, by a delay, or by a column of times."""
    for number in range(8):
        put_table(tmp_path, number, payments(number).drop(columns="fraud"))
        if number >= 2:
            rows = payments(number - 2)
            put_table(tmp_path, number, rows[["id", "fraud"]].assign(time=rows.time + pd.Timedelta("2D")), "labels.csv")
    rows = pd.concat(map(payments, range(8)))
    rows.to_csv(tmp_path / "all.csv", index=False)
    rows.assign(judged=rows.time + pd.Timedelta("2D")).to_csv(tmp_path / "judged.csv", index=False)
    flipped = rows.assign(fraud=np.where(rows.time >= pd.Timestamp(day(6)), 1 - rows.fraud, rows.fraud))
    flipped.to_csv(tmp_path / "flipped.csv", index=False)
    ways = {
        "files": {},
        "delay": {"path": "all.csv", "label_delay": "2d"},
        "column": {"path": "judged.csv", "label_time": "judged"},
        "flipped": {"path": "flipped.csv", "label_delay": "2d"},
    }
    logs = {
        out: run(tmp_path, 7, DATA | {"start": day(6), "history": "earlier"} | own, ONCE, out=out)
        for out, own in ways.items()
    }
    assert [entry["metrics"].get("examples") for entry in logs["delay"]] == [None, 150, 150]
    assert mean(logs["delay"], "auc") > 0.75
    wanted = gm.predict(tmp_path / "delay")
    for out in "column", "flipped":
        assert latest(tmp_path / out) == latest(tmp_path / "delay") and gm.predict(tmp_path / out) == wanted
    assert [entry["metrics"].get("examples") for entry in logs["files"]] == [None, 150, 150]
    assert mean(logs["files"], "auc") == pytest.approx(mean(logs["delay"], "auc"), abs=0.05)
    labels = [
        gm.open(tmp_path / out / "store").edge_sets["user:to:shop"].columns["label"] for out in ("files", "delay")
    ]
    assert (labels[0].codes >= 0).sum() == 6 * 150 and (labels[0].codes == labels[1].codes)[labels[0].codes >= 0].all()


def test_trees_are_refitted_as_the_labels_grow_and_follow_a_change(tmp_path):
    """Its rows have no times but their slices', which are plain numbers."""
    for number in range(8):
        rows = payments(number).drop(columns="time")
        changed = (rows.channel == "app") ^ (np.arange(150) % 10 == 0)
        put_table(tmp_path, number, rows if number < 2 else rows.assign(fraud=changed * 1))
    stream, frozen = (
        run(tmp_path, 7, DATA, LABELS | own, out=out, interval=1)
        for out, own in (("published", {}), ("frozen", {"epochs": 0}))
    )
    assert mean(stream[-2:], "auc") > 0.8 > 0.7 > mean(frozen[-2:], "auc")
    assert [entry["delta_bytes"] > 10_000 for entry in stream] == [1, 1, 1, 0, 1, 0, 0, 1]

    out = tmp_path / "published"
    version = OpenVersion.read(out, 7)
    assert slice_end(version.ledger, version.entry) == version.model.notes["until"]
    assert gm.evaluate(out, version=7)["test_auc"] == stream[-1]["metrics"]["auc"]
    assert (
        gm.evaluate(out, examples=put_table(tmp_path / "apart", 9, payments(9).drop(columns="time")))["test_auc"] < 0.7
    )
    assert gm.explain(out)["columns"][0]["column"] == "channel"
    assert len(gm.predict(out, version=2)) == 300
    with serving(out) as client:
        [answer] = client.ask("predict", ids=["p7-3"])["predictions"]
        assert answer["probability"] == pytest.approx(gm.predict(out, ids=["p7-3"])["probability"][0].as_py())
        assert client.ask("explain", ids=["p7-3"])["version"] == 8


def check_new_edges(client, rows):
    """One that is sent as new, at its own time, gets the answer that it has in the store."""
    for row in rows.itertuples():
        edge = {"source": row.user, "target": row.shop, "features": {"amount": row.amount, "channel": row.channel}}
        [new], [stored] = (
            client.ask("predict", **asked)["predictions"]
            for asked in ({"edges": [edge], "at": str(row.time)}, {"ids": [row.id]})
        )
        assert new["probability"] == pytest.approx(stored["probability"], abs=1e-5)
    assert client.ask("predict", edges=[edge])["predictions"][0]["probability"] != new["probability"]
    return edge


def test_trees_judge_a_payment_that_is_not_stored(tmp_path):
    """Later days have amounts and a channel that the first file's encoding does not."""
    for number in range(5):
        rows = payments(number)
        if number:
            rows.loc[::10, ["channel", "fraud"]] = "phone", 1
            rows["amount"] *= 1000
        put_table(tmp_path, number, rows)
    run(tmp_path, 4, DATA | LATER, ONCE)
    with serving(tmp_path / "published") as client:
        edge = check_new_edges(client, rows[100::7])
        phone, web = (edge | {"features": {"amount": 1, "channel": one}} for one in ("phone", "web"))
        found = client.ask("predict", edges=[phone, edge | {"source": "nobody"}, web], skip_unknown=True)
        assert found["unknown"] == ["nobody"] and [row["id"] for row in found["predictions"]] == [0, 2]
        assert found["predictions"][0]["probability"] > 0.5 > found["predictions"][1]["probability"]
        assert "edges[0], feature 'amount'" in client.refusal("predict", edges=[edge | {"features": {"amount": "x"}}])
        assert "at soon" in client.refusal("predict", edges=[edge], at="soon")


def test_a_node_is_predicted_with_the_labels_that_the_last_slice_brought(tmp_path):
    """They are known at its end, after all its edges. Each node links to one of its class among the latest."""
    random = np.random.default_rng(0)
    classes = random.integers(2, size=360)
    for number in range(6):
        ids, earlier = np.arange(60 * number, 60 * number + 60), np.arange(60) + 60 * max(0, number - 1)
        alike = [random.choice(earlier[classes[earlier] == classes[one]]) for one in ids]
        put_table(tmp_path, min(number, 4), pd.DataFrame({"src": ids, "dst": alike}), f"edges-{number}.csv")
        if number < 5:
            put_table(tmp_path, number, pd.DataFrame({"id": ids, "label": classes[ids]}), "labels.csv")
    run(tmp_path, 4, {"kind": "edges"} | LATER, ONCE)
    assert gm.predict(tmp_path / "published", ids=ids.tolist())["prediction"].to_pylist() == classes[ids].tolist()


def test_a_new_edge_is_judged_with_the_labels_that_the_last_slice_brought(tmp_path):
    for number in range(5):
        rows = payments(number).assign(fraud=lambda rows, number=number: ((rows.shop + number // 2) % 4 == 0) * 1)
        put_table(tmp_path, number, rows.drop(columns="fraud"))
        put_table(tmp_path, number, rows[["id", "fraud"]], "labels.csv")
    run(tmp_path, 4, DATA | LATER, ONCE)
    edges = [{"source": at // 8, "target": at, "features": {"amount": 5, "channel": "web"}} for at in range(40)]
    with serving(tmp_path / "published") as client:
        now, midnight, before = (
            client.ask("predict", edges=edges, **at)["predictions"]
            for at in ({}, {"at": "2014-11-06"}, {"at": "2014-11-05 23:59:59"})
        )
    assert now == midnight != before


def test_a_network_learns_from_each_slice(tmp_path):
    put_payments(tmp_path, 6)
    executor = {"class": "gnn", "task": "edge", "model": "sage", "budget": "5s", "hidden": 16, "refit_every": "never"}
    assert mean(run(tmp_path, 5, DATA | LATER, executor), "auc") > 0.6
    before, after = (latest(tmp_path / "published", number)[1] for number in (2, 3))
    changed = {name.rpartition("/")[2] for name in after if before.get(name) != after[name]}
    assert "model.safetensors" in changed and "features.json" not in changed
    assert "inputs.safetensors" in "".join(gm.export(tmp_path / "published", tmp_path / "exported")["files"])
    with serving(tmp_path / "published") as client:
        assert client.vectors(ids=[3], type="user")
        assert client.ask("suggest", text="p3-14")["suggestions"][0]["id"] == "p3-14"
        check_new_edges(client, payments(5)[::50])


def test_edges_take_numbers_and_several_labels(tmp_path):
    for number in range(6):
        rows = payments(number).drop(columns="fraud")
        noise = np.random.default_rng(number).random((2, len(rows)))
        rows["tip"] = (rows.shop % 4 + noise[0]).round(3)
        rows["tags"] = np.char.add(
            np.where((rows.shop % 2 == 0) ^ (noise[1] < 0.1), "even", "odd"),
            np.where(rows.amount * (0.5 + noise[0]) > 20, ";large", ""),
        )
        put_table(tmp_path, number, rows)
    data = {"two_sided": True, "edge_features": "amount"} | LATER
    numbers = run(tmp_path, 5, data | {"edge_label": "tip"}, ONCE, out="tips")
    assert mean(numbers, "mae") < 0.5 * mean(numbers, "constant_mae")
    several = run(tmp_path, 5, data | {"edge_label": "tags", "label_separator": ";"}, ONCE, out="tags")
    assert mean(several, "loss") < 0.8 * mean(several, "constant_loss")
    assert gm.open(tmp_path / "tags/store").edge_sets["user:to:shop"].columns["label"].names.tolist() == [
        "even",
        "large",
        "odd",
    ]


def test_nodes_take_several_labels(tmp_path):
    random = np.random.default_rng(0)
    for number in range(6):
        ids = np.arange(80 * number, 80 * number + 80)
        x = random.normal(size=(2, 80)).round(2)
        nodes = pd.DataFrame(
            {
                "id": ids,
                "x": x[0],
                "y": x[1],
                "a": x[0] + random.normal(0, 0.5, 80) > 0,
                "b": x[1] + random.normal(0, 0.5, 80) > 0,
            }
        )
        put_table(tmp_path, number, nodes, "nodes.csv")
        put_table(tmp_path, number, pd.DataFrame({"src": ids, "dst": random.integers(ids[-1] + 1, size=80)}))
    slices = run(
        tmp_path, 5, {"kind": "edges", "label": ["a", "b"]} | LATER, {"class": "gnn", "model": "trees", "budget": "5s"}
    )
    assert mean(slices, "loss") < 0.8 * mean(slices, "constant_loss")
    assert len(gm.predict(tmp_path / "published", version=2)) == 400


def test_a_guessed_column_that_gives_the_label_away_is_left_out(tmp_path, caplog):
    for number in range(5):
        rows = payments(number)
        put_table(tmp_path, number, rows.assign(refunded=rows.fraud * 7))
    assert mean(run(tmp_path, 4, DATA | LATER, ONCE), "auc") < 0.97
    assert "the column 'refunded'" in caplog.text


def test_expired_labels_do_not_count_while_a_segment_still_has_them(tmp_path):
    """Refits and replays go by the count, and a restart merges segments at other times."""
    for number in range(3):
        put_table(tmp_path, number, payments(number, rows=5))
    run(tmp_path, 2, DATA, ONCE)
    history, since = OpenVersion.read(tmp_path / "published").segments(), pd.Timestamp(day(1)).value // 1000
    rows = SegmentRows(history.segments, history.formats, since, 2 * since)
    assert rows.count_labels("user:to:shop") == rows.count("user:to:shop") == 10
    assert rows.known_since("user:to:shop", 2 * since, 10) > since > rows.known_since("user:to:shop", 2 * since, 11)
    assert rows.labelled("user:to:shop", rows.known_since("user:to:shop", 2 * since, 7)).tolist() == [*range(3, 10)]


def test_edges_that_have_all_expired_keep_their_columns(tmp_path):
    """A model that reads them goes on, as one type of edge falls silent."""
    put_table(tmp_path, 0, payments(0, rows=10).assign(weight=2.0))
    for number in 1, 2, 3:
        (tmp_path / "slices" / day(number)).mkdir()
    for last in 0, 3:
        run(tmp_path, last, DATA | {"weight": "weight"}, ONCE, store={"expire_after": "1d"})
    edges = Tables(gm.open(tmp_path / "published/store"))["user:to:shop"]
    kinds = {name: cells.kind for name, cells in edges.columns.items()}
    assert not edges.count and kinds == {"amount": "number", "channel": "category", "weight": "number"}


def test_a_row_that_comes_again_keeps_its_cells_and_takes_the_label(tmp_path):
    rows = payments(0)
    put_table(tmp_path, 0, rows.assign(fraud=None))
    put_table(tmp_path, 1, rows.assign(amount=-1))
    run(tmp_path, 1, DATA, ONCE)
    edges = gm.open(tmp_path / "published/store").edge_sets["user:to:shop"].columns
    order = np.argsort(edges["row"])
    np.testing.assert_allclose(edges["uncoded"][order, 0], rows.amount, rtol=1e-6)
    assert edges["label"].codes[order].tolist() == rows.fraud.tolist()
    assert (edges["label_time"] >= pd.Timestamp(day(1)).value // 1000).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop(columns="amount"), "'amount'"),
        (lambda rows: rows.assign(amount=["lots", *rows.amount[1:]]), "line 2"),
        (lambda rows: rows.assign(time=["soon", *rows.time[1:]]), "line 2"),
        (lambda rows: rows.assign(user=[None, *rows.user[1:]]), "the id is blank"),
    ],
)
def test_a_bad_slice_is_named_and_nothing_of_it_is_kept(cli, tmp_path, change, message):
    put_table(tmp_path, 0, payments(0, rows=10))
    path = put_table(tmp_path, 1, change(payments(1)))
    error = cli("stream", configure(tmp_path, DATA, [ONCE]), "--until", day(1)).error
    assert str(path) in error and message in error
    assert gm.open(tmp_path / "published/store").num_edges == 20


def test_two_ranks_publish_what_one_does(tmp_path, spawn):
    put_payments(tmp_path, 6)
    alone = run(tmp_path, 5, DATA, LABELS, out="alone")
    config = configure(tmp_path, DATA, ["evaluate", LABELS])
    stdout, stderr = spawn("stream", config, "--until", day(5), "--procs", 2, "--json").communicate()
    assert stdout, stderr
    assert json.loads(stdout)["slices"][5]["metrics"] == pytest.approx(alone[5]["metrics"])
    assert "auc" in alone[5]["metrics"] and gm.predict(tmp_path / "published").equals(gm.predict(tmp_path / "alone"))


@pytest.mark.parametrize("apart", [False, True])
def test_a_label_that_comes_again_is_not_scored_and_keeps_its_time(tmp_path, apart):
    """Each day's export lists the days before it too, and the last corrects a label."""
    for number in range(4):
        rows = pd.concat(map(payments, range(number + 1)), ignore_index=True)
        rows.loc[0, "fraud"] ^= number == 3
        put_table(tmp_path, number, payments(number).drop(columns="fraud") if apart else rows)
        if apart:
            put_table(tmp_path, number, rows[["id", "fraud"]], "labels.csv")
    slices = run(tmp_path, 3, DATA | {"start": day(2), "history": "earlier"}, ONCE)
    assert [entry["metrics"].get("examples") for entry in slices] == [None, 150, 150]
    edges = gm.open(tmp_path / "published/store").edge_sets["user:to:shop"].columns
    order = np.argsort(edges["row"])
    days = (edges["label_time"][order] - pd.Timestamp(day(0)).value // 1000) // (86_400 * 10**6)
    assert days[0] == 3 and (days[300:] == np.repeat([2, 3], 150)).all() and (days[1:300] <= 1).all()
    assert edges["label"].codes[order].tolist() == rows.fraud.tolist()
    assert "amount" in {column["column"] for column in gm.explain(tmp_path / "published")["columns"]}
    asked = put_table(tmp_path / "apart", 0, payments(1))
    assert gm.evaluate(tmp_path / "published", examples=asked)["examples"] == {"test": 150}


def test_a_refit_validates_on_the_last_of_a_few_days(tmp_path):
    """A user's label holds for a day and tells nothing of the next, which a random split would not show."""
    for number in range(4):
        rows, draws = payments(number, 500), np.random.default_rng(100 + number)
        put_table(tmp_path, number, rows.assign(time=rows.time.dt.date, fraud=(draws.random(50) < 0.4)[rows.user] * 1))
    slices = run(tmp_path, 3, DATA | {"start": day(3), "history": "earlier"}, ONCE)
    assert mean(slices, "loss") < 1.15 * mean(slices, "constant_loss")


def test_a_refit_on_nodes_validates_on_the_last_of_a_few_days(tmp_path):
    random = np.random.default_rng(0)
    for number in range(4):
        ids, size = np.arange(100 * number, 100 * number + 100), random.normal(size=100).round(2)
        nodes = pd.DataFrame({"id": ids, "size": size, "label": (size + random.normal(size=100) > 0) * 1})
        put_table(tmp_path, number, nodes, "nodes.csv")
        put_table(tmp_path, number, pd.DataFrame({"src": ids, "dst": random.integers(ids[-1] + 1, size=100)}))
    run(tmp_path, 3, {"kind": "edges"}, LABELS | {"refit_every": 3})
    version = OpenVersion.read(tmp_path / "published")
    examples = pd.read_parquet(StreamTask.of(version.model, version.segments()).run.path / "data/examples.parquet")
    assert sorted(examples.id[examples.split == "valid"].astype(int)) == [*range(300, 400)]


def test_the_scratch_of_a_killed_process_is_removed_by_the_next(tmp_path):
    script = "from graphmill.support.folders import *; own = ScratchFolder(); print(own.path, flush=True); input()"

    def start():
        env, pipes = os.environ | {"TMPDIR": str(tmp_path)}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", script], env=env, text=True, **pipes)
        return process, Path(process.stdout.readline().strip())

    (killed, left), (living, held) = start(), start()
    killed.kill()
    killed.communicate()
    for folder in left, held:
        os.utime(folder, (0, 0))
    start()[0].communicate("\n")
    assert [*tmp_path.glob("graphmill-*")] == [held]
    living.communicate("\n")
    assert not held.exists()


def test_a_stream_that_starts_from_a_store_drops_no_labels(cli, tmp_path):
    imported(cli, tmp_path, payments(0, rows=10), "--two-sided", "--edge-label", "fraud")
    put_payments(tmp_path, [1])
    data = {"two_sided": True, "history": "store"}
    assert "`data.edge_label`" in cli("stream", configure(tmp_path, data, [ONCE]), "--until", day(1)).error
    run(tmp_path, 1, data | DATA, ONCE)
    assert (gm.open(tmp_path / "published/store").edge_sets["user:to:shop"].columns["label"].codes >= 0).sum() == 160
