"""A kernel, or a captured step, that is wrong or does not compile gives way, and the run is the CPU's all the same."""

from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.kernels.gpu import activation, adam, checks, distances, embedding, plain, sampling, scores, sparse
from graphmill.kernels.gpu.device import pinned
from graphmill.kernels.gpu.tables import Candidates, Matrix, PlacedTable, Sample
from tests.gpu.test_kge import STEPS, assert_same_epoch
from tests.gpu.test_pipeline import pipelines
from tests.gpu.test_training import assert_same_run, on_shop

QUICK = {"epochs": 1, "batch_size": 30, "fanout": [2, 2]}


def calls(device):
    """Only their forms matter, since a check makes its own values."""
    ids, longs, floats = (torch.zeros(4, dtype=dtype, device=device) for dtype in (torch.int32, torch.int64, None))
    rows, cube, loss = floats.new_zeros(4, 6), floats.new_zeros(2, 3, 4), floats.new_zeros(64, dtype=torch.float64)
    half, apart, means = rows.bfloat16(), pinned((4, 6), torch.float32), Matrix(longs, longs, ids)
    yield sampling.sample, longs, ids, ids, 3, longs, 0, 0, Candidates(longs, ids, longs, longs)
    yield (
        sampling.sample,
        longs,
        pinned((4,), torch.int32),
        ids,
        2,
        longs,
        0,
        0,
        Candidates(longs, None, longs, None, longs, True),
    )
    yield sampling.relabel, ids, ids, ids, 0, floats
    yield sparse.entry_weights, Sample(longs, longs, ids, longs), ids, longs, 3, False
    yield sparse.entry_weights, Sample(longs, longs, ids, longs), ids, longs, 0, True
    yield sparse.gather, PlacedTable(apart, rows, ids), longs, torch.bfloat16
    yield sparse.pool, means, PlacedTable(half), ids, True, torch.bfloat16
    yield sparse.pool_backward, means._replace(weights=floats, own_weights=floats), rows, False, 9
    yield activation.activate, half, half, floats, True, 0.3, longs, ids
    yield activation.gate, half, half, 2.0
    yield adam.adam_step, rows, floats, loss, loss, 0.1
    yield embedding.complex_product, rows, rows, floats, True, floats
    for penalty in (0.1, 3, True), (0.1, 1, False), (0.0, 2, False):
        yield embedding.adagrad, apart, floats, ids, ids, rows, floats, floats, penalty, loss
    for moduli in False, True:
        yield distances.distances, cube, cube, moduli
        yield distances.distance_gradient, cube, cube, cube.mT if moduli else cube, moduli
    for form in (
        (True, False, False, 0.5, 0.0, 0.0),
        (False, True, True, 1.0, 0.0, 0.0),
        (False, False, False, 0.5, 2.0, 1.0),
    ):
        yield scores.loss_gradients, rows, cube, ids, ids, floats, rows, scores.LossConfig(*form), loss
    yield scores.count_ahead, rows, longs, longs


def verdicts(device, monkeypatch):
    found = []

    def only_check(key, check):
        found.append((key[1][0], check()))
        raise StopIteration

    monkeypatch.setattr(checks, "is_usable", only_check)
    for kernel, *arguments in calls(device):
        with suppress(StopIteration):
            kernel(*arguments)
    return found


def test_every_kernel_agrees_with_plain_pytorch(device, checking, monkeypatch, caplog):
    found = verdicts(device, monkeypatch)
    assert all(agrees for _, agrees in found), caplog.text
    assert {name for name, _ in found} == {name for name in vars(checks.Examples) if name[0] != "_"}


def test_no_check_passes_a_kernel_that_does_nothing(device, checking, monkeypatch):
    monkeypatch.setattr("graphmill.kernels.gpu.jit.run", lambda *_: None)
    assert not any(agrees for _, agrees in verdicts(device, monkeypatch))


