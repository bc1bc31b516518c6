"""A graph that is divided among three real ranks gives what the whole graph gives one process.

Starting ranks takes far longer than these cases do, so one job runs them all, and the tests read its results.
"""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.gnn import divided, training
from graphmill.gnn.graph_source import hold, open_graph
from graphmill.gnn.layerwise import infer_in_chunks
from graphmill.gnn.models import GCN, GraphSAGE
from graphmill.gnn.node_task import Resources
from graphmill.partition.writer import write_partition
from graphmill.runtime.ranks import run_job
from graphmill.runtime.remote import requests
from graphmill.runtime.remote.features import RemoteFeatures, hottest_remote_nodes
from graphmill.runtime.remote.stages import remote_sample_stage
from graphmill.sampling.rows import PlacedRows, densify
from graphmill.sampling.stages import sample_stage
from graphmill.store import NODE
from tests.graphs import dense_features, learnable_graph, to_sparse

# 300 training nodes in batches of 299 leave a last batch of one, in which two ranks have nothing.
COMMON = {"hidden": 16, "epochs": 3, "epochs_given": True, "batch_size": 299, "fanout": [4, 3], "lr": 0.01}
RUNS = {  # name: (the graph, its parts or 0 for the whole store, settings, resources)
    "a part a rank": ("dense", 3, {"model": "sage", "scaling": "standard"}, Resources(workers=1)),
    "several parts a rank": ("sparse", 5, {"model": "gcn", "scaling": "standard"}, Resources(cache=0)),
    "a rank with no part": ("sparse", 2, {"model": "gcn_ns", "self_loop": True, "scaling": "rows"}, Resources()),
    "sampled validation": (
        "dense",
        3,
        {"model": "sage", "test_batch_size": 64, "input_dropout": 0.2},
        Resources(memory=60_000),
    ),
    "the whole graph": ("dense", 0, {"model": "graphsage_cv"}, Resources()),
}


@dataclass
class Request:
    folder: Path


def run_cases(ranks, request):
    requests._ROUND_BYTES, divided._GATHERED_FLOATS, patch = 2000, 2000, pytest.MonkeyPatch()
    found = {"runs": {}}
    for kind, parts in ("dense", 3), ("sparse", 5), ("dense", 2), ("sparse", 0):
        whole = gm.open(request.folder / f"{kind}-0")
        holdings = hold(open_graph(request.folder / f"{kind}-{parts}", None), ranks)
        found[kind, parts] = _compare_batches(holdings, whole), _compare_inference(holdings, whole)
    for name, (kind, parts, settings, resources) in RUNS.items():
        with patch.context() as patched:
            patched.setattr("graphmill.gnn.node_task.is_large", lambda _, name=name: name == "sampled validation")
            place = str(request.folder / f"{kind}-{parts}"), None, None, request.folder / name
            asked = training._Request(*place, None, None, COMMON | settings, False, False, False, resources)
            found["runs"][name] = training._train(ranks, asked)
    return found


def _compare_batches(holdings, whole):
    """Returns the bytes that all ranks sent for features, without a cache and with one."""
    ranks, fanout, table = holdings.ranks, [3, -1, 5], dense_features(whole).numpy()
    seeds = np.random.default_rng(ranks.rank).integers(600, size=(4, 10 * ranks.rank))  # Rank 0 has none.
    inputs = []
    for step in range(4):
        here, there = (gm.Batch(torch.from_numpy(seeds[step]), step, 7) for _ in range(2))
        remote_sample_stage(holdings, ranks, fanout)(here)
        sample_stage(whole, fanout)(there)
        for ours, theirs in zip(here.blocks, there.blocks, strict=True):
            assert torch.equal(ours.src_nodes, theirs.src_nodes) and torch.equal(ours.edge_index, theirs.edge_index)
        inputs.append(here.blocks[0].host.sources)
    sent = np.zeros(2, np.int64)
    for cached in 0, 1:
        hot = hottest_remote_nodes(holdings, inputs[:2], 150 * cached)
        features, before = RemoteFeatures(holdings, ranks, hot, lambda rows: rows, 600, 2), ranks.bytes_sent
        distinct = [np.unique(nodes)[::-1].copy() for nodes in inputs[2:]]
        for nodes, rows in zip(distinct, list(map(features.fetch, distinct)), strict=True):
            rows = rows.table[rows.places] if isinstance(rows, PlacedRows) else densify(rows, 12)
            np.testing.assert_array_equal(rows, table[nodes])
        sent[cached] = ranks.bytes_sent - before
    ranks.add_up(sent)
    return sent.tolist()


