"""`gm.infer` on what `gm.load_model` returns."""

import pytest

import graphmill as gm

RUNS = [
    ("friends", {"weighted": True}),
    ("friends", {"task": "link"}),
    ("follows", {}),
    ("follows", {"model": "node2vec"}),
    ("typed", {"model": "rgcn"}),
    ("fraud", {}),
]


@pytest.mark.parametrize(("store", "settings"), RUNS)
def test_a_model_that_needs_its_run_says_so(shop, store, settings):
    model = gm.load_model(shop.run(store, epochs=2, hidden=8, **settings)["run"])
    for infer in gm.infer, gm.infer_by_type:
        with pytest.raises(gm.InputError, match="predict"):
            infer(model, gm.open(shop[store]))