def test_a_verdict_holds_for_its_card_and_driver(device, checking, monkeypatch):
    compared, gate, rows = [], plain.gate, torch.ones(2, 3, device=device)
    monkeypatch.setattr(plain, "gate", lambda *arguments: compared.append(True) or gate(*arguments))
    for driver, scale, expected in (
        ("1", 2.0, 1),
        ("1", 2.0, 1),
        ("1", 3.0, 2),
        ("2", 2.0, 3),
        (None, 2.0, 4),
        (None, 2.0, 5),
    ):
        checking()
        monkeypatch.setattr(checks, "driver_version", lambda: driver)  # noqa: B023
        assert [activation.gate(rows, rows, scale)[1].tolist() for _ in range(2)] == [[2 * scale] * 3] * 2
        assert len(compared) == expected


def test_a_sound_card_passes_without_a_notice(device, simulator, checking, train, caplog):
    replays = simulator.replays
    assert_same_run(train("cuda-cuda", **QUICK), train("cpu-cpu", **QUICK))
    assert simulator.replays == replays + 3 and "plain PyTorch" not in caplog.text  # The check's, and two steps.


def test_a_wrong_kernel_gives_way(device, simulator, checking, train, monkeypatch, caplog):
    def spoil(kernel, arguments, constants):
        constants |= {"SCALE": 1.0} if kernel is activation._gate else {}

    monkeypatch.setattr(simulator, "on_launch", spoil)
    assert_same_run(result := train("cuda-cuda", **QUICK), train("cpu-cpu", **QUICK))
    assert result["mode"] == "cuda-cuda" and caplog.text.count("plain PyTorch takes its place") == 1
    assert "the GPU kernel gate differs from plain PyTorch on this card" in caplog.text


@pytest.fixture
def no_compiler(simulator, checking, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(simulator, "on_launch", fail)
    yield
    assert any(
        "plain PyTorch takes its place (RuntimeError: Failed" in one.message for one in caplog.get_records("call")
    )


@pytest.mark.parametrize(("mode", "model"), [("cuda-cuda", "gin"), ("pinned-cuda", "gcn"), ("cpu-cuda", "sage")])
def test_without_any_kernel_a_network_trains_on_the_gpu(no_compiler, train, mode, model):
    assert_same_run(result := train(mode, model=model, **QUICK), train("cpu-cpu", model=model, **QUICK))
    assert result["mode"] == mode


def test_without_any_kernel_links_in_time_do(no_compiler, shop, tmp_path):
    options = {"task": "link", "fanout": [2, 2], "temporal": "uniform", "edge_features": False, "evaluate": True}
    got, expected = (on_shop(shop, tmp_path, mode, "timed", **options) for mode in ("cuda-cuda", "cpu-cpu"))
    assert got["mode"] == "cuda-cuda"
    assert_same_run(got, expected)


@pytest.mark.parametrize("values", STEPS, ids=lambda values: values["model"])
def test_without_any_kernel_a_knowledge_graph_does(device, no_compiler, values):
    assert_same_epoch(device, values)


def test_without_any_kernel_ones_own_captured_step_is_an_ordinary_one(device, no_compiler):
    on_cpu, on_gpu, _ = pipelines(device)
    steps = [gm.capture(lambda batch: batch["feat"].sum(), batches) for batches in (on_gpu, on_cpu)]
    np.testing.assert_allclose(*([one.item() for _ in range(2) for one in each] for each in steps), rtol=1e-4)


@pytest.mark.parametrize("fault", ["differs from plain PyTorch", "cannot be recorded"])
def test_a_wrong_captured_step_is_launched_kernel_by_kernel(
    device, simulator, checking, train, monkeypatch, caplog, fault
):
    def replay(graph):
        graph.tape = graph.tape[: len(graph.tape) // 2]
        whole_replay(graph)

    check, whole_replay = checks.is_usable, torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(checks, "is_usable", lambda key, run: len(key) == 2 or check(key, run))  # Kernels are trusted.
    if fault == "cannot be recorded":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock(side_effect=RuntimeError("operation not permitted")))
    else:
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    options = QUICK | {"fanout": [2], "evaluate": False}
    assert_same_run(train("cuda-cuda", **options), train("cpu-cpu", **options))
    assert f"the captured step {fault}" in caplog.text
    assert_same_epoch(device, STEPS[2])
