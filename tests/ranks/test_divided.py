"""A graph that is divided among three real ranks gives what the whole graph gives one process.

Starting ranks takes far longer than these cases do, so one job runs them all, and the tests read its results.
"""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.inference import stacks as divided
from graphmill.inference.base import InferenceOptions
from graphmill.inference.layerwise import infer_in_chunks
from graphmill.models.gnn import precompute
from graphmill.models.gnn.stacks import GAT, GCN, GATv2, GraphSAGE
from graphmill.partition.writer import write_partition
from graphmill.runtime.ranks import run_job
from graphmill.runtime.run_folder import RunFolder
from graphmill.sampling.rows import PlacedRows, densify
from graphmill.sampling.stages import sample_stage
from graphmill.sources import requests
from graphmill.sources.opening import open_graph, open_source
from graphmill.sources.remote_features import RemoteFeatures, hottest_remote_nodes
from graphmill.store import NODE
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.partitioned_stack import PartitionedStack
from graphmill.strategies.gnn.split_layers import SplitLayers
from graphmill.strategies.gnn.split_routes import split_sample_stage
from graphmill.training.gnn import train as training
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
    "uneven parts": ("dense", 2, {"model": "sage", "fanout": [2]}, Resources()),
    "seeds on parts": ("dense", 3, {"model": "sage", "fanout": [2, 2, 2]}, Resources()),
    "layers on parts": ("dense", 3, {"model": "gcn", "fanout": [2, 2, 2]}, Resources()),
    "layers with an idle rank": ("sparse", 2, {"model": "gcn_ns", "self_loop": True}, Resources()),
    "layers of the whole graph": ("dense", 0, {"model": "sage", "fanout": [2, 2, 2]}, Resources(workers=1)),
    "attention": ("dense", 3, {"model": "gat", "attention_dropout": 0.2, "sampler": "labor"}, Resources()),
    "GATv2 on disk": (
        "sparse",
        2,
        {"model": "gatv2", "residual": True, "fanout": [2] * 3},
        Resources(memory=60_000),
    ),
    "attention on the whole graph": ("dense", 0, {"model": "gat", "heads": 2}, Resources()),
    "the largest": ("dense", 2, {"model": "sage", "aggregation": "max", "norm": "layer", "replace": True}, Resources()),
    "weighted sums": ("dense", 3, {"model": "gin", "edge_weights": True, "norm": "layer"}, Resources(workers=1)),
    "weights on joined parts": ("sparse", 5, {"model": "gcn", "edge_weights": True, "sampler": "labor"}, Resources()),
    "weights with an idle rank": ("dense", 2, {"model": "sage", "edge_weights": True}, Resources()),
    "weights of the whole graph": ("dense", 0, {"model": "sage", "edge_weights": True}, Resources()),
    "rows": ("bare", 3, {"model": "sage"}, Resources(workers=1)),
    "rows with an idle rank": ("bare", 2, {"model": "gat", "sampler": "labor"}, Resources()),
    "rows and features": ("dense", 3, {"model": "gcn", "learn_rows": "all", "edge_weights": True}, Resources()),
    "rows and sparse features": ("sparse", 5, {"model": "sage", "learn_rows": "all"}, Resources()),
    "history on parts": ("dense", 3, {"model": "gcn_cv", "self_loop": True, "fanout": [1]}, Resources(workers=1)),
    "two histories": ("dense", 2, {"model": "graphsage_cv", "scaling": "standard"}, Resources()),
    "history of sparse features": ("sparse", 5, {"model": "graphsage_cv", "fanout": [2]}, Resources()),
}
# What the ranks divide. Where the name says so it is imposed, since a graph this small would not choose it.
DIVIDED = {"a part a rank": "layers", "uneven parts": "seeds", "history on parts": "layers"}
DIVIDED |= {name: name.split()[0] for name in RUNS if name.startswith(("seeds", "layers"))}


@dataclass
class Request:
    folder: Path


