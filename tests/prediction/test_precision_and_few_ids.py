"""A run keeps its precision, and a few ids cost only their neighbourhoods."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.prediction.gnn.run_predictor import RunPredictor
from tests.graphs import random_graph

SETTINGS = {"hidden": 128, "fanout": [3, 3], "max_steps": 2, "evaluate": False}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    graph = random_graph(3000, 9000, 70)
    graph.splits.update(zip(("train", "valid", "test"), np.split(np.arange(3000, dtype=np.int32), 3), strict=True))
    graph.save(path := tmp_path_factory.mktemp("few") / "store")
    return path


def precisions(run):
    return {layer.precision for layer in gm.load_model(run).layers}


@pytest.mark.parametrize("asked", [None, "fp32", "int16"])
def test_a_run_keeps_its_precision(store, tmp_path, asked):
    wanted = asked or ("int16" if NARROW_PAYS else "fp32")
    assert gm.train(store, tmp_path, precision=asked, **SETTINGS)["precision"] == wanted
    assert gm.train(store, tmp_path, resume=True, max_steps=3)["precision"] == wanted
    assert precisions(tmp_path) == {wanted}
    with pytest.raises(gm.InputError, match=f"was started with --precision {wanted}"):
        gm.train(store, tmp_path, resume=True, max_steps=4, precision="fp32" if wanted == "int16" else "int16")


def test_a_run_that_records_none_is_float32():
    assert precisions(Path(__file__).parents[1] / "released/0.1.0/nodes/attention") == {"fp32"}


def test_a_loaded_model_infers_in_the_precision_that_it_is_given(store, tmp_path):
    gm.train(store, tmp_path, **SETTINGS, learn_rows="all", precision="int16")
    model, graph = gm.load_model(tmp_path), gm.open(store)
    narrow = gm.infer(model, graph)
    gm.nn.set_precision(model, "fp32")
    assert 0 < (gm.infer(model, graph) - narrow).abs().max() < 0.02


def test_ranks_that_keep_narrow_rows_on_disk_predict_as_one_process(store, tmp_path):
    gm.train(store, run := tmp_path / "run", **SETTINGS | {"fanout": [3, 3, 3]}, precision="int16")
    gm.predict(run, tmp_path / "one.parquet")
    gm.predict(run, tmp_path / "two.parquet", procs=2, memory="1M")
    assert pq.read_table(tmp_path / "one.parquet") == pq.read_table(tmp_path / "two.parquet")


@pytest.mark.parametrize("settings", [{}, {"model": "gcn"}, {"model": "rgcn"}, {"task": "link"}], ids=str)
def test_a_few_ids_get_the_answers_of_all_without_computing_them(store, tmp_path, monkeypatch, settings):
    gm.train(store, run := tmp_path / "run", **SETTINGS, **settings)
    gm.predict(run, tmp_path / "all.parquet", embeddings=True)
    everyone, ids = pq.read_table(tmp_path / "all.parquet"), [2999, 5, 1200, 5]
    for engine in "layerwise.LayerByLayer.__init__", "typed.TypedEngine._compute":
        monkeypatch.setattr(f"graphmill.inference.{engine}", None)
    gm.predict(run, tmp_path / "few.parquet", ids=ids, embeddings=True)
    few, wanted = pq.read_table(tmp_path / "few.parquet"), everyone.take(ids)
    assert few["id"] == wanted["id"]
    exactness = {"atol": 1e-5 if settings.get("model") == "rgcn" else 0, "rtol": 0}
    np.testing.assert_allclose(few["embedding"].to_pylist(), wanted["embedding"].to_pylist(), **exactness)
    if "task" not in settings:
        np.testing.assert_allclose(RunPredictor.open(run).predictions(ids)["score"], wanted["score"], **exactness)
    with pytest.raises(TypeError, match="NoneType"):
        gm.predict(run, tmp_path / "many.parquet", ids=range(2000), embeddings=True)
