import sys

import numpy as np
import pytest

import graphmill as gm
from graphmill.stream.config import load_config
from tests.streams import configure, day, put_days

LEAST = """out: published
data: {path: slices, kind: triples, settle: 0}
interval: 1d
executors:
  - {class: evaluate}
  - {class: kge, model: DistMult, dim: 8, lr: 1e-1}
"""
COUNTER = """
import numpy as np
import graphmill as gm

@gm.stream.register("counter")
class Counter(gm.stream.Executor):
    def __init__(self, step=1):
        self.step = step

    def start(self, context):
        context.model.table("seen", 1, scale=0)

    def run(self, slice, context):
        context.admit("seen")
        table = context.model.tables["seen"]
        slots = table.find(slice.ids)
        table.write(slots, table.gather(slots) + self.step)
        context.model.state["calls"] = context.model.state.get("calls", 0) + 1
        rows = sum(context.map(lambda part: len(slice.edges[part]), len(slice.edges), grain=7))
        return {"calls": context.model.state["calls"], "rows": rows, "threads": context.threads}
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("interval", "intervall", "line 3, intervall: is not a known key. Did you mean 'interval'?"),
        ("kind:", "knd:", "line 2, data.knd: is not a known key. Did you mean 'kind'?"),
        ("dim:", "dims:", "line 6, executor[1].dims: is not a known key. Did you mean 'dim'?"),
        ("class: kge", "clas: kge", "Did you mean 'class'?"),
        ("class: kge", "class: kgee", "Did you mean 'kge'?"),
        ("triples", "triple", "data.kind: cannot be 'triple'. Did you mean 'triples'?"),
        ("DistMult", "distmul", "executor[1].model: 'distmul' is not a model. Did you mean 'distmult'?"),
        ("dim: 8", "dim: -8", "executor[1].dim: cannot be used"),
        ("DistMult, dim: 8", "complex, dim: 7", "Give an even one"),
        ("1d", "1 fortnight", "line 3, interval: '1 fortnight' is not a length of time"),
        ("out: published\n", "", "needs the key 'out'"),
        ("out: published", "out: a\nout: b", "is given again on line 2"),
        ("out: published", "out: slices", "has other files"),
        ("path: slices", "path: nowhere", "data.path: "),
        ("settle: 0", "delimiter: commas", "line 2, data.delimiter: 'commas' is not one ASCII character"),
        ("dim: 8", "dim: many", "executor[1].dim: cannot be used: expected a whole number, got text"),
        ("interval: 1d", "interval:\N{NO-BREAK SPACE}1d", "It has no-break spaces"),
        ("out: published", 'out: "C:\\data"', "Write a Windows path with slashes"),
        ("settle: 0", "encoding: ansii", "line 2, data.encoding: 'ansii' is not an encoding"),
        ("interval: 1d", "interval: [1d", "is not valid YAML"),
        ("1d", "!!python/object/apply:os.getcwd []", "is not valid YAML"),
        ("1d", "&a [*a]", "the limits"),
        ("1d", "1d\ngate: {metric: mmr, max_drop: 0.1}", "no executor reports 'mmr'. Did you mean"),
        ("1d", "1d\nembedding: {min_count: 1}", "Give a `decay`"),
        ("kge, model: DistMult, dim: 8,", "gnn,", "Set `kind: edges`"),
        ("kge, model: DistMult, dim: 8, lr: 1e-1", "'absent:Thing'", "there is no module 'absent'"),
        ("  - {class: kge, model: DistMult, dim: 8, lr: 1e-1}", "", "has no model to evaluate"),
    ],
)
def test_a_fault_in_the_config_is_named_and_nothing_is_written(tmp_path, cli, old, new, message):
    put_days(tmp_path, 1)
    (tmp_path / "c.yaml").write_text(LEAST.replace(old, new))
    assert message in cli("stream", tmp_path / "c.yaml", "--until", day(0)).error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.yaml", "slices"]


def test_a_restart_may_change_how_it_learns_but_not_what(tmp_path, cli):
    put_days(tmp_path, 2)
    config = tmp_path / "c.yaml"

    def run(old, new):
        config.write_text(LEAST.replace(old, new), encoding="utf-16")
        return cli("stream", config, "--until", "2014-11-02")

    assert run("", "").status == run("1e-1", "0.2").status == 0
    assert "executor[1].dim: the stream's model was made with 8" in run("dim: 8", "dim: 16").error
    assert "interval: is not what" in run("1d", "1h").error
    assert "not the label of a slice" in cli("stream", config, "--until", "tomorrow").error
    (tmp_path / "published/stream.json").unlink()
    assert "has other files" in run("", "").error


@pytest.mark.parametrize("how", ["module", "name", "entry point"])
def test_an_executor_of_ones_own(tmp_path, cli, monkeypatch, how):
    module = f"own_{how[0]}"
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)] if how == "entry point" else [*sys.path])
    (tmp_path / f"{module}.py").write_text(COUNTER)
    (info := tmp_path / "own-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[graphmill.executors]\ninstalled = {module}:Counter\n")
    name = {"module": f"{module}:Counter", "name": "counter", "entry point": "installed"}[how]
    keys = {"imports": [module] * (how == "name"), "train_thread_num": 2}
    put_days(tmp_path, 3, rows=600)
    assert (
        "Did you mean 'step'?" in cli("stream", configure(tmp_path, None, [{"class": name, "stepp": 2}], **keys)).error
    )
    for last in 1, 2:
        summary = gm.stream.run(configure(tmp_path, None, [{"class": name, "step": 2}], **keys), until=day(last))
    assert summary["slices"][-1]["metrics"] == {"calls": 3, "rows": 600, "threads": 2}
    assert np.array_equal(gm.stream.Subscriber(tmp_path / "published").model.rows("seen"), np.full((60, 1), 6))


def test_numbers_and_switches_may_stand_in_quotes(tmp_path):
    written = load_config(configure(tmp_path, {"header": "false"}, train_thread_num="3")).written
    assert (written.train_thread_num, written.data.header) == (3, False)