def run_cases(ranks, request):
    requests._ROUND_BYTES, divided._GATHERED_FLOATS, patch = 2000, 2000, pytest.MonkeyPatch()
    found = {"runs": {}}
    for kind, parts in ("dense", 3), ("sparse", 5), ("dense", 2), ("sparse", 0):
        whole = gm.open(request.folder / f"{kind}-0")
        source = open_source(open_graph(request.folder / f"{kind}-{parts}", None), ranks)
        found[kind, parts] = _compare_batches(source, whole), _compare_inference(source, whole)
        _compare_split_batches(source.shard, whole)
    for name, (kind, parts, settings, resources) in RUNS.items():
        with patch.context() as patched:
            patched.setattr(
                "graphmill.training.gnn.strategy.is_large", lambda _, name=name: name == "sampled validation"
            )
            patched.setattr(precompute, "_ROUND_FLOATS", 5000)
            patched.setattr("graphmill.store.tensors.PIECE_BYTES", 10_000)
            if name.startswith(("seeds", "layers")):
                for task in SplitLayers, PartitionedStack:
                    patched.setattr(task, "_split_pays", lambda *_, name=name: DIVIDED[name] == "layers")
            place = str(request.folder / f"{kind}-{parts}"), None, None, request.folder / name
            asked = training._Request(*place, None, None, COMMON | settings, False, False, False, resources)
            if name in (
                "two histories",
                "rows with an idle rank",
            ):  # It is stopped half way, and resumed as if the ranks had no folder in common.
                training._train(ranks, msgspec.structs.replace(asked, given=asked.given | {"max_steps": 3}))
                asked.resume = True
                patched.setattr(ranks, "launched", True)
            found["runs"][name] = training._train(ranks, asked)
    return found


def _compare_split_batches(shard, whole):
    """The ranks' blocks together have each target of the whole batch's once, with the same neighbours."""
    ranks, fanout, seeds = shard.ranks, [3, -1, 2], np.arange(0, 600, 50)
    own = seeds[shard.holder(seeds) == ranks.rank]
    here, there = (gm.Batch(torch.from_numpy(some), 5, 7) for some in (own, seeds))
    split_sample_stage(shard, ranks, fanout)(here)
    sample_stage(whole, fanout)(there)
    for ours, theirs in zip(here.blocks, there.blocks, strict=True):
        assert sorted(np.concatenate(ranks.all_gather(ours.host.targets))) == sorted(theirs.host.targets)
        assert sorted(np.concatenate(ranks.all_gather(_edges(ours))).tolist()) == sorted(_edges(theirs).tolist())


def _edges(block):
    return np.stack([block.host.targets.repeat(np.diff(block.host.offsets)), block.host.neighbors], 1)


def _compare_batches(source, whole):
    """Returns the bytes that all ranks sent for features, without a cache and with one."""
    shard = source.shard
    ranks, fanout, table = shard.ranks, [3, -1, 5], dense_features(whole).numpy()
    seeds = np.random.default_rng(ranks.rank).integers(600, size=(4, 10 * ranks.rank))  # Rank 0 has none.
    inputs = []
    for step in range(4):
        here, there = (gm.Batch(torch.from_numpy(seeds[step]), step, 7) for _ in range(2))
        source.with_fanout(fanout).sample_stage()(here)
        sample_stage(whole, fanout)(there)
        for ours, theirs in zip(here.blocks, there.blocks, strict=True):
            assert torch.equal(ours.src_nodes, theirs.src_nodes) and torch.equal(ours.edge_index, theirs.edge_index)
        inputs.append(here.blocks[0].host.sources)
    sent = np.zeros(2, np.int64)
    for cached in 0, 1:
        hot = hottest_remote_nodes(shard, inputs[:2], 150 * cached)
        features, before = RemoteFeatures(shard, ranks, hot, lambda rows: rows, 600, 2), ranks.bytes_sent
        distinct = [np.unique(nodes)[::-1].copy() for nodes in inputs[2:]]
        for nodes, rows in zip(distinct, list(map(features.fetch, distinct)), strict=True):
            rows = rows.table[rows.places] if isinstance(rows, PlacedRows) else densify(rows, 12)
            np.testing.assert_array_equal(rows, table[nodes])
        sent[cached] = ranks.bytes_sent - before
    ranks.all_reduce(sent)
    return sent.tolist()


