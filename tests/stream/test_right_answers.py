"""Nothing from the future, no label among the features, and labels, ids and columns as people mean them."""

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.sources.segment_sampler import SegmentSampler
from graphmill.store.records import hash_ids, strings
from tests.serving import serving
from tests.stream.test_nodes import EDGES, GNN
from tests.stream.test_store import NAMES, grow
from tests.streams import KGE, configure, day, latest, put, put_days


def put_people(folder, days, columns, size=60, name="nodes.tsv"):
    """Edges are noise. `columns(rng, coin, day)` gives a day's columns by name."""
    for number in range(days):
        rng, count = np.random.default_rng(number), size[number] if isinstance(size, list) else size
        ids, coin = [f"n{number}-{at}" for at in range(count)], rng.permutation(count) % 2
        table = {"id": ids} | columns(rng, coin, number)
        put(folder, day(number), [list(table), *zip(*table.values(), strict=True)], name)
        put(folder, day(number), [("src", "dst"), *zip(rng.permutation(ids), ids, strict=True)], "edges.tsv")


def learn(folder, days, data=None, out="published", **options):
    config = configure(folder, EDGES | (data or {}), ["evaluate", GNN | options], out=out)
    return [one["metrics"] for one in gm.stream.run(config, until=day(days - 1))["slices"]]


def model_of(folder, out="published"):
    return gm.stream.Subscriber(folder / out).model


@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE"])
def test_a_seed_sees_the_store_as_it_was_at_its_time(tmp_path, kind):
    rng, ids = np.random.default_rng(0), strings(NAMES)
    pieces = [(rng.integers(0, 12, (9, 2)), rng.integers(0, 12, 4)) for _ in range(7)]
    model, times = getattr(gm.nn, kind)(1, 8, 3, layers=2).eval(), rng.integers(0, 7, 12)

    def outputs(count, times):
        (store := tmp_path / f"{count}-{times is None}").mkdir()
        around = SegmentSampler(grow(store, pieces[:count]), 1, lambda *_: None)
        blocks, features, *_ = around.sample(ids, hash_ids(ids), times, [3, 3], 0, 0)
        return model(blocks, torch.from_numpy(features[blocks[0].host.sources]))

    now = outputs(7, times)
    for time in set(times.tolist()):
        torch.testing.assert_close(now[times == time], outputs(time + 1, None)[times == time])


@pytest.mark.parametrize("source", ["table", "folders", "nodes beside folders", "store"])
def test_edges_that_follow_a_label_do_not_give_it_away(tmp_path, cli, source):
    """A collector contacts the bad accounts an hour after their date."""
    rng, edges, nodes = np.random.default_rng(0), [], []
    for number in range(3):
        date, ids, bad = f"2014-11-0{number + 1}", [f"n{number}-{at}" for at in range(300)], rng.integers(0, 2, 300)
        nodes += [[(one, "ab"[coin], 1, f"{date} 10:00") for one, coin in zip(ids, bad, strict=True)]]
        nodes[-1] += [("collector", "", 9, f"{date} 01:00")] * (number == 0)
        edges += [[("signup", one, f"{date} 09:00") for one in ids]]
        edges[-1] += [("collector", one, f"{date} 11:00") for one in np.array(ids)[bad == 1]]
    heads, data = (("src", "dst", "time"), ("id", "label", "x", "time")), {"undirected": False}
    for number in range(3):
        put(tmp_path, day(number), [heads[0], *edges[number]], "edges.tsv")
        if source in ("folders", "store"):
            put(tmp_path, day(number), [heads[1], *nodes[number]], "nodes.tsv")
    days = 1 if source == "store" else 3
    files = [
        put(tmp_path, "..", [head, *(row for rows in table[:days] for row in rows)], name)
        for head, table, name in zip(heads, (edges, nodes), ("e.tsv", "n.tsv"), strict=True)
    ]
    if source == "store":
        flags = "--edges", files[0], "--nodes", files[1], "--time", "time", "--split", "random"
        assert cli("import", tmp_path / "store", *flags).status == 0
        data |= {"history": "store", "start": day(1)}
    elif source != "folders":
        data |= {"nodes": "n.tsv"} | ({"path": "e.tsv"} if source == "table" else {})
    honest = learn(tmp_path, 3, data)
    assert 0.4 < honest[-1]["auc"] < 0.6 and min(one["train_loss"] for one in honest) > 0.65
    assert learn(tmp_path, 3, data, "leaky", as_of="end")[-1]["auc"] > 0.99


