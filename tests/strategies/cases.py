"""A case for each task, model and source that ranks can train, and the work that a job of real ranks does on them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import graphmill as gm
from graphmill.api import inspect as api_inspect
from graphmill.api import predict as api_predict
from graphmill.api import train as api_train
from graphmill.inference import stacks, typed
from graphmill.inference.base import InferenceOptions
from graphmill.inference.layerwise import infer_in_chunks
from graphmill.models.gnn import precompute
from graphmill.nn import GAT, GCN, GATv2, GraphSAGE
from graphmill.prediction.gnn import predict as prediction
from graphmill.prediction.gnn.tables import PredictionQuery
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.run_folder import AUTO, COMPLETION, RECOMMENDER
from graphmill.runtime.run_folder import GRAPHS as WHOLE_GRAPHS
from graphmill.sampling.rows import PlacedRows, densify
from graphmill.sampling.stages import sample_stage
from graphmill.settings.gnn import given_values
from graphmill.sources import requests
from graphmill.sources.opening import MemoryLimit, open_graph, open_source
from graphmill.sources.remote_features import RemoteFeatures, hottest_remote_nodes
from graphmill.store import NODE
from graphmill.strategies.gnn import trainer
from graphmill.strategies.gnn.base import Resources
from graphmill.strategies.gnn.partitioned_stack import PartitionedStack
from graphmill.strategies.gnn.split_layers import SplitLayers
from graphmill.strategies.gnn.split_routes import split_sample_stage
from graphmill.training.gnn import train as training
from tests.databases import CHURN
from tests.graphs import dense_features
from tests.sources.contract import CONTRACT

STEPS = 6
# 300 training nodes in batches of 299, and the shop's 96 in batches of 95, leave one in which two ranks have nothing.
OF_GRAPHS, OF_THE_SHOP = (
    {"hidden": 16, "batch_size": 299, "fanout": [4, 3], "lr": 0.01},
    {"hidden": 8, "batch_size": 95},
)
GRAPHS = ("dense", "sparse", "bare", "numbers", "several")
RIDGE = {"model": "ridge", "max_steps": 1, "hidden": None, "lr": None}


@dataclass
class Case:
    store: str  # one of GRAPHS, or a store of the shop
    parts: int  # 0 for the whole store
    strategy: str
    own_settings: dict
    resources: Resources = field(default_factory=Resources)
    divided: str | None = None  # What the ranks divide. It is imposed, since a graph this small would not choose it.

    @property
    def settings(self):
        values = (OF_GRAPHS if self.store in GRAPHS else OF_THE_SHOP) | {"max_steps": STEPS} | self.own_settings
        return {name: value for name, value in values.items() if value is not None}

    @property
    def path(self):
        return f"{self.store}-{self.parts}" if self.parts else self.store

    @property
    def queries(self):
        return [{}, {"embeddings": True}] if self.own_settings.get("task") == "link" or self.parts else [{}]


def shop(store, parts=0, strategy=None, **settings):
    return Case(store, parts, strategy or ("Partitioned" if parts else "DataParallel"), settings)


def stack(store, parts, model, resources=None, divided=None, **settings):
    return Case(
        store,
        parts,
        "PartitionedStack" if parts else "SplitLayers",
        {"model": model} | settings,
        resources or Resources(),
        divided,
    )


ENCODED = {"encode_columns": True, "edge_rows": True, "fanout": [2, 2]}
PLAIN, NEGATIVES = "PartitionedPlain", "SharedNegatives"
WORKER, TIGHT = Resources(workers=1), Resources(memory=60_000)
CASES = {
    "typed nodes": shop("typed", fanout=[2, 2]),
    "rgcn": shop("typed", model="rgcn", fanout=[2], learn_rows="all", input_dropout=0.2),
    "nodes in time": shop("typed", temporal="uniform", as_of="end", fanout=[2, 2]),
    "edge features": shop("amounts", 4, fanout=[2, 2]),
    "featureless nodes": shop("follows", fanout=[2, 2], sampler="labor"),
    "weighted nodes": shop("friends", 2, PLAIN, model="gin", weighted=True, fanout=[2, 2], norm="layer"),
    "links": shop("two-sided", 0, NEGATIVES, task="link"),
    "typed attention": shop("two-sided", 4, task="link", model="gat", attention_dropout=0.2),
    "directed links": shop("dated", 4, task="link", model="gcn", weighted=True, edge_weights=True),
    "fewer links than ranks": Case("dense", 2, PLAIN, {"task": "link", "batch_size": 2, "negatives": 7}),
    "links in time": shop("timed", task="link"),
    "links among other types": shop("typed", 4, task="link", edge_type="follows"),
    "embeddings": shop("friends", 0, NEGATIVES, task="embed", replace=True),
    "node2vec": shop("follows", model="node2vec"),
    "lightgcn": shop("typed", task="link", edge_type="follows", model="lightgcn", negatives=20),
    "sasrec": shop("timed", task="link", model="sasrec", fanout=[4, 4], negatives=20, lr=0.001),
    "a pair decoder": shop("two-sided", task="link", model="lightgcn", decoder="pair"),
    "a pair decoder on parts": shop("timed", 4, task="link", model="lightgcn", decoder="pair", split="last"),
    "pairs of one type on parts": shop("dated", 2, PLAIN, task="link", decoder="pair", split="random"),
    "edges": shop("fraud", split="random", class_weights="balanced"),
    "edges in time": shop("fraud"),
    "rgcn on parts": shop("typed", 4, model="rgcn", fanout={"*": [2, 2], "follows": [0, 3]}, learn_rows="all"),
    "encoded columns on parts": shop("typed", 2, known_labels=True, reverse_edges=True, **ENCODED),
    "nodes at a time on parts": shop("dated", 4, PLAIN, as_of="500", temporal="recent", fanout=[2, 2]),
    "links in time on parts": shop("timed", 2, task="link"),
    "last links on parts": shop("typed", 4, task="link", edge_type="buys", split="last"),
    "embeddings on parts": shop("friends", 2, task="embed", model="jknet"),
    "node2vec on parts": shop("friends", 4, model="node2vec", p=0.5, q=2.0, weighted=True, walk_length=6),
    "lightgcn on parts": shop("timed", 4, task="link", model="lightgcn", negatives=20),
    "sasrec on parts": shop("timed", 2, task="link", model="sasrec", fanout=[4], negatives=20, lr=0.001),
    "edges on parts": shop("fraud", 2, split="random", as_of="end"),
    "edges in time on parts": shop("fraud", 4, **ENCODED),
    "numbers": stack("numbers", 0, "sage"),
    "numbers on parts": stack("numbers", 4, "sage"),
    "several labels": stack("several", 0, "gcn"),
    "several labels on parts": stack("several", 2, "gcn"),
    "typed nodes on disk": shop("typed", fanout=[2, 2]),
    "typed links on disk": shop("two-sided", 0, NEGATIVES, task="link"),
    "attention on the whole graph": Case("dense", 0, "DataParallel", {"model": "gat", "heads": 2}),
    "weights of the whole graph": Case("dense", 0, "DataParallel", {"model": "sage", "edge_weights": True}),
    "a shared history": Case("dense", 0, "SharedHistory", {"model": "graphsage_cv"}),
    "layers of the whole graph": stack("dense", 0, "sage", WORKER, "layers", fanout=[2, 2, 2]),
    "seeds of the whole graph": stack("sparse", 0, "gcn", None, "seeds"),
    "a part a rank": stack("dense", 3, "sage", WORKER, scaling="standard"),
    "several parts a rank": stack("sparse", 5, "gcn", Resources(cache=0), scaling="standard"),
    "a rank with no part": stack("sparse", 2, "gcn_ns", self_loop=True, scaling="rows"),
    "sampled validation": stack("dense", 3, "sage", TIGHT, test_batch_size=64, input_dropout=0.2),
    "uneven parts": stack("dense", 2, "sage", fanout=[2]),
    "seeds on parts": stack("dense", 3, "sage", None, "seeds", fanout=[2, 2, 2]),
    "layers on parts": stack("dense", 3, "gcn", None, "layers", fanout=[2, 2, 2]),
    "layers with an idle rank": stack("sparse", 2, "gcn_ns", None, "layers", self_loop=True),
    "attention": stack("dense", 3, "gat", attention_dropout=0.2, sampler="labor"),
    "GATv2 in files": stack("sparse", 2, "gatv2", TIGHT, residual=True, fanout=[2] * 3),
    "the largest": stack("dense", 2, "sage", aggregation="max", norm="layer", replace=True),
    "weighted sums": stack("dense", 3, "gin", WORKER, edge_weights=True, norm="layer"),
    "weights on joined parts": stack("sparse", 5, "gcn", edge_weights=True, sampler="labor"),
    "weights with an idle rank": stack("dense", 2, "sage", edge_weights=True),
    "rows": Case("bare", 3, "Partitioned", {"model": "sage"}, WORKER),
    "rows with an idle rank": Case("bare", 2, "Partitioned", {"model": "gat", "sampler": "labor"}),
    "rows and features": Case("dense", 3, "Partitioned", {"model": "gcn", "learn_rows": "all", "edge_weights": True}),
    "rows and sparse features": Case("sparse", 5, "Partitioned", {"model": "sage", "learn_rows": "all"}),
    "history on parts": Case(
        "dense", 3, "PartitionedHistory", {"model": "gcn_cv", "self_loop": True, "fanout": [1]}, WORKER
    ),
    "two histories": Case("dense", 2, "PartitionedHistory", {"model": "graphsage_cv", "scaling": "standard"}),
    "history of sparse features": Case("sparse", 5, "PartitionedHistory", {"model": "graphsage_cv", "fanout": [2]}),
    "a registered network": Case("dense", 0, "DataParallel", {"model": "jknet"}),
    "a registered network for links": shop("friends", 0, NEGATIVES, model="jknet", task="link"),
    "a registered network on parts": Case("sparse", 3, "Partitioned", {"model": "jknet", "input_dropout": 0.0}),
    "an estimator": Case("dense", 0, "EstimatorTrainer", RIDGE),
    "an estimator on parts": Case("dense", 2, "EstimatorTrainer", RIDGE),
}

EVALUATED = "links in time on parts", "edges on parts", "rgcn on parts"  # by `graphmill eval`


@dataclass
class SearchCase:
    """Of `graphmill train`."""

    task: str
    store: str
    parts: tuple[int, ...]  # It runs on each number of them, and with 0 on the whole store.
    flags: dict
    queries: tuple[dict, ...] = ({},)  # for `predict`


def recommender(store, parts, *queries, **flags):
    return SearchCase(
        RECOMMENDER, store, parts, {"task": "link", "budget": "2s", "model": ["trees"]} | flags, queries or ({},)
    )


SEARCHES = {
    "a question about the future": SearchCase(AUTO, "database", (4,), CHURN | {"model": ["trees"], "budget": "3s"}),
    "labelled edges": SearchCase(AUTO, "fraud", (0, 2), {"model": ["trees", "sage"], "budget": "1s"}),
    "a recommender": recommender("timed", (2,), {"split": "test"}, model=["trees", "sasrec"]),
    "contacts in time": recommender("dated", (4,), {"at": "700"}),
    "last links among other types": recommender("typed", (4,), table="buys", split="last"),
    "links at random": recommender("friends", (0,), {"top_k": 3, "keep_known": True}),
    "the links of a table": recommender("database", (2,), table="customers", over="lines"),
    "rules and embeddings": SearchCase(COMPLETION, "world", (2,), {"budget": "1s", "model": ["rules", "complex"]}),
    "rules in time": SearchCase(
        COMPLETION, "events", (0, 4), {"budget": "1s", "model": ["rules"]}, ({"split": "test"},)
    ),
    "whole graphs": SearchCase(
        WHOLE_GRAPHS, "molecules", (0, 4), {"budget": "1s", "model": ["trees", "gin"]}, ({}, {"ids": ["m3", "m1"]})
    ),
    "one network of whole graphs": SearchCase(
        WHOLE_GRAPHS, "molecules", (2,), {"model": "gcn", "hidden": 8, "batch_size": 47, "epochs": 2}
    ),
}
SEARCHED = [(name, parts) for name, case in SEARCHES.items() for parts in case.parts]


@dataclass
class Request:
    stores: Path
    out: Path


def run_cases(ranks, request):
    found = {"runs": {}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(requests, "_ROUND_BYTES", 2000)
        patch.setattr(stacks, "_GATHERED_FLOATS", 8000)
        patch.setattr(typed, "_SENT_FLOATS", 100)
        patch.setattr(precompute, "_ROUND_FLOATS", 5000)
        patch.setattr("graphmill.store.tensors.PIECE_BYTES", 10_000)
        for name in "reference", "reference-2", "sparse reference-5":
            for check in CONTRACT:
                check(open_source(open_graph(request.stores / name, None), ranks))
        for name in "dense-3", "sparse-5", "dense-2", "sparse":
            source, whole = (
                open_source(open_graph(request.stores / name, None), ranks),
                gm.open(request.stores / name.split("-")[0]),
            )
            found[name] = _compare_batches(source, whole), _compare_inference(source, whole)
            _compare_split_batches(source.shard, whole)
        patch.setattr(requests, "_ROUND_BYTES", 6000)  # A layer's rows still take several rounds.
        for name, case in CASES.items():
            found["runs"][name] = _train(ranks, request, name, case)
            for number, query in enumerate(case.queries):
                files = request.out / name, request.out / f"{name} {number}.parquet"
                options = None, None, MemoryLimit(), False, False, HardwareRequest(None, "fp32")
                prediction._predict(ranks, prediction._Request(*files, PredictionQuery(**query), *options))
        patch.setattr(ranks, "launched", True)  # as if they had no folder in common
        as_in_tests(patch)
        patch.setattr("graphmill.retrieval.sharded._PIECE_ENTRIES", 20_000)
        found["searches"] = {one: _search(ranks, request, *one) for one in SEARCHED}
        for name in EVALUATED:
            asked = api_inspect._Request(request.out / name, None, None, None, None, None, [])
            found["runs"][name]["evaluated"] = api_inspect._evaluate_network(ranks, asked)
    return found


def as_in_tests(patch):
    """So that a slow machine tries the same as a fast one, and all is small."""
    patch.setattr("graphmill.training.links.planning.MAX_FOLDS", 1)
    patch.setattr("graphmill.training.completion.planning._MOST_EPOCHS", 2)
    patch.setattr("graphmill.training.kge.defaults._DIMS", {"complex": 32})
    for search in "auto", "links", "completion":
        patch.setattr(f"graphmill.training.{search}.search.allowed_seconds", lambda *_: 1e9)


def _search(ranks, request, name, parts):
    case, stem = SEARCHES[name], request.out / f"{name} on {parts}"
    run, store = (
        request.out / "nowhere" if ranks.rank else stem,
        request.stores / (case.store + f"-{parts}" * bool(parts)),
    )
    flags = api_train.as_settings(case.flags, case.task)
    results = api_train._search(ranks, api_train._SearchRequest(case.task, store, run, flags, False, False, None, []))
    for number, query in enumerate(case.queries):
        api_predict._search_job(
            ranks, api_predict._SearchRequest(case.task, run, Path(f"{stem} {number}.parquet"), query, [])
        )
    evaluated = api_inspect._evaluate_search(ranks, api_inspect._Request(run, None, None, None, None, None, []))
    return results | {"evaluated": evaluated}


def _train(ranks, request, name, case):
    """It is stopped half way, and resumed. On parts, as if the ranks had no folder in common."""
    chosen, make_trainer = [], training.make_trainer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "make_trainer", lambda *given: chosen.append(make_trainer(*given)) or chosen[-1])
        patch.setattr("graphmill.training.gnn.strategy.is_large", lambda _: name == "sampled validation")
        for strategy in (SplitLayers, PartitionedStack) if case.divided else ():
            patch.setattr(strategy, "_split_pays", lambda *_: case.divided == "layers")
        if name.endswith("on disk") and ranks.rank:  # The ranks need not have the same room.
            patch.setattr(trainer, "room_for_layers", lambda *_: 2000)
            patch.setattr(typed, "_LEAST_PIECE_BYTES", 20_000)
        place = str(request.stores / case.path), None, None, request.out / name, None, None
        for steps in -(-case.settings["max_steps"] // 3), case.settings["max_steps"]:
            given = given_values(case.settings) | {"max_steps": steps}
            results = training._train(ranks, training._Request(*place, given, True, False, False, case.resources))
            patch.setattr(ranks, "launched", bool(case.parts))
    return results | {"strategy": type(getattr(chosen[-1], "strategy", chosen[-1])).__name__}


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
        inference = stacks.StackEngine(source, InferenceOptions(memory), model)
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
