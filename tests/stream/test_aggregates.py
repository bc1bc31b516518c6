"""Running aggregates give each slice the features that the whole graph gives, whatever becomes of earlier rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from graphmill.features.running import RunningAggregates
from graphmill.questions.own_labels import own_labelled, own_rows
from graphmill.stream.tasks import aggregates
from graphmill.stream.tasks.new_examples import NewExamples
from graphmill.stream.tasks.recent_rows import same_rows
from tests.databases import KEYS, shop
from tests.stream.test_databases import stream, write_schema
from tests.streams import day, latest
from tests.streams_of_tables import LABELS, payments, put_table, run

ONCE = LABELS | {"refit_every": "never"}
NETWORK = ONCE | {"model": "sage", "hidden": 16, "fanout": [2, 3], "lr": 0.02, "budget": "3s"}
DATA = {"src": "user", "dst": "shop", "edge_label": "fraud", "start": day(3), "history": "earlier"}


@pytest.fixture
def checked(monkeypatch):
    """Every slice that is scored is compared. It lists the rows that each one read, and the features' names."""
    seen, find, change = {"rows": [], "built": 0, "replayed": True}, NewExamples.find, RunningAggregates.change

    def compared(asked, **options):
        if not (found := find(asked, **options)):
            return None
        (part, made), task, rows = found, asked.task, asked.rows
        every = {name: np.arange(rows.count(name)) for name in rows.closure({})}
        whole, question = task.model_on(rows.graph(every, asked.since), rows), task.found.question
        among = own_rows(whole.graph, question)
        own = among[same_rows(part.graph, whole.graph, question.subject, made.examples.rows, among)]
        pairs = (part, made.examples), (whole, replace(made.examples, rows=own))
        np.testing.assert_allclose(*(model.features(e).matrix(e) for model, e in pairs), rtol=1e-6, atol=1e-9)
        for name in task.networks if seen["replayed"] or not asked.replay else ():
            np.testing.assert_allclose(*(model.network(name).logits(e) for model, e in pairs), atol=1e-4)
        if not asked.replay:
            scored = own_labelled(whole.graph, question)
            assert set(own) == set(scored.examples.rows[scored.arrived >= asked.since / rows.formats.ticks])
            seen["rows"].append(part.graph.num_edges / whole.graph.num_edges)
        seen["features"] = " ".join([*(one.name for one in whole.plan.features()), *task.networks])
        return found

    def counted(self, before, after):
        seen["built"] += not any(lists.count for lists in self.lists.values())
        change(self, before, after)

    monkeypatch.setattr(NewExamples, "find", compared)
    monkeypatch.setattr(RunningAggregates, "change", counted)
    return seen


def untidy(number):
    """Times repeat, amounts are missing, a few rows are days late, and a few come again with another label."""
    rows = payments(number)
    rows = rows.assign(time=rows.time.dt.floor("3h"), amount=rows.amount.where(rows.index % 9 > 0))
    rows.loc[:9, "time"] -= pd.Timedelta(days=min(number, 2))
    if number < 4:
        return rows
    again = untidy(number - 2)[20:30]
    return pd.concat([rows, again.assign(fraud=again.fraud ^ (again.index % 2), amount=-1)])


@pytest.mark.parametrize(
    ("data", "keys", "feature"),
    [
        ({"two_sided": True}, {}, "pair"),
        ({"one_sided": True, "label_delay": "1d"}, {}, "common neighbors"),
        ({"one_sided": True, "undirected": True}, {"store": {"expire_after": "5d"}}, "common neighbors"),
    ],
)
def test_edges_come_late_come_again_and_expire(tmp_path, checked, data, keys, feature):
    for number in range(9):
        put_table(tmp_path, number, untidy(number))
    run(tmp_path, 8, DATA | data, ONCE, **keys)
    assert len(checked["rows"]) == 6 and checked["rows"][-1] < 0.7 and checked["built"] == 1
    assert feature in checked["features"] and "max(" in checked["features"] and "label" in checked["features"]


@pytest.mark.parametrize("data", [{"two_sided": True, "label_delay": "1d"}, {"one_sided": True, "undirected": True}])
def test_a_network_reads_only_the_latest_edges(tmp_path, checked, data):
    for number in range(7):
        put_table(tmp_path, number, payments(number).assign(time=lambda rows: rows.time.dt.floor("3h")))
    if "label_delay" in data:  # An older example that is replayed does not read rows that came long after it.
        put_table(tmp_path, 4, untidy(4)[:150])
        checked["replayed"] = False
    run(tmp_path, 6, DATA | data | {"start": day(5)}, NETWORK, store={"expire_after": "6d"})
    assert len(checked["rows"]) == 2 and checked["built"] == 1 and "sage" in checked["features"]