def test_later_rows_of_a_table_change_no_earlier_version(tmp_path):
    put(tmp_path, "..", [("src", "dst", "time"), *((f"n{n}", f"n{n // 2}", day(n // 30)) for n in range(90))], "e.tsv")
    for out, wild in ("plain", 5), ("wild", 1e8):
        rows = [
            (f"n{n}", n % 2, "" if n == 3 else n if n < 60 else wild, f"t{n % 3 + wild * (n >= 60)}", day(n // 30))
            for n in range(90)
        ]
        put(tmp_path, "..", [("id", "label", "age", "town", "time"), *rows], "n.tsv")
        learn(tmp_path, 3, {"path": "e.tsv", "nodes": "n.tsv"}, out)
    assert latest(tmp_path / "plain", 2) == latest(tmp_path / "wild", 2)


def test_a_history_that_reaches_into_the_stream_is_refused(tmp_path, cli):
    put_days(tmp_path, 2)
    table = put(tmp_path, "..", [(f"e{n}", "r", "e0", f"2014-11-0{1 + n % 2}") for n in range(20)], "all.tsv")
    assert cli("import", tmp_path / "store", "--triples", table, "--split", "none").status == 0
    assert "tell the future" in cli("stream", configure(tmp_path, {"history": "store"}), "--until", day(1)).error
    assert cli("stream", configure(tmp_path, {"history": "store", "start": day(1)}), "--until", day(1)).status == 0


def test_labels_that_precede_all_edges_are_asked_about(tmp_path):
    put(tmp_path, day(0), [("id", "label"), *((f"n{n}", "ab"[n % 2]) for n in range(60))], "nodes.tsv")
    put(tmp_path, day(1), [("src", "dst"), *((f"n{n}", f"n{n + 2}") for n in range(58))], "edges.tsv")
    with pytest.raises(gm.InputError, match="Say when the labels hold: `as_of: end`"):
        learn(tmp_path, 2)
    assert len(learn(tmp_path, 2, as_of="end")) == 2


def test_an_evaluate_that_stands_last_still_scores_unseen_data(tmp_path):
    put_days(tmp_path, 2)
    slices = gm.stream.run(configure(tmp_path, None, [KGE, "evaluate"]), until=day(1))["slices"]
    assert ["mrr" in one["metrics"] for one in slices] == [False, True]


@pytest.mark.parametrize("gaps", [False, True])
def test_units_an_outlier_and_a_tiny_first_slice_do_no_harm(tmp_path, gaps):
    def columns(rng, coin, number):
        income = 50_000 + 4000 * (rng.normal(size=len(coin)) + 3 * coin)
        income[0] = 1e12 if number == 3 else income[0]
        other = ["" if gaps and at == 0 else value for at, value in enumerate(rng.normal(size=len(coin)))]
        return {"label": coin, "income": income, "other": other}

    put_people(tmp_path, 5, columns, [1 + gaps, 100, 100, 100, 200])
    assert learn(tmp_path, 5)[-1]["auc"] > 0.95
    with serving(tmp_path / "published") as client:
        nodes = [{"features": {"income": income, "other": 0}} for income in (48_000, 64_000)]
        assert [row["prediction"] for row in client.ask("predict", nodes=nodes)["predictions"]] == ["0", "1"]


def test_the_order_of_columns_changes_nothing(tmp_path):
    def columns(rng, coin, number):
        table = {
            "label": coin,
            "b": rng.normal(size=60) + coin,
            "a": rng.normal(size=60),
            "c": rng.choice([*"xyz"], 60),
        }
        return {name: table[name] for name in (orders.permutation([*table]))}

    for out in "01":
        orders = np.random.default_rng(int(out))
        put_people(tmp_path, 3, columns)
        learn(tmp_path, 3, out=out)
    assert latest(tmp_path / "0") == latest(tmp_path / "1")


@pytest.mark.parametrize("first", [4, 200])
def test_a_copy_of_the_label_is_left_out_unless_it_is_named(tmp_path, caplog, first):
    def columns(rng, coin, number):
        status, refund = np.where(coin, "closed", "open"), np.where(coin, rng.integers(5, 500, len(coin)), "")
        return {"label": coin, "x": rng.normal(size=len(coin)), "status": status, "refund": refund}

    put_people(tmp_path, 3, columns, [first, 200, 400])
    assert 0.4 < learn(tmp_path, 3)[-1]["auc"] < 0.6
    assert all(any(name in line and "no feature" in line for line in caplog.messages) for name in ("status", "refund"))
    assert learn(tmp_path, 3, {"feature_columns": ["x", "status"]}, "named")[-1]["auc"] > 0.99


@pytest.mark.parametrize(
    ("rare", "usual", "options", "positive"),
    [
        ("fraud", "ok", {}, "fraud"),
        ("ant", "bee", {}, "ant"),
        ("no", "yes", {}, "yes"),
        ("a", "b", {"positive": "b"}, "b"),
    ],
)
def test_the_positive_class(tmp_path, caplog, rare, usual, options, positive):
    caplog.set_level("INFO", "graphmill")
    put_people(tmp_path, 2, lambda rng, *_: {"label": [rare] * 4 + [usual] * 56, "x": np.ones(60)})
    assert (learn(tmp_path, 2, **options)[-1]["f1"] > 0.9) == (positive == usual)
    assert f"the positive class is {positive!r}" in caplog.text
    with serving(tmp_path / "published") as client:
        assert (client.ask("predict", ids=["n0-9"])["predictions"][0]["probability"] > 0.5) == (positive == usual)


@pytest.mark.parametrize(
    ("days", "classes"),
    [
        ([["yes", "unknown"], ["no", "NA", "yes"]], ["yes", "no"]),
        ([["0", "1"], ["0.0", "1.0", ""]], ["0", "1"]),
        ([["0.0", "1.0", "2.0", "-1.0"], ["0", "2", "-1"]], ["0", "1", "2"]),
        ([["-1", "1"], ["1", "-1"]], ["-1", "1"]),
        ([["a", "b", "c"], ["a", "null"]], "add `data.unlabelled: 'null'`"),
    ],
)
def test_what_is_no_label_and_what_is_the_same_one(tmp_path, days, classes):
    put_people(tmp_path, 2, lambda rng, coin, number: {"label": np.resize(days[number], 60)})
    if isinstance(classes, str):
        with pytest.raises(gm.InputError, match=classes):
            learn(tmp_path, 2, epochs=1)
    else:
        learn(tmp_path, 2, epochs=1)
        assert model_of(tmp_path).notes["classes"] == classes


@pytest.mark.parametrize(
    ("days", "ids"),
    [
        ([[("1", "2")], [("1.0", "3"), ("2.0", "3")]], ["1", "2", "3"]),
        ([[("1.0", "2")], [("2.0", "1.0")]], ["1", "2"]),
        ([[("1.0", "2.0")], [("2", "3")]], ["1.0", "2.0", "3.0"]),
        ([[("1.0", "1"), ("1.5", "1")], [("2.0", "1")]], ["1", "1.0", "1.5", "2.0"]),
    ],
)
def test_ids_that_pandas_wrote_as_floats(tmp_path, days, ids):
    for number, rows in enumerate(days):
        put(tmp_path, day(number), [("src", "dst"), *rows])
        gm.stream.run(configure(tmp_path, EDGES, [KGE]), until=day(number))
    assert sorted(model_of(tmp_path).ids("entities")) == ids


@pytest.mark.parametrize("history", [False, True])
def test_prices_are_a_regression(tmp_path, cli, history):
    def columns(rng, coin, number):
        x, noise = rng.normal(size=(2, len(coin)))
        return {
            "rooms": x,
            "age": rng.normal(size=len(coin)),
            "label": (250_000 + 40_000 * x + 8000 * noise).astype(int),
        }

    put_people(tmp_path, 4, columns, [200 if history else 3, 200, 200, 200])
    if history:
        first = tmp_path / "slices" / day(0)
        cli("import", tmp_path / "store", "--edges", first / "edges.tsv", "--nodes", first / "nodes.tsv")
    metrics = learn(tmp_path, 4, {"history": "store", "start": day(1)} if history else {})
    assert metrics[1 if history else -1]["r2"] > 0.7
    assert gm.open(tmp_path / "published/store").columns["label"].dtype == np.float32
    with serving(tmp_path / "published") as client:
        [row] = client.ask("predict", nodes=[{"features": {"rooms": 1, "age": 0}}])["predictions"]
    assert row["prediction"] == pytest.approx(290_000, rel=0.05)


@pytest.mark.parametrize("model", ["sage", "gin", "gatv2"])
def test_features_that_come_after_the_first_slice_are_used(tmp_path, model):
    put_people(tmp_path, 4, lambda rng, coin, n: {"label": coin} | ({"x": rng.normal(size=60) + 4 * coin} if n else {}))
    assert learn(tmp_path, 4, dim=2, model=model)[-1]["auc"] > 0.7


@pytest.mark.parametrize(
    ("rows", "nodes"),
    [
        ([("transaction_id", "payer", "payee"), ("t1", "a", "b"), ("t2", "b", "c"), ("t3", "c", "a")], 3),
        ([("follower_id", "followee_id"), (1, 2), (2, 1)], 2),
        ([("user_id", "item_id"), ("u1", "i1"), ("u2", "i1")], 3),
        ([("user_id", "item_id"), (1, 2), (3, 4)], None),
    ],
)
def test_the_ends_of_edges(tmp_path, cli, rows, nodes):
    put(tmp_path, day(0), rows)
    outcome = cli("stream", configure(tmp_path, EDGES, [KGE]), "--until", day(0))
    assert gm.open(tmp_path / "published/store").num_nodes == nodes if nodes else "two kinds" in outcome.error


def test_what_cannot_be_used_is_refused_or_named(tmp_path, caplog):
    put(tmp_path, day(0), [("src", "dst", "time", "amount"), ("a", "b", day(0), 3)], "edges.tsv")
    put(tmp_path, day(0), [("id", "x", "time"), ("a", 1, 41944)], "nodes.tsv")
    with pytest.raises(gm.InputError, match="has no labels of nodes, so `gnn` would learn nothing"):
        learn(tmp_path, 1, {"path": f"slices/{day(0)}/edges.tsv"})
    with pytest.raises(gm.InputError, match=r"data\.weight: cannot be used"):
        learn(tmp_path, 1, {"weight": "amount"})
    assert not (tmp_path / "published").exists()
    learn(tmp_path, 1)
    assert "no node has had a label yet" in caplog.text and "cannot use 'amount'" in caplog.text
    assert "such rows count as of their slice" in caplog.text
