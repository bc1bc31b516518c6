"""Knowledge graphs on the GPU, against the CPU's deterministic step and its ranks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.models.kge.device import memory, ranking, step
from graphmill.models.kge.device.scores import _Distances
from graphmill.runtime.hardware import Hardware, HardwareRequest
from graphmill.runtime.signals import StopRequest
from graphmill.settings.kge import MODELS
from graphmill.sources.triples import KnowledgeGraph
from graphmill.strategies.kge.placement import place_ranking
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.support.errors import NotFinite
from graphmill.tasks.triples import TripleQueries
from tests.gpu.test_kernels import outputs_and_gradients
from tests.triples import as_complex, random_embeddings, random_knowledge_graph, random_triples

GRAPH = KnowledgeGraph(random_knowledge_graph(30, 3, 100))
SMALL = {"dim": 6, "batch_size": 35, "chunk_size": 12, "negatives": 7, "regularization": 0.05, "gamma": 2.0}
STEPS = [
    {"model": "complex", "in_batch": True, "self_negatives": True, "dropout": 0.3, "reciprocal": True},
    {"model": "complex", "loss": "logistic", "regularize_negatives": True, "decay_epochs": 1.0},
    {"model": "distmult", "negatives": "all", "regularizer": "l2", "relation_lr": 0.03, "margin": 0.5},
    {"model": "simple", "loss": "pairwise_logistic", "typed_negatives": 0.5, "regularizer": "l1"},
    {"model": "transe_l1", "loss": "margin", "margin": 1.0},
    {"model": "transe_l2", "loss": "hinge", "margin": 1.0, "temperature": 0.7},
    {"model": "rotate", "loss": "logistic", "temperature": 1.0},
    {"model": "rescal", "in_batch": True},
    {"model": "transr", "relation_dim": 5},
]


def second_epoch(trainer):
    return trainer.steps(trainer.steps_per_epoch, 2 * trainer.steps_per_epoch, StopRequest())


@pytest.mark.parametrize("moduli", [False, True])
def test_distances_and_their_gradients(device, moduli):
    def plain(queries, candidates):
        apart = queries[:, :, None] - candidates[:, None]
        return (as_complex(apart) if moduli else apart).abs().sum(3)

    inputs = torch.randn(2, 19, 70), torch.randn(2, 18, 70)
    got = outputs_and_gradients(lambda *rows: _Distances.apply(*rows, moduli), inputs, device, torch.float32)
    torch.testing.assert_close(got, outputs_and_gradients(plain, inputs, "cpu", torch.float64), atol=1e-4, rtol=1e-5)


def assert_same_epoch(device, values, hardware=None):
    on_gpu, on_cpu = (
        KgeTrainer(GRAPH, random_embeddings(30, 3, **SMALL | values, deterministic=same)) for same in (False, True)
    )
    on_gpu.use(hardware or Hardware("pinned-cuda" if "loss" in values else "cuda-cuda", device, asked=True))
    got, expected = (np.sum([taken[:3] for taken in second_epoch(trainer)], 0) for trainer in (on_gpu, on_cpu))
    np.testing.assert_allclose(got, expected, rtol=1e-4)
    for part in KgeTrainer.weights, KgeTrainer.optimizer_state:
        for name, rows in part(on_cpu).items():
            np.testing.assert_allclose(part(on_gpu)[name], rows, atol=1e-4, rtol=1e-3, err_msg=name)
    assert on_gpu.hardware.on_gpu
    return on_gpu


@pytest.mark.parametrize("values", STEPS, ids=lambda values: values["model"])
def test_an_epochs_steps_are_the_cpus(device, values):
    assert_same_epoch(device, values)


def test_several_steps_are_one_replay(device, simulator, monkeypatch):
    monkeypatch.setattr(step, "STEPS_TOGETHER", 4)
    monkeypatch.setattr("graphmill.strategies.kge.trainer._BURST_SECONDS", 1e6)
    replays = simulator.replays
    assert_same_epoch(device, STEPS[2])
    assert simulator.replays == replays + 3  # Six steps, in bursts of 1, 4 and 1.


def test_equal_queries_share_their_known_answers(device, simulator, monkeypatch):
    tails = np.arange(1, 201)
    graph = KnowledgeGraph(gm.from_triples(np.stack([0 * tails, 0 * tails, tails], 1)))
    embeddings, sizes = random_embeddings(201, 1, dim=6), []
    queries, there = TripleQueries(graph, graph.train, True, None), place_ranking(HardwareRequest(), embeddings, graph)
    monkeypatch.setattr(memory, "RANKING_FLOATS", 96 * 400)
    monkeypatch.setattr(ranking, "BLOCK", 400)
    monkeypatch.setattr(simulator, "on_allocation", lambda new: new.dtype == torch.int64 and sizes.append(new.numel()))
    assert queries.ranks(there).tolist() == queries.ranks(embeddings).tolist()
    assert max(sizes) < 200 * 200 // 10


@pytest.mark.parametrize("model", MODELS)
def test_ranks_are_the_cpus(device, monkeypatch, model):
    odd = MODELS.index(model) % 2
    embeddings = random_embeddings(30, 3, model=model, dim=6, reciprocal=model in ("complex", "rescal"))
    embeddings.entities.rows[5:9] = embeddings.entities.rows[4]  # They tie.
    there = place_ranking(HardwareRequest("pinned-cuda" if odd else "cuda-cuda"), embeddings, GRAPH)
    monkeypatch.setattr(ranking, "BLOCK", 25)
    monkeypatch.setattr(ranking, "_SLAB_BLOCKS", 2)
    monkeypatch.setattr(memory, "RANKING_FLOATS", 25 * 20)
    monkeypatch.setattr(ranking, "_PIECE_PAIRS", 16)
    for filtered, candidates in (True, None), (odd, np.arange(2, 27, 2)):
        queries = TripleQueries(GRAPH, GRAPH.split("test")[: 30 if candidates is None else 6], filtered, candidates)
        assert queries.ranks(there).tolist() == queries.ranks(replace(there, on_device=None)).tolist()
    assert there.on_device.mode != "cpu-cpu"


def test_a_score_that_is_not_finite_is_not_ranked(device):
    embeddings = random_embeddings(30, 3, dim=6)
    embeddings.entities.rows[17, 2] = np.nan
    with pytest.raises(NotFinite):
        TripleQueries(GRAPH, GRAPH.split("test")[:2], False, None).ranks(
            place_ranking(HardwareRequest(), embeddings, GRAPH)
        )


def test_a_run_moves_between_devices(device, tmp_path, cli):
    GRAPH.graph.save(store := tmp_path / "store")
    options = SMALL | {"model": "complex", "epochs": 3, "precision": "fp32"}
    expected = gm.kge.train(store, tmp_path / "cpu", deterministic=True, **options)
    gm.kge.train(store, tmp_path / "moved", deterministic=True, max_steps=2, **options)
    moved = gm.kge.train(store, tmp_path / "moved", resume=True, deterministic=False, max_steps=7, precision="fp32")
    got = gm.kge.train(store, tmp_path / "moved", resume=True, deterministic=True)
    assert [run["mode"] for run in (expected, moved, got)] == ["cpu-cpu", "cuda-cuda", "cpu-cpu"]
    ours, theirs = (load_file(Path(run["run"], "checkpoint.safetensors")) for run in (got, expected))
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, rtol=1e-3)
    ranked = cli("kge", "eval", tmp_path / "cpu", "--json").json
    assert (ranked["mode"], ranked["mrr"]) == ("cuda-cuda", pytest.approx(expected["mrr"]))


@pytest.mark.parametrize("flags", [[], ["--mix_cpu_gpu"]])
def test_dglkes_gpu_flag_trains_saves_and_ranks_there(device, tmp_path, cli, flags):
    for name, rows in zip(("train", "valid", "test"), np.split(random_triples(30, 3, 100), [70, 90]), strict=True):
        (tmp_path / f"{name}.txt").write_text("".join(f"e{h}\tr{r}\te{t}\n" for h, r, t in rows))
    data = ["--data_path", tmp_path, "--dataset", "d", "--format", "raw_udd_hrt", "--json", "--model_name", "DistMult"]
    data += ["--data_files", "train.txt", "valid.txt", "test.txt"]
    sizes = ["--hidden_dim", 6, "--batch_size", 20, "--neg_sample_size", 10, "--max_step", 3, "--lr", 0.5, "--test"]
    outcome = cli("dglke", "train", *data, *sizes, "--save_path", tmp_path / "saved", "--gpu", 0, *flags)
    assert f"--mode {'pinned' if flags else 'cuda'}-cuda, in tf32" in outcome.stderr
    for gpu in -1, 0:
        saved = cli("dglke", "eval", *data, "--model_path", outcome.json["model_path"], "--gpu", gpu).json
        assert saved["mrr"] == pytest.approx(outcome.json["mrr"])
