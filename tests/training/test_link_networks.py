"""The networks that `graphmill train --task link` takes candidates and signals from."""

import math

import numpy as np
import pytest

import graphmill as gm
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.settings.gnn import GnnSettings
from graphmill.sources.edge_lists import choose_edge_type, kept_edges
from graphmill.tasks.examples.links import LinkExamples
from graphmill.training.links.networks import fit_network, network_vectors, plan_networks
from tests.shop import read_rows


def split_of(store, split):
    graph, settings = gm.open(store), GnnSettings(task="link", split=split, split_fractions=(0.7, 0.1, 0.2), seed=3)
    return graph, LinkExamples.split(graph, choose_edge_type(graph, None), settings), settings


@pytest.mark.parametrize(
    ("store", "split", "model"),
    [("two-sided", "random", "sage"), ("two-sided", "random", "lightgcn"), ("timed", "last", "sasrec")],
)
def test_a_network_learns_the_training_links_and_scores_on_any_others(shop, tmp_path, store, split, model):
    graph, links, settings = split_of(shop[store], split)
    (trial,) = plan_networks(links, settings, 2, None, [model])
    fitted = fit_network(graph, trial, tmp_path, math.inf)
    predictor = RunPredictor.open(tmp_path)
    assert predictor.record.results["split_edges"]["train"] == len(links.train)
    assert predictor.record.results["test_auc"] is predictor.record.results["valid_auc"] is None
    assert fit_network(graph, trial, tmp_path, 0) == fitted and not fitted.cut_short

    test, whole = links.held_out["test"], network_vectors(tmp_path, graph, graph)
    sources, targets = test.sources.astype(np.int64), test.targets.astype(np.int64)
    products = (whole.sources[sources] * whole.targets[targets]).sum(1)
    expected = predictor.decoder.pair_scores(sources, targets)
    np.testing.assert_allclose(products + predictor.decoder.bias, expected, atol=1e-4)

    edges = {links.name: kept_edges(links.edges, links.trains)}
    trained = network_vectors(tmp_path, graph, gm.Graph(graph.node_sets, edges))
    assert not np.allclose(trained.sources, whole.sources)
    scores = trained.sources @ trained.targets.T
    assert (scores[sources, targets][:, None] > scores[sources]).mean() > 0.6


def test_the_plan_goes_by_the_data_the_time_and_the_memory(shop):
    def planned(store, split, seconds=90, memory=None):
        trials = plan_networks(*split_of(shop[store], split)[1:], seconds, memory, [])
        assert sum(trial.seconds for trial in trials) <= min(1.1 * seconds, 20)
        return [trial.name for trial in trials]

    assert planned("timed", "last") == planned("timed", "last", 0.3) == ["sasrec", "lightgcn"]
    assert planned("timed", "time") == ["lightgcn", "sasrec"]
    assert planned("two-sided", "random") == ["lightgcn"]
    assert planned("friends", "random") == ["lightgcn", "sage"]
    assert planned("timed", "last", 0.001) == planned("timed", "last", memory=1000) == []


def test_a_fit_that_is_out_of_time_keeps_what_it_has(shop, tmp_path):
    graph, links, settings = split_of(shop["two-sided"], "random")
    assert fit_network(graph, plan_networks(links, settings, 2, None, [])[0], tmp_path, 0).cut_short
    assert np.isfinite(network_vectors(tmp_path, graph, graph).sources).all()


def test_validation_links_that_were_taken_from_a_given_split_are_not_learned(shop, cli, tmp_path):
    rows = read_rows(shop.folder / "buys.csv")
    lines = [f"{row['user_id']},{row['item_id']},{'train' if at % 5 else 'test'}" for at, row in enumerate(rows)]
    (tmp_path / "buys.csv").write_text("\n".join(["user,item,split", *lines]))
    words = "--edges", tmp_path / "buys.csv", "--two-sided", "--edge-split", "split"
    assert cli("import", tmp_path / "store", *words).status == 0
    graph, links, settings = split_of(tmp_path / "store", "given")
    fit_network(graph, plan_networks(links, settings, 1, None, [])[0], tmp_path / "run", 0)
    sizes = RunPredictor.open(tmp_path / "run").record.results["split_edges"]
    assert (sizes["train"], sizes["valid"]) == (len(links.train), len(links.held_out["valid"])) and sizes["valid"]
