"""Running out of memory at any stage: the run goes on in the next mode, from where it was, and says so.

Plain PyTorch stands in for the kernels where it can, since it is far quicker than their interpreter.
"""

import gc
import logging
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.inference import device as inference
from graphmill.kernels.gpu import checks
from graphmill.layers.device import offload
from graphmill.models.kge.device import ranking, step, tables
from graphmill.runtime import hardware
from graphmill.runtime.hardware import Hardware, HardwareRequest
from graphmill.sampling.device import static_inputs
from graphmill.strategies.gnn import bursts, captured
from graphmill.strategies.gnn.gpu_resident import GpuResident
from tests.gpu import test_kge
from tests.gpu.test_training import assert_same_run, on_shop
from tests.graphs import learnable_graph


@pytest.fixture
def run_out(simulator, monkeypatch):
    """From a function's `call`-th call on, the `after`-th allocation fails; or with `for_good` all from that on."""
    monkeypatch.setattr(checks, "is_usable", lambda *_: False)

    def plant(owner, name, call=1, after=3, for_good=False, error=torch.cuda.OutOfMemoryError):
        function, count = getattr(owner, name), SimpleNamespace(calls=0, allocations=0)

        def counted(*arguments, **options):
            count.calls += 1
            return function(*arguments, **options)

        def allocate(_):
            count.allocations += count.calls >= call
            if count.allocations == after or (for_good and count.allocations > after):
                raise error("CUBLAS_STATUS_ALLOC_FAILED")

        monkeypatch.setattr(owner, name, counted)
        monkeypatch.setattr(simulator, "on_allocation", allocate)

    return plant


@pytest.mark.parametrize(
    ("mode", "stage", "ends_as"),
    [
        ("cuda-cuda", (bursts.Bursts, "__init__"), "pinned-cuda"),
        ("cuda-cuda", (bursts.Bursts, "_record", 1, 50, False, RuntimeError), "pinned-cuda"),
        ("cuda-cuda", (bursts.Bursts, "_replay", 2, 50), "pinned-cuda"),
        ("pinned-cuda", (bursts.Bursts, "_replay", 5), "cpu-cuda"),
        ("cuda-cuda", (GpuResident, "validation_batches"), "pinned-cuda"),
        (None, (bursts.Bursts, "_replay", 2, 1, True), "cpu-cpu"),
    ],
)
def test_a_resident_mode_steps_down(run_out, train, monkeypatch, caplog, mode, stage, ends_as):
    monkeypatch.setattr("graphmill.training.gnn.strategy.is_large", lambda graph: True)  # It validates on samples.
    run_out(*stage)
    left = []

    def count_what_is_left():
        gc.collect()
        left.append(sum(type(one).__name__ == "Simulated" for one in gc.get_objects()))

    monkeypatch.setattr(captured, "release_memory", count_what_is_left)
    count_what_is_left()
    assert_same_run(result := train(mode), train("cpu-cpu"))
    assert len(left) > 1 and max(left) == left[0]  # The next mode has the whole GPU.
    assert result["mode"] == ends_as
    assert f"{mode or 'cuda-cuda'} ran out of memory, so this goes on as" in caplog.text


def test_running_out_while_a_larger_graph_is_recorded(run_out, train, monkeypatch, caplog):
    monkeypatch.setattr(checks, "is_usable", lambda *_: True)
    monkeypatch.setattr(static_inputs, "SPARE_ROWS", -3)
    monkeypatch.setattr(bursts.StackStep, "grow", mock.Mock(side_effect=lambda: run_out(torch.cuda, "graph")))
    monkeypatch.setattr(bursts, "_TRIALS", 1)
    options = {"batch_size": 8, "max_steps": 4, "seed": 1, "evaluate": False, "fanout": [2], "input_dropout": 0.1}
    assert_same_run(train("pinned-cuda", **options), train("cpu-cpu", **options))
    assert "pinned-cuda ran out of memory, so this goes on as cpu-cuda" in caplog.text


