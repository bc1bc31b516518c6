"""Across two network namespaces that share no folder, every task on parts gives the figures of the whole store.

With GRAPHMILL_MACHINES=all it runs every case of the conformance suite on two parts and on four, and kills a rank in
each task. That takes a quarter of an hour, so by default it runs one case of a few tasks.
"""

import json
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.partition.writer import write_partition
from tests.ranks import tasks
from tests.ranks.tasks import ONE_OF_EACH, TASKS
from tests.strategies import table
from tests.strategies.test_conformance import ROOT, stores_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses network namespaces")

ALL = os.environ.get("GRAPHMILL_MACHINES") == "all"
FEW = "triples", "one network of whole graphs", "lightgcn on parts", "edges on parts"


@pytest.fixture(autouse=True)
def _models(monkeypatch):
    monkeypatch.setenv("GRAPHMILL_MODELS", ",".join(map(str, (ROOT / "examples/models").glob("*.py"))))


@pytest.fixture(scope="module")
def stores(shop):
    return stores_of(shop)


@pytest.fixture(scope="module")
def alone(stores, tmp_path_factory):
    return cache(
        lambda name: tasks.figures(tasks.train(name, stores / TASKS[name].store, tmp_path_factory.mktemp("one")))
    )


class Cluster:
    """Each machine has a folder with `common` and its own ranks' parts, and starts half of the ranks."""

    def __init__(self, machines, start, stores, folder):
        self.machines, self.start, self.stores, self.homes = machines, start, stores, [folder / "a", folder / "b"]

    def divide(self, names, parts):
        self.parts = parts
        for store in {TASKS[name].store for name in names}:
            write_partition(self.stores / store, first := self.homes[0] / store, parts)
            shutil.copytree(first, self.homes[1] / store)
            for part in range(parts):
                shutil.rmtree(self.homes[part < parts // 2] / store / f"part-{part}")

    def run(self, words):
        """The statuses of both machines, and their notices."""
        launch = "--nnodes", 2, "--nproc-per-node", self.parts // 2, "--master-addr", "10.0.0.1", "--master-port", 29500
        command = sys.executable, "-m", "torch.distributed.run", *launch
        jobs = []
        for at, (home, machine) in enumerate(zip(self.homes, self.machines, strict=True)):
            with (home.with_suffix(".log")).open("w") as log:  # A pipe that nobody reads would stop its rank.
                options = {"cwd": home, "env": os.environ | machine, "stdout": log, "stderr": log}
                jobs.append(self.start(*command, "--node-rank", at, "-m", tasks.__name__, *words, **options))
        return [job.wait(1800) for job in jobs], "".join(home.with_suffix(".log").read_text() for home in self.homes)

    def faults(self, name, expected):
        found, store = json.loads((self.homes[0] / f"{name}.json").read_text()), self.stores / TASKS[name].store
        assert found["ranks"] == (None if name == "triples" else self.parts) and not (self.homes[1] / name).exists()
        assert expected and found["trained"].keys() == expected.keys()
        if name == "triples":  # On parts their batches are others, and with 60 to test, chance moves the figure.
            assert found["trained"]["mrr"] > expected["mrr"] - 0.05
            expected = tasks.figures(gm.evaluate(self.homes[0] / name, store=store))
        for stage in "trained", "evaluated":
            for key in found.get(stage, {}).keys() & expected.keys():
                if abs(found[stage][key] - expected[key]) > 0.01:
                    yield f"{name}, {stage}: {key} is {found[stage][key]:.4f}, and on the store {expected[key]:.4f}"
        ours, theirs = pq.read_table(self.homes[0] / f"{name}.parquet"), gm.predict(self.homes[0] / name, store=store)
        for key in {"score", "probability"} & set(theirs.column_names):
            if ours[key].to_pylist() != pytest.approx(theirs[key].to_pylist(), abs=1e-3):
                yield f"{name}: `predict` gives another {key} on the store"
        assert ours.schema.names == theirs.schema.names and len(ours) == len(theirs) > 0


@pytest.fixture
def cluster(two_machines, start, stores, tmp_path):
    return Cluster(two_machines, start, stores, tmp_path)


def test_each_task_of_the_manual_has_a_case():
    assert {TASKS[name].row for name in ONE_OF_EACH} == set(table.ROWS)


@pytest.mark.parametrize("parts", [2, 4] if ALL else [2])
def test_every_task_gives_the_figures_of_the_store(cluster, alone, parts):
    cluster.divide(names := TASKS if ALL else FEW, parts)
    statuses, notices = cluster.run([f"train:{name}" for name in names])
    assert statuses == [0, 0], notices[-6000:]
    assert [fault for name in names for fault in cluster.faults(name, alone(name))] == []


@pytest.mark.skipif(not ALL, reason="runs with GRAPHMILL_MACHINES=all")
@pytest.mark.parametrize("name", ONE_OF_EACH if ALL else ONE_OF_EACH[:1])
def test_a_killed_rank_is_named_and_the_job_resumes(cluster, alone, name):
    cluster.divide([name], 2)
    statuses, notices = cluster.run([f"kill:{name}"])
    assert all(statuses) and "rank 1 (on " in notices and "stopped answering" in notices, notices[-6000:]
    assert json.loads(Path(cluster.homes[0], name, "run.json").read_text())["status"] != "finished"
    statuses, notices = cluster.run([f"resume:{name}"])
    assert statuses == [0, 0], notices[-6000:]
    assert list(cluster.faults(name, alone(name))) == []
