"""`gnn train` and `gnn predict` in each mode, against the CPU's run with the same seed."""

import logging
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.inference import device as inference
from graphmill.kernels import gpu
from graphmill.kernels.gpu import checks
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.ranks import Ranks
from graphmill.sampling.device import placement, static_inputs
from graphmill.strategies.gnn import bursts
from tests import forks
from tests.conftest import ON_HARDWARE
from tests.gpu.conftest import SMALL
from tests.graphs import learnable_graph


def assert_same_run(got, expected, tolerance=2e-4):
    ours, theirs = (load_file(Path(result["run"], "checkpoint.safetensors")) for result in (got, expected))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance, rtol=tolerance, err_msg=name)
    for name in "steps", "loss", "valid_loss", "test_loss":
        assert (got.get(name) or 0) == pytest.approx(expected.get(name) or 0, rel=10 * tolerance)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("cuda-cuda", {"fanout": [2, 2, 2], "scaling": "standard", "class_weights": "balanced"}),
        ("cuda-cuda", {"store": "several", "model": "gin", "norm": "layer"}),
        (
            "pinned-cuda",
            {"cache": 2000, "model": "gcn", "input_dropout": 0.2, "store": "numbers", "task": "regression"},
        ),
        ("cpu-cuda", {"scaling": "standard"}),
        ("cpu-cuda", {"model": "gat", "heads": 2, "attention_dropout": 0.0, "sampler": "labor"}),
        ("cpu-cuda", {"model": "gcn_ns"}),
    ],
)
def test_each_mode_gives_the_cpus_run(device, train, mode, options):
    result = train(mode, **options)
    assert (result["mode"], result["precision"]) == (mode, "fp32")
    assert_same_run(result, train("cpu-cpu", **options))


def on_shop(shop, tmp_path, mode, store, **options):
    usual = {"fanout": [3], "hidden": 8, "max_steps": 2, "batch_size": 16, "precision": "fp32", "evaluate": False}
    return gm.train(shop[store], tmp_path / mode, mode=mode, **usual | options)


@pytest.mark.parametrize(
    ("store", "options"),
    [
        ("typed", {"model": "rgcn", "bases": 2, "weight_decay": 0.1, "edge_features": False}),
        (
            "typed",
            {"fanout": [2, 2], "aggregation": "sum", "norm": "layer", "input_dropout": 0.2, "edge_features": False},
        ),
        ("friends", {"task": "link", "model": "gcn", "fanout": [2, 2], "evaluate": True}),
        ("follows", {"task": "link", "model": "gin", "batch_size": 64}),
        ("two-sided", {"task": "link", "negatives": 5, "edge_features": False}),
        ("timed", {"task": "link", "negatives": 2, "fanout": [2, 2], "edge_features": False}),
        ("fraud", {"temporal": "uniform", "aggregation": "sum"}),
    ],
)
def test_links_types_and_times_have_a_captured_step(device, shop, tmp_path, store, options):
    got, expected = (on_shop(shop, tmp_path, mode, store, **options) for mode in ("cuda-cuda", "cpu-cpu"))
    assert got["mode"] == "cuda-cuda"
    assert_same_run(got, expected)


@pytest.mark.parametrize(
    ("store", "options", "why"),
    [
        ("typed", {"model": "gat", "heads": 2, "attention_dropout": 0.0}, "--model gat needs blocks from the CPU"),
        ("amounts", {"task": "link"}, "the features of edges are pooled by the CPU"),
    ],
)
def test_other_tasks_run_their_layers_on_the_gpu(device, shop, tmp_path, caplog, store, options, why):
    got, expected = (on_shop(shop, tmp_path, mode, store, **options) for mode in ("cuda-cuda", "cpu-cpu"))
    assert got["mode"] == "cpu-cuda" and f"{why}, so this runs as cpu-cuda" in caplog.text
    assert_same_run(got, expected, 2e-3)


def test_a_batch_norms_statistics_come_back_from_the_gpu(device, train):
    got, expected = (
        load_file(Path(train(mode, norm="batch", max_steps=1, evaluate=False)["run"], "model.safetensors"))
        for mode in ("cpu-cuda", "cpu-cpu")
    )
    np.testing.assert_allclose(*(run["layers.0.normaliser.running_var"] for run in (got, expected)), rtol=1e-4)


