"""`gm.infer` on what `gm.load_model` returns."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.sources.opening import MemoryLimit

RUNS = [
    ("friends", {"weighted": True}),
    ("friends", {"task": "link"}),
    ("follows", {"task": "link"}),
    ("follows", {}),
    ("follows", {"model": "node2vec"}),
    ("typed", {"model": "rgcn"}),
    ("fraud", {}),
    ("timed", {"task": "link"}),
]


@pytest.mark.parametrize(("store", "settings"), RUNS)
def test_infer_gives_what_the_run_predicts(shop, store, settings):
    run, graph = shop.run(store, epochs=2, hidden=8, **settings)["run"], gm.open(shop[store])
    model, (embeddings, logits) = gm.load_model(run), RunPredictor.open(run).outputs()
    if logits is None:
        np.testing.assert_equal(
            {kind: rows.numpy() for kind, rows in gm.infer_by_type(model, graph).items()}, embeddings
        )
    if logits is not None or len(embeddings) == 1:
        np.testing.assert_array_equal(
            gm.infer(model, graph), next(iter(embeddings.values())) if logits is None else logits
        )
    else:
        with pytest.raises(gm.InputError, match="infer_by_type"):
            gm.infer(model, graph)
    with pytest.raises(gm.InputError, match="was trained on"):
        gm.infer(model, gm.open(shop["two-sided" if len(graph.node_sets) == 1 else "friends"]))


@pytest.mark.parametrize(("store", "settings"), [*RUNS[:4], *RUNS[5:], ("friends", {})])
def test_embeddings_that_pass_the_limit_stay_on_disk(shop, store, settings):
    run = shop.run(store, epochs=2, hidden=8, **settings)["run"]
    free, limited = (
        RunPredictor.open(run),
        RunPredictor.open(run, limit=MemoryLimit(4 * 4 * gm.open(shop[store]).num_nodes)),
    )
    for kind, rows in limited.outputs()[0].items():
        assert not rows.flags.writeable
        np.testing.assert_allclose(rows, free.outputs()[0][kind], atol=1e-4)
    if free.task == "link":
        tables = [one.top_table(np.arange(5), 3)["score"] for one in (free, limited)]
        np.testing.assert_allclose(*tables, atol=1e-4)
