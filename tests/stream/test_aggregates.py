"""Running aggregates give each slice the features that the whole graph gives, whatever becomes of earlier rows."""

import numpy as np
import pandas as pd
import pytest

from graphmill.features.running import RunningAggregates
from graphmill.questions.own_labels import own_labelled
from graphmill.stream.tasks import aggregates
from graphmill.stream.tasks.labels import LabelTask
from tests.databases import KEYS, shop
from tests.stream.test_databases import stream, write_schema
from tests.streams import day
from tests.streams_of_tables import LABELS, payments, put_table, run

ONCE = LABELS | {"refit_every": "never"}
DATA = {"src": "user", "dst": "shop", "edge_label": "fraud", "start": day(3), "history": "earlier"}


@pytest.fixture
def checked(monkeypatch):
    """Every slice that is scored is compared. It lists the rows that each one read, and the features' names."""
    seen, find, change = {"rows": [], "built": 0}, LabelTask._new_examples, RunningAggregates.change

    def new_examples(task, rows, since, most, **options):
        if found := find(task, rows, since, most, **options):
            part, new = found
            whole = task.model_on(graph := rows.graph(settled=since), rows)
            every = own_labelled(graph, task.found.question)
            wanted = every.examples.take(np.flatnonzero(every.arrived >= since / rows.formats.ticks))
            ours, theirs = (m.features(e).matrix(e) for m, e in ((part, new.examples), (whole, wanted)))
            ours, theirs = (one[np.lexsort(np.nan_to_num(one, nan=-7).round(3).T)] for one in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
            seen["rows"].append(part.graph.num_edges / graph.num_edges)
            seen["features"] = " ".join(one.name for one in whole.plan.features())
        return found

    def counted(self, before, after):
        seen["built"] += not any(lists.count for lists in self.lists.values())
        change(self, before, after)

    monkeypatch.setattr(LabelTask, "_new_examples", new_examples)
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


def test_nodes_and_their_labels_come_after_their_edges(tmp_path, checked):
    random, size = np.random.default_rng(0), np.random.default_rng(1).normal(size=600).round(2)
    for number in range(8):
        ids = np.arange(60 * number, 60 * number + 60)
        put_table(tmp_path, number, pd.DataFrame(random.integers(ids[-1] + 40, size=(200, 2)), columns=["src", "dst"]))
        described = ids[ids % 7 > 0]
        put_table(tmp_path, number, pd.DataFrame({"id": described, "size": size[described]}), "nodes.csv")
        labelled = np.unique(np.append(ids[20:], random.integers(ids[-1] + 40, size=15)))
        labels = size[labelled] + random.normal(size=len(labelled)) > 0
        put_table(tmp_path, number, pd.DataFrame({"id": labelled, "label": labels * 1}), "labels.csv")
    data = {"kind": "edges", "start": day(4), "history": "earlier"}
    run(tmp_path, 7, data, ONCE, store={"expire_after": "6d"})
    assert len(checked["rows"]) == 4 and checked["built"] == 1
    assert "neighbors.label" in checked["features"] and "neighbors.size" in checked["features"]


def test_rows_of_a_database(tmp_path, checked):
    tables = shop()
    large = tables["orders"].total.fillna(40) + np.random.default_rng(0).normal(0, 20, len(tables["orders"])) > 50
    tables["orders"] = tables["orders"].assign(returned=large * 1)
    tables["customers"].loc[::5, "joined"] += pd.Timedelta(days=45)  # after their first orders
    write_schema(tmp_path, tables, KEYS | {"orders": KEYS["orders"] | {"label": "returned"}})
    stream(tmp_path, {"path": "schema.yaml", "start": 202408, "history": "earlier"}, ONCE)
    assert len(checked["rows"]) == 5 and checked["rows"][-1] < 0.4 and checked["built"] == 1
    assert "customers.orders.lines" in checked["features"] and "delay(" in checked["features"]


def test_without_the_memory_a_slice_is_scored_from_its_neighbourhood(tmp_path, checked, monkeypatch):
    monkeypatch.setattr(aggregates, "machine_memory", lambda: 1000)
    for number in range(5):
        put_table(tmp_path, number, untidy(number))
    run(tmp_path, 4, DATA | {"one_sided": True}, ONCE)
    assert len(checked["rows"]) == 2 and not checked["built"]