def test_learned_rows_come_back_when_links_step_down(run_out, shop, tmp_path, caplog):
    run_out(bursts.Bursts, "_replay", 3, 20)
    options = {"task": "link", "max_steps": 4, "evaluate": True}
    got, expected = (on_shop(shop, tmp_path, mode, "follows", **options) for mode in ("cuda-cuda", "cpu-cpu"))
    assert_same_run(got, expected)
    assert "cuda-cuda ran out of memory, so this goes on as cpu-cuda" in caplog.text


@pytest.mark.parametrize(
    "stage", [(offload, "send_rows", 2, 1), (offload._Call, "on", 2, 20), (torch.autograd, "grad", 2)]
)
def test_the_cpu_finishes_a_step_whose_layers_ran_out(run_out, train, caplog, stage):
    run_out(*stage)
    options = {"norm": "batch", "epochs": 1, "lr": 1e-5}  # Ahead of a norm, a gradient may be mere rounding.
    assert_same_run(result := train("cpu-cuda", **options), train("cpu-cpu", **options))
    assert result["mode"] == "cpu-cpu" and "the GPU ran out of memory, so the layers go on as cpu-cpu" in caplog.text


def test_memory_that_cannot_be_pinned_is_done_without(run_out, train, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda *_: 2)
    assert_same_run(result := train("pinned-cuda"), train("cpu-cpu"))
    assert result["mode"] == "cpu-cuda" and "pinned-cuda ran out of memory" in caplog.text


def test_inference_steps_down_by_itself(run_out, train, tmp_path, caplog):
    run_out(inference, "infer_on_device", after=20)
    assert_same_run(result := train("cuda-cuda"), train("cpu-cpu"))
    assert result["mode"] == "cuda-cuda"
    assert caplog.text.count("inference ran out of memory in cuda-cuda, so it goes on as pinned-cuda") == 1
    run_out(inference, "infer_on_device", for_good=True)
    for mode in "cuda-cuda", "cpu-cpu":
        gm.predict(result["run"], tmp_path / f"{mode}.parquet", mode=mode)
    assert pq.read_table(tmp_path / "cuda-cuda.parquet") == pq.read_table(tmp_path / "cpu-cpu.parquet")
    assert "inference ran out of memory in cpu-cuda, so it goes on as cpu-cpu" in caplog.text


def test_a_model_on_the_gpu_is_inferred_by_the_cpu_at_need(device, run_out, monkeypatch):
    graph, model = learnable_graph(40), gm.nn.GraphSAGE(12, 4, 3, precision="fp32")
    expected = gm.infer(model, graph)
    for name in "infer_on_device", "infer_in_pieces":
        monkeypatch.setattr(inference, name, mock.Mock(side_effect=torch.cuda.OutOfMemoryError))
    got = gm.infer(model.to(device), graph)
    assert got.device == device and torch.equal(got.cpu(), expected)


def test_another_error_at_the_start_goes_to_the_cpu_unless_the_gpu_was_asked_for(device, train, monkeypatch, caplog):
    monkeypatch.setattr(captured, "Bursts", mock.Mock(side_effect=RuntimeError("an illegal instruction")))
    with pytest.raises(RuntimeError, match="illegal"):
        train("cuda-cuda")
    assert_same_run(train(None), train("cpu-cpu"))
    assert "cuda-cuda could not start (RuntimeError: an illegal instruction), so this goes on as cpu-cpu" in caplog.text


@pytest.mark.parametrize("stage", [(tables.DeviceTables, "__init__"), (step.CapturedStep, "_step", 4, 30)])
def test_a_knowledge_graphs_steps_step_down(device, run_out, monkeypatch, stage):
    monkeypatch.setattr("graphmill.strategies.kge.trainer._BURST_SECONDS", 1e6)  # So it fails within a burst.
    run_out(*stage)
    modes = Hardware("cuda-cuda", device, asked=True, lower=Hardware("pinned-cuda", device))
    assert test_kge.assert_same_epoch(device, test_kge.STEPS[0], modes).hardware.mode == "pinned-cuda"