@pytest.mark.parametrize("store", [None, "timed", "follows"])
def test_steps_that_overflow_their_room_are_taken_again(device, train, shop, tmp_path, monkeypatch, store):
    recordings, record = [], bursts.Bursts._record
    monkeypatch.setattr(bursts.Bursts, "_record", lambda self: recordings.append(record(self)))
    monkeypatch.setattr(static_inputs, "SPARE_SHARE", 0.9 if store else 1)
    monkeypatch.setattr(static_inputs, "SPARE_ROWS", 0)
    monkeypatch.setattr(bursts, "_TRIALS", 1)
    run = partial(on_shop, shop, tmp_path, store=store, task="link", negatives=2, edge_features=False)
    run = run if store else partial(train, batch_size=8, epochs=1, seed=1)
    assert_same_run(run("cuda-cuda"), run("cpu-cpu"))
    assert len(recordings) > 1


def test_an_epoch_is_a_replay_for_each_step_and_one_wait_for_all(device, simulator, train, monkeypatch):
    seen, waits, burst = [], [], bursts.Bursts.take

    def watched(self, *arguments):
        before = np.array([simulator.replays, simulator.launches, simulator.waits])
        waits.append(simulator.waits)
        result = burst(self, *arguments)
        seen.append(([simulator.replays, simulator.launches, simulator.waits] - before).tolist())
        return result

    monkeypatch.setattr(bursts.Bursts, "take", watched)
    monkeypatch.setattr(Ranks, "synchronize", lambda _: waits.append(simulator.waits))
    train("cuda-cuda", evaluate=False)
    assert seen == [[3, 0, 1]] * 2
    assert waits[::2] == waits[1::2]  # The ranks are asked before that wait, which would never miss a dead one.


@pytest.mark.parametrize("mode", ["cuda-cuda", "cpu-cuda"])
def test_bf16_is_near_fp32_and_is_not_it(device, train, mode):
    options = {"epochs": 1, "norm": "layer", "fanout": [2, 2, 2], "residual": True}
    narrow, wide = train(mode, precision="bf16", **options), train("cpu-cpu", **options)
    assert narrow["precision"] == "bf16" and narrow["loss"] == pytest.approx(wide["loss"], rel=0.02)
    assert narrow["loss"] != pytest.approx(wide["loss"], rel=1e-6)