@pytest.mark.parametrize("executor", [ONCE, NETWORK])
def test_nodes_and_their_labels_come_after_their_edges(tmp_path, checked, executor):
    random, size = np.random.default_rng(0), np.random.default_rng(1).normal(size=600).round(2)
    for number in range(8):
        ids = np.arange(60 * number, 60 * number + 60)
        edges = pd.DataFrame(random.integers(ids[-1] + 40, size=(200, 2)), columns=["src", "dst"])
        put_table(tmp_path, number, edges.assign(cost=random.random(200).round(2)))
        described = ids[ids % 7 > 0]
        put_table(tmp_path, number, pd.DataFrame({"id": described, "size": size[described]}), "nodes.csv")
        labelled = np.unique(np.append(ids[20:], random.integers(ids[-1] + 40, size=15)))
        labels = size[labelled] + random.normal(size=len(labelled)) > 0
        put_table(tmp_path, number, pd.DataFrame({"id": labelled, "label": labels * 1}), "labels.csv")
    checked["replayed"] = False  # It learns corrections at once.
    data = {"kind": "edges", "edge_features": "cost", "start": day(4), "history": "earlier"}
    run(tmp_path, 7, data, executor, store={"expire_after": "6d"})
    assert len(checked["rows"]) == 4 and checked["built"] == 1
    assert "neighbors.label" in checked["features"] and "neighbors.size" in checked["features"]
    assert executor.get("model", "") in checked["features"]


@pytest.mark.parametrize("executor", [ONCE, NETWORK])
def test_rows_of_a_database(tmp_path, checked, executor):
    tables = shop()
    large = tables["orders"].total.fillna(40) + np.random.default_rng(0).normal(0, 20, len(tables["orders"])) > 50
    tables["orders"] = tables["orders"].assign(returned=large * 1)
    tables["customers"].loc[::5, "joined"] += pd.Timedelta(days=45)  # after their first orders
    write_schema(tmp_path, tables, KEYS | {"orders": KEYS["orders"] | {"label": "returned"}})
    stream(tmp_path, {"path": "schema.yaml", "start": 202408, "history": "earlier"}, executor)
    assert len(checked["rows"]) == 5 and checked["rows"][-1] < 0.7 and checked["built"] == 1
    assert "customers.orders.lines" in checked["features"] and "delay(" in checked["features"]
    assert executor.get("model", "") in checked["features"]


def test_without_the_memory_a_slice_is_scored_from_its_neighbourhood(tmp_path, checked, monkeypatch):
    monkeypatch.setattr(aggregates, "machine_memory", lambda: 1000)
    for number in range(5):
        put_table(tmp_path, number, untidy(number))
    run(tmp_path, 4, DATA | {"one_sided": True}, ONCE)
    assert len(checked["rows"]) == 2 and not checked["built"]


def test_a_slice_that_the_gate_takes_out_leaves_the_lists(tmp_path, checked):
    for number in range(8):
        rows = payments(number)
        put_table(tmp_path, number, rows.assign(fraud=1 - rows.fraud) if number == 5 else rows)
    slices = run(tmp_path, 7, DATA | {"two_sided": True}, ONCE, gate={"metric": "auc", "limit": 0.6})
    assert [bool(entry.get("held_back")) for entry in slices[1:]] == [False, False, True, False, False]
    assert checked["built"] > 1 and checked["rows"][-1] < 0.3


def test_a_network_that_is_restarted_learns_and_scores_what_an_unbroken_one_does(tmp_path):
    for number in range(7):
        put_table(tmp_path, number, untidy(number))
    data = DATA | {"two_sided": True, "start": day(4)}
    unbroken = run(tmp_path, 6, data, NETWORK, out="unbroken")
    restarted = [run(tmp_path, last, data, NETWORK) for last in (5, 6)][-1]
    assert [entry["metrics"] for entry in restarted] == [entry["metrics"] for entry in unbroken]
    assert latest(tmp_path / "published") == latest(tmp_path / "unbroken") != latest(tmp_path / "unbroken", 3)