def test_a_knowledge_graphs_validation_and_ranking_step_down(run_out, tmp_path, cli, caplog):
    test_kge.GRAPH.graph.save(store := tmp_path / "store")
    options = test_kge.SMALL | {"model": "complex", "epochs": 2, "precision": "fp32"}
    expected = gm.kge.train(store, tmp_path / "cpu", deterministic=True, **options)
    run_out(ranking, "_ranks", after=20)
    got = gm.kge.train(store, tmp_path / "gpu", **options)
    assert (got["mode"], got["mrr"]) == ("pinned-cuda", pytest.approx(expected["mrr"]))
    run_out(ranking, "_ranks", 2, for_good=True)
    ranked = cli("kge", "eval", tmp_path / "cpu", "--json")
    assert (ranked.json["mode"], ranked.json["mrr"]) == ("cpu-cpu", expected["mrr"])
    assert "pinned-cuda ran out of memory, so this goes on as cpu-cpu" in ranked.stderr


def test_the_cpu_takes_a_knowledge_graphs_remaining_steps(run_out, tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.support.threads._chosen", 1)
    test_kge.GRAPH.graph.save(store := tmp_path / "store")
    options = test_kge.SMALL | {"model": "complex", "epochs": 1, "precision": "fp32", "evaluate": False}
    gm.kge.train(store, tmp_path / "moved", max_steps=2, **options)
    gm.kge.train(store, tmp_path / "moved", resume=True, mode="cpu-cpu")
    run_out(step.CapturedStep, "_step", 4, for_good=True)  # The first is the warm-up.
    assert gm.kge.train(store, tmp_path / "fell", **options)["mode"] == "cpu-cpu"
    got, expected = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("fell", "moved"))
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], atol=1e-5, rtol=1e-4)


def test_a_small_job_stays_on_the_cpu_and_never_starts_cuda(device, train, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "graphmill")
    monkeypatch.setattr(hardware, "LEAST_MULTIPLICATIONS", 1 << 40)
    monkeypatch.setattr(torch.cuda, "current_device", None)
    test_kge.GRAPH.graph.save(store := tmp_path / "store")
    assert train(None)["mode"] == gm.kge.train(store, tmp_path / "kge", epochs=1, **test_kge.SMALL)["mode"] == "cpu-cpu"
    assert caplog.text.count("the job is too small to gain from the GPU") == 2


@pytest.mark.parametrize(
    ("current", "cards", "expected"),
    [
        ([0, 0, 0, 0], ["abcd"] * 4, [0, 1, 2, 3]),
        ([0, 1, 2, 3], ["abcd"] * 4, [0, 1, 2, 3]),  # after set_device(local_rank)
        ([2, 0], ["abcd"] * 2, [2, 0]),
        ([1, 0, 0], ["abcd"] * 3, [1, 2, 3]),  # Rank 0 is the user's process, and started the others.
        ([0, 0], ["a", "b"], [0, 0]),  # Each sees one card.
    ],
)
def test_ranks_take_cards_of_their_own(monkeypatch, current, cards, expected):
    everyones, found = [[number, seen[number]] for number, seen in zip(current, cards, strict=True)], []
    for rank, seen in enumerate(cards):
        ranks = mock.Mock(rank=rank, local_rank=rank, machines=[0] * len(cards), all_gather_json=lambda _: everyones)
        monkeypatch.setattr(torch.cuda, "device_count", seen.__len__)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current[rank])  # noqa: B023
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: SimpleNamespace(uuid=seen[at]))  # noqa: B023
        found.append(hardware._gpu_number(HardwareRequest(), ranks))
    assert found == expected


@pytest.mark.parametrize(("theirs", "expected"), [("b", True), ("a", False)])
def test_nccl_is_for_ranks_whose_cards_differ_whatever_their_numbers(monkeypatch, theirs, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    ranks = mock.Mock(rank=0, size=2, machines=[0, 0], all_gather_json=lambda own: [own, theirs])
    assert hardware.has_own_gpus(Hardware("cuda-cuda", torch.device("cuda", 0)), ranks) == expected