def test_a_run_moves_between_devices_in_mid_epoch(device, train, tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.training.gnn.strategy.is_large", lambda graph: True)  # It validates on samples.
    train("cpu-cpu", name="moved", max_steps=1)
    train("cuda-cuda", name="moved", resume=True, max_steps=4)
    assert_same_run(train("cpu-cpu", name="moved", resume=True), train("cpu-cpu"))
    for name in "sampling.device.block", "layers.device.convolve", "inference.device":
        monkeypatch.setattr(f"graphmill.{name}.PIECE_NODES", 50)
    tables = []
    for mode in "cpu-cpu", "cuda-cuda", "pinned-cuda", "cpu-cuda":
        gm.predict(tmp_path / "moved", tmp_path / f"{mode}.parquet", mode=mode, embeddings=True)
        tables.append(pq.read_table(tmp_path / f"{mode}.parquet").to_pydict())
    for table in tables[1:]:
        assert table["prediction"] == tables[0]["prediction"]
        np.testing.assert_allclose(table["embedding"], tables[0]["embedding"], atol=1e-4)


def test_a_layer_without_a_kernel_is_inferred_in_pieces(device, monkeypatch):
    graph, model = learnable_graph(60), gm.nn.GAT(12, 8, 3, layers=2, heads=2)
    monkeypatch.setattr(inference, "_PLAIN_FLOATS", 4000)
    expected = gm.infer(model, graph)
    torch.testing.assert_close(gm.infer(model.to(device), graph).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_the_fastest_mode_that_fits_is_chosen_and_named(device, simulator, train, caplog):
    caplog.set_level(logging.INFO, "graphmill")
    quick = {"max_steps": 1, "evaluate": False, "force": True, "batch_size": 2}
    assert train(None, **quick | {"precision": None})["precision"] == "tf32"
    assert "--mode cuda-cuda, the fastest that fits, in tf32 on a simulated GPU" in caplog.text
    simulator.free = 12_000
    assert train(None, **quick)["mode"] == "pinned-cuda"
    with pytest.raises(gm.InputError, match=r"cuda-cuda: needs about .* Give --mode pinned-cuda\.$"):
        train("cuda-cuda", **quick)
    with pytest.raises(gm.InputError, match=r"or --batch-size 4\.$"):
        train("pinned-cuda", **quick | {"batch_size": 32})
    assert train("pinned-cuda", **quick | {"batch_size": 4})["mode"] == "pinned-cuda"
    simulator.free = 100
    assert train(None, **quick)["mode"] == "cpu-cpu"


def test_a_gpu_without_bfloat16_computes_in_fp32(device, train, caplog):
    with mock.patch.object(torch.cuda, "get_device_capability", lambda _: (7, 5)):
        assert train("cpu-cuda", precision="bf16", max_steps=1, evaluate=False)["precision"] == "fp32"
    assert "--precision bf16: needs a GPU of compute capability 8.0" in caplog.text


def test_inference_in_cpu_cuda_pins_nothing_and_ranks_share_what_may_be_pinned(device, simulator, train, monkeypatch):
    monkeypatch.setattr("graphmill.kernels.gpu.device.pin", None)
    monkeypatch.setattr(inference, "infer_on_device", None)  # Nor does the GPU hold the graph.
    assert train("cpu-cuda", epochs=1)["mode"] == "cpu-cuda"
    graph, model, hardware = learnable_graph(40), gm.nn.GraphSAGE(12, 4, 3), Hardware("pinned-cuda", device)
    monkeypatch.setattr(inference, "machine_memory", lambda: 3 * inference.inference_bytes(model, graph, "cuda-cuda"))
    assert inference.inference_modes(model, graph, hardware, 1) == ["pinned-cuda", "cpu-cuda"]
    assert inference.inference_modes(model, graph, hardware, 2) == ["cpu-cuda"]


def test_features_are_pinned_once_whatever_is_loaded_or_free(device):
    graph, model = learnable_graph(40), gm.nn.GraphSAGE(12, 4, 3, layers=1, scaling="standard")
    for cache in 500, 900:
        model.load_state_dict(model.state_dict())
        inference.infer_on_device(model, graph, placement.Placement(device, True, cache))
        assert sum(key[1][-1] == torch.float32 for key in placement._placed) == 1


def test_without_triton_a_gpu_mode_runs_on_the_cpu(device, train, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "has_triton", lambda: False)
    assert train("pinned-cuda")["mode"] == "cpu-cpu"
    assert "--mode pinned-cuda: Triton is not installed, so this runs as cpu-cpu" in caplog.text


def test_no_module_of_the_cpus_needs_triton(stores, tmp_path):
    script = "import sys; assert sys.modules.setdefault('triton') is None;"
    script += "import graphmill as gm, graphmill.training.kge.train; gm.capture;"
    script += "gm.train(*sys.argv[1:], mode='cuda-cuda', max_steps=1); gm.predict(sys.argv[2], sys.argv[2] + '.csv')"
    finished = forks.run([sys.executable, "-c", script, stores / "classes", tmp_path / "run"])
    assert finished.returncode == 0, finished.stderr


def as_a_rank(store, run, **options):
    """Rank 1 alone runs out of memory, in its third step."""
    if not ON_HARDWARE:
        from tests.gpu.simulated import simulating

    send, checks.is_usable = static_inputs.StaticInputs.send, lambda *_: True

    def send_or_run_out(feed, batch, *rest):
        if (os.environ["RANK"], batch.step) == ("1", 2) and not ran_out:
            ran_out.append(True)
            raise torch.cuda.OutOfMemoryError
        send(feed, batch, *rest)

    static_inputs.StaticInputs.send, ran_out = send_or_run_out, []
    with nullcontext() if ON_HARDWARE else simulating():
        results = gm.train(store, run, mode="cuda-cuda", **options)
    assert (results["ranks"], results["mode"]) == (2, "pinned-cuda")


def test_two_ranks_on_gpus_give_the_weights_of_one_and_step_down_together(stores, train, tmp_path):
    options = SMALL | {"batch_size": 59, "precision": "fp32"}  # The last batch leaves one rank without a seed.
    script = f"import sys; from tests.gpu.test_training import *; as_a_rank(*sys.argv[1:], **{options})"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "--no-python", sys.executable, "-c", script]
    finished = forks.run([*command, stores / "classes", tmp_path / "two"], cwd=Path(__file__).parents[2])
    assert finished.returncode == 0, finished.stderr
    results = gm.train(stores / "classes", tmp_path / "two", mode="cpu-cpu", resume=True)
    assert_same_run(results, train("cpu-cpu", batch_size=59))
