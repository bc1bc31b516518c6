import shutil
import sys
import time

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.store.sharing import share
from tests import forks
from tests.graphs import learnable_graph, random_graph

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no shared graphs")

QUICK = "--model", "gcn_cv", "--batch-size", 64, "--threads", 1, "--json"


@pytest.fixture
def store(tmp_path):
    learnable_graph().save(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def shm(tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.setenv("GRAPHMILL_SHM_DIR", str(tmp_path / "shm"))
    monkeypatch.setattr("graphmill.sources.opening.OWNER_START_SECONDS", 0)
    return tmp_path / "shm"


def test_a_run_is_the_same_on_the_store_and_on_the_shared_graph_and_moves_between_them(cli, store, tmp_path):
    def train(run, *flags):
        return cli("gnn", "train", "--out", tmp_path / run, *QUICK, *flags)

    def predict(run, *flags):
        assert cli("gnn", "predict", tmp_path / run, "--out", tmp_path / f"{run}.csv", *flags).status == 0
        return (tmp_path / f"{run}.csv").read_text()

    assert "no graph is given" in train("a").error
    assert "graphmill share STORE --name g" in train("a", "--graph-name", "g").error
    assert "graphmill import g --dataset g" in train("a", "--dataset", "g").error
    expected = train("a", "--dataset", store, "--epochs", 3).json["test_loss"]
    learnable_graph(500).save(tmp_path / "other")
    with share(store, "g"), share(tmp_path / "other", "other"):
        store.rename(tmp_path / "away")
        train("b", "--graph-name", "g", "--dataset", "reddit", "--epochs", 1)
        assert "holds other data" in train("b", "--graph-name", "other", "--resume").error
        train("b", "--dataset", "g", "--resume", "--epochs", 2)
        on_shared = predict("a", "--graph-name", "g")
    (tmp_path / "away").rename(store)
    assert train("b", store, "--resume", "--epochs", 3).json["test_loss"] == expected
    assert predict("b") == on_shared


def test_ranks_on_a_shared_graph_finish_after_its_owner_is_killed(spawn, store, tmp_path, shm):
    owner = spawn("share", store, "--name", "g")
    owner.stdout.readline()
    shutil.rmtree(store)
    job = spawn("gnn", "train", "--graph-name", "g", "--out", tmp_path / "run", *QUICK, "--epochs", 6, "--procs", 2)
    while not (tmp_path / "run/log.jsonl").exists():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.005)
    owner.kill()
    output, errors = job.communicate()
    assert job.returncode == 0 and '"steps": 30' in output, errors
    assert not any(shm.iterdir())


def half_a_pass(graph, workers, half):
    """Run here and in another process. The model's history afterwards."""
    torch.manual_seed(0)
    model = gm.nn.ControlVariateGCN(21, 8, 3, dropout=0, self_loop=True)
    model.prepare(graph, workers=workers)
    for batch in gm.batches(np.arange(graph.num_nodes)[half], 500).sample_neighbors(graph, [1]).fetch("feat"):
        model(batch.blocks, batch["feat"])
        model.update_history()
    graph.barrier(workers)
    return model.history[0]


def test_attached_workers_divide_the_precomputing_and_write_one_history(tmp_path, request):
    random_graph(5000, 20_000, sparse=True).save(tmp_path / "store")
    code = "from tests.training.test_shared_training import *; half_a_pass(gm.attach('g'), 2, slice(0, None, 2))"
    with share(tmp_path / "store", "g"):
        graph = gm.attach("g")
        alone = half_a_pass(graph, 1, slice(None))
        with forks.Popen([sys.executable, "-c", code], cwd=request.config.rootpath):
            together = half_a_pass(graph, 2, slice(1, None, 2))
        assert not list(graph.workspace.glob("team-*"))
    assert alone.any(1).mean() > 0.99
    np.testing.assert_array_equal(together, alone)