def _compare_inference(source, whole):
    """Returns whether the rows were kept on disk, for each budget."""
    on_disk = []
    for model_type, memory in (GraphSAGE, None), (GCN, None), (GraphSAGE, 100_000), (GAT, None), (GATv2, 100_000):
        torch.manual_seed(0)
        model = model_type(12, 40, 3, scaling="standard")
        model.scaler.fit(source.features(NODE))
        inference = divided.StackEngine(source, InferenceOptions(memory), model)
        chunks = list(inference.chunks(NODE, True))
        on_disk.append(inference._plan(memory or 1 << 30, True)[1])
        if source.ranks.rank == 0:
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
    dense.edges.columns["weight"] = np.random.default_rng(0).random(dense.num_edges, np.float32)
    columns = dense.columns | {"feat": to_sparse(dense.columns["feat"].clip(0))}
    sparse = replace(dense, node_sets={NODE: replace(dense.nodes, columns=columns)})
    bare = replace(dense, node_sets={NODE: replace(dense.nodes, columns={"label": dense.columns["label"]})})
    for kind, graph, counts in ("dense", dense, (2, 3)), ("sparse", sparse, (2, 5)), ("bare", bare, (2, 3)):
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
    assert on_disk == [False, False, True, False, True]


@pytest.mark.parametrize("name", RUNS)
def test_three_ranks_reach_the_weights_and_metrics_of_one(found, folder, tmp_path, monkeypatch, name):
    kind, parts, settings, _ = RUNS[name]
    monkeypatch.setattr("graphmill.training.gnn.strategy.is_large", lambda _: name == "sampled validation")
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
    ours, theirs = (RunFolder(run).read_checkpoint().optimizer for run in (folder / name, tmp_path / "one"))
    histories = [key for key in theirs if "history" in key]
    assert ours.keys() == theirs.keys() and bool(histories) == settings["model"].endswith("_cv")
    for key in histories:
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-3)
    assert name not in DIVIDED or three["divided"] == DIVIDED[name]
    if parts:
        assert three["fetched_bytes_per_step"] > 0
        cached = name != "several parts a rank" and not histories and not name.startswith("rows")
        assert bool(three["cache_hit_rate"]) == cached


@pytest.mark.parametrize("name", ["a part a rank", "history on parts", "rows and features"])
def test_a_checkpoint_reopens_at_another_number_of_ranks_and_parts(found, folder, tmp_path, cli, name):
    settings = COMMON | RUNS[name][2]
    run = shutil.copytree(folder / name, tmp_path / "run")
    assert cli("info", run, "--json").json["store_problem"] is None
    gm.train(folder / "dense-2", run, resume=True, epochs=4)
    resumed = gm.train(folder / "dense-0", run, resume=True, epochs=5)
    unbroken = gm.train(folder / "dense-0", tmp_path / "unbroken", **settings | {"epochs": 5})
    assert resumed["steps"] == 10 and resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-4)
    assert "holds other data" in cli("gnn", "train", folder / "sparse-2", "--out", run, "--resume").error


@pytest.mark.parametrize("name", ["history on parts", "two histories"])
def test_a_control_variate_model_predicts_on_parts_what_it_does_on_the_store(found, folder, tmp_path, cli, name):
    tables = []
    for store in "dense-2", "dense-0":
        gm.predict(folder / name, tmp_path / f"{store}.parquet", store=folder / store)
        tables.append(pq.read_table(tmp_path / f"{store}.parquet").to_pydict())
    assert tables[0] == tables[1] | {"score": pytest.approx(tables[1]["score"], abs=1e-5)}
    assert cli("info", folder / "dense-2", "--verify", "--json").json["parts"] == 2
