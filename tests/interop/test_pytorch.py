"""PyTorch's habits: `Batch.to`, DistributedDataParallel and Lightning."""

import os
import re
import runpy
import socket
import subprocess
import sys

import pytest
import torch

import graphmill as gm
from tests import forks
from tests.graphs import learnable_graph, random_graph


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    learnable_graph().save(path := tmp_path_factory.mktemp("pytorch") / "store")
    return path


def test_a_batch_moves_to_a_device_and_the_first_stays():
    (batch,) = gm.batches([0, 1, 2], 3).sample_neighbors(random_graph(), [2, 2]).fetch("feat", "label")
    batch["own"] = [torch.ones(2), {"deep": torch.ones(1)}, "text"]
    assert batch.to("cpu")["feat"] is batch["feat"] and batch["feat"].gathered is None

    moved = batch.to("meta")
    tensors = moved.seeds, moved["feat"], moved["label"], moved.blocks[0].edge_index, moved["own"][1]["deep"]
    assert all(one.is_meta for one in tensors) and moved["feat"].shape == batch["feat"].shape
    assert all(one.is_cpu for one in (batch.seeds, batch["label"], batch.blocks[0].edge_index, batch["own"][0]))
    model = gm.nn.GraphSAGE(21, 8, 3, layers=2).to("meta")
    assert model(moved.blocks, moved["feat"]).shape == (3, 3)


def test_two_ranks_of_distributed_data_parallel_learn_the_same_weights(store, pytestconfig):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "examples.with_ddp", str(store)]
    options = {"cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE, "text": True}
    ranks = [forks.Popen(command, env=os.environ | job | {"RANK": rank}, **options) for rank in "01"]
    try:
        lines = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (re.search(r"accuracy (\S+), weights (\S+)", line).groups() for line in lines)
    assert first == second and float(first[0]) > 0.9


def test_lightning_trains_on_a_pipeline(store, pytestconfig, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["with_lightning.py", str(store)])
    monkeypatch.setattr(os, "environ", os.environ.copy())  # It notes its seed there.
    runpy.run_path(str(pytestconfig.rootpath / "examples/with_lightning.py"))
    assert float(re.search(r"test accuracy (\S+)", capsys.readouterr().out)[1]) > 0.9
