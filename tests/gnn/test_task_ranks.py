"""Every task on two real ranks ends in the weights of one, to rounding. One job runs all the cases."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.inference import typed as typed_layerwise
from graphmill.prediction.gnn import predict as prediction
from graphmill.prediction.gnn.tables import PredictionQuery
from graphmill.runtime.hardware import HardwareRequest
from graphmill.runtime.ranks import run_job
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.opening import MemoryLimit
from graphmill.strategies.gnn import trainer
from graphmill.strategies.gnn.base import Resources
from graphmill.training.gnn import train as training

COMMON = {"hidden": 8, "max_steps": 5, "batch_size": 95}  # 96 training nodes leave a batch in which a rank has none.
CASES = {
    "typed nodes": ("typed", {"fanout": [2, 2]}),
    "rgcn": ("typed", {"model": "rgcn", "fanout": [2], "learn_rows": "all", "input_dropout": 0.2}),
    "nodes in time": ("typed", {"temporal": "uniform", "as_of": "end", "fanout": [2, 2]}),
    "edge features": ("amounts", {"fanout": [2, 2]}),
    "featureless nodes": ("follows", {"fanout": [2, 2], "sampler": "labor"}),
    "weighted nodes": ("friends", {"model": "gin", "weighted": True, "fanout": [2, 2], "norm": "layer"}),
    "attention": ("friends", {"model": "gat", "fanout": [2, 2]}),
    "links": ("two-sided", {"task": "link"}),
    "typed attention": ("two-sided", {"task": "link", "model": "gat", "attention_dropout": 0.2}),
    "directed links": ("follows", {"task": "link", "model": "gcn"}),
    "links in time": ("timed", {"task": "link"}),
    "links among other types": ("typed", {"task": "link", "edge_type": "follows"}),
    "embeddings": ("friends", {"task": "embed", "replace": True}),
    "node2vec": ("follows", {"model": "node2vec"}),
    "edges": ("fraud", {"split": "random", "class_weights": "balanced"}),
    "edges in time": ("fraud", {}),
    "typed nodes on disk": ("typed", {"fanout": [2, 2]}),
    "typed links on disk": ("two-sided", {"task": "link"}),
}


@dataclass
class Request:
    stores: Path
    out: Path


def run_cases(ranks, request):
    found = {}
    for name, (store, settings) in CASES.items():
        place = {"store": str(request.stores / store), "out": request.out / name, "resources": Resources()}
        unused = dict.fromkeys(("graph_name", "dataset", "num_feats", "preset", "force", "profile"))
        for steps in 2, 5:  # It is resumed half way.
            given = COMMON | settings | {"max_steps": steps}
            with pytest.MonkeyPatch.context() as patch:
                if name.endswith("on disk") and ranks.rank:  # The ranks need not have the same room.
                    patch.setattr(trainer, "room_for_layers", lambda *_: 2000)
                    patch.setattr(typed_layerwise, "_LEAST_PIECE_BYTES", 20_000)
                patch.setattr(typed_layerwise, "_SENT_FLOATS", 100)
                found[name] = training._train(ranks, training._Request(**place, **unused, given=given, resume=True))
        for number, query in enumerate(questions(settings)):
            out, limit = request.out / f"{name} {number}.parquet", MemoryLimit()
            asked = (
                request.out / name,
                out,
                PredictionQuery(**query),
                None,
                None,
                limit,
                False,
                False,
                HardwareRequest(None, "fp32"),
            )
            prediction._predict(ranks, prediction._Request(*asked))
    return found


def questions(settings):
    return [{}, {"embeddings": True}] if settings.get("task") == "link" else [{}]


@pytest.fixture(scope="module")
def together(shop, tmp_path_factory):
    for store, _ in CASES.values():
        assert shop[store]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        return run_job(run_cases, Request(shop.folder, tmp_path_factory.mktemp("together")), procs=2)


def test_two_ranks_give_the_weights_and_figures_of_one(together, shop, tmp_path):
    for name, (store, settings) in CASES.items():
        one, two = gm.train(shop[store], tmp_path / name, **COMMON, **settings), together[name]
        assert (two["ranks"], two["steps"], two["settings"]) == (2, 5, one["settings"])
        assert two["valid_loss"] == pytest.approx(one["valid_loss"], rel=1e-3), name
        for key in (key for key in one if key.startswith("test_") and one[key] is not None):
            assert two[key] == pytest.approx(one[key], abs=2e-3), f"{name}: {key}"
        assert two.get("baselines") == one.get("baselines"), name
        ours, theirs = (RunFolder(Path(run["run"])).read_checkpoint().weights for run in (one, two))
        for key in ours:
            np.testing.assert_allclose(theirs[key], ours[key], atol=2e-4, err_msg=f"{name}: {key}")


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_predict_what_one_does(together, tmp_path, name):
    run = Path(together[name]["run"])
    for number, query in enumerate(questions(CASES[name][1])):
        gm.predict(run, tmp_path / f"{number}.parquet", **query)
        one, two = pq.read_table(tmp_path / f"{number}.parquet"), pq.read_table(f"{run} {number}.parquet")
        assert two.schema == one.schema and two["id"] == one["id"]
        for column in {"score", "embedding"} & set(one.column_names):
            np.testing.assert_allclose(two[column].to_pylist(), one[column].to_pylist(), atol=1e-4)