def _compare_inference(holdings, whole):
    """Returns whether the rows were kept on disk, for each budget."""
    on_disk = []
    for model_type, memory in (GraphSAGE, None), (GCN, None), (GraphSAGE, 100_000):
        torch.manual_seed(0)
        model = model_type(12, 40, 3, scaling="standard")
        model.scaler.fit(holdings)
        inference = divided.Inference(holdings, model)
        chunks = list(inference.chunks_for_rank_zero(memory, None, True))
        on_disk.append(inference._plan(memory or 1 << 30, True)[1])
        if holdings.ranks.rank == 0:
            model.scaler.fit(whole.columns["feat"])
            (expected,) = infer_in_chunks(model, whole, embeddings=True)
            assert len(chunks) > 1 and [chunk.start for chunk in chunks[1:]] == [chunk.stop for chunk in chunks[:-1]]
            for part in "logits", "embeddings":
                together = np.concatenate([getattr(chunk, part) for chunk in chunks])
                np.testing.assert_allclose(together, getattr(expected, part), atol=1e-5)
    return on_disk


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, dense = tmp_path_factory.mktemp("divided"), learnable_graph()
    columns = dense.columns | {"feat": to_sparse(dense.columns["feat"].clip(0))}
    sparse = replace(dense, node_sets={NODE: replace(dense.nodes, columns=columns)})
    for kind, graph, counts in ("dense", dense, (2, 3)), ("sparse", sparse, (2, 5)):
        graph.save(folder / f"{kind}-0")
        for parts in counts:
            write_partition(folder / f"{kind}-0", folder / f"{kind}-{parts}", parts)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        patch.setattr(requests, "_ROUND_BYTES", requests._ROUND_BYTES)  # The job changes them, here too.
        patch.setattr(divided, "_GATHERED_FLOATS", divided._GATHERED_FLOATS)
        patch.setattr("graphmill.support.threads._chosen", None)
        return run_job(run_cases, Request(folder), procs=3, timeout=120)


@pytest.mark.parametrize("case", [("dense", 3), ("sparse", 5), ("dense", 2), ("sparse", 0)])
def test_samples_rows_and_inference_are_the_whole_graphs_and_the_cache_saves_bytes(found, case):
    (without_cache, with_cache), on_disk = found[case]
    assert with_cache < 0.75 * without_cache
    assert on_disk == [False, False, True]


@pytest.mark.parametrize("name", RUNS)
def test_three_ranks_reach_the_weights_and_metrics_of_one(found, folder, tmp_path, monkeypatch, name):
    kind, parts, settings, _ = RUNS[name]
    monkeypatch.setattr("graphmill.gnn.node_task.is_large", lambda _: name == "sampled validation")
    one, three = gm.train(folder / f"{kind}-0", tmp_path / "one", **COMMON | settings), found["runs"][name]
    assert (three["ranks"], three["steps"], three["settings"]) == (3, 6, one["settings"])
    for key in "loss", "valid_loss", "test_loss", "test_accuracy", "test_f1":
        assert three[key] == pytest.approx(one[key], abs=1e-4)
    logs = [(run / "log.jsonl").read_text().split() for run in (folder / name, tmp_path / "one")]
    for ours, theirs in zip(*logs, strict=True):
        assert json.loads(ours) == pytest.approx(json.loads(theirs), abs=1e-4)
    ours, theirs = (load_file(run / "model.safetensors") for run in (folder / name, tmp_path / "one"))
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-4)
    if parts:
        assert three["fetched_bytes_per_step"] > 0 and (three["cache_hit_rate"] > 0) == (name != "several parts a rank")


def test_a_checkpoint_reopens_at_another_number_of_ranks_and_parts(found, folder, tmp_path, cli):
    settings = COMMON | RUNS["a part a rank"][2]
    run = shutil.copytree(folder / "a part a rank", tmp_path / "run")
    assert cli("info", run, "--json").json["store_problem"] is None
    gm.train(folder / "dense-2", run, resume=True, epochs=4)
    resumed = gm.train(folder / "dense-0", run, resume=True, epochs=5)
    unbroken = gm.train(folder / "dense-0", tmp_path / "unbroken", **settings | {"epochs": 5})
    assert resumed["steps"] == 10 and resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-4)
    assert "holds other data" in cli("gnn", "train", folder / "sparse-2", "--out", run, "--resume").error


def test_what_a_partition_cannot_do_is_refused(folder, tmp_path, cli):
    flags = "gnn", "train", folder / "dense-2", "--out", tmp_path / "run"
    assert "Train it on the whole store" in cli(*flags, "--model", "gcn_cv").error
    assert not (tmp_path / "run").exists()
    assert cli("info", folder / "dense-2", "--verify", "--json").json["parts"] == 2
