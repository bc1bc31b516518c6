"""Quality on UMLS. The floors lie a few points under what each model reaches on validation in so few epochs."""

import pytest

import graphmill as gm
from graphmill.cli.main import main

FLOORS = {"complex": 0.86, "distmult": 0.85, "simple": 0.84, "rescal": 0.85}
FLOORS |= {"rotate": 0.76, "transe_l1": 0.75, "transe_l2": 0.7, "transr": 0.79}


@pytest.fixture(scope="module")
def umls(shared, tmp_path_factory):
    store = tmp_path_factory.mktemp("umls") / "store"
    assert main(["import", str(store), "--from", str(shared / "data" / "kg" / "umls")]) == 0
    return store


@pytest.mark.parametrize("model", FLOORS)
def test_each_model_passes_its_floor(umls, tmp_path, model):
    results = gm.kge.train(umls, tmp_path, model=model, dim=64, epochs=12, decay_epochs=12, deterministic=True)
    assert results["mrr"] > FLOORS[model]


@pytest.mark.parametrize("loss", ["logistic", "margin"])
@pytest.mark.parametrize(("model", "floor"), [("complex", 0.8), ("transe_l2", 0.6), ("rotate", 0.5)])
def test_the_other_losses_learn_with_their_defaults(umls, tmp_path, model, floor, loss):
    assert (
        gm.kge.train(umls, tmp_path, model=model, loss=loss, dim=64, epochs=12, decay_epochs=12, deterministic=True)[
            "mrr"
        ]
        > floor
    )


def test_with_no_settings(umls, tmp_path):
    """Lock-free threads would stop at another epoch each time."""
    results = gm.kge.train(umls, tmp_path, deterministic=True)
    assert results["mrr"] > 0.92 and results["ended_by"] == "patience"
