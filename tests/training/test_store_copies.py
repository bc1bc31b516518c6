"""A store that is opened and saved elsewhere is the same to training."""

from dataclasses import replace

import numpy as np
import pytest

import graphmill as gm
from graphmill.ingest.encoding import store_encodings
from graphmill.store import on_disk


@pytest.mark.parametrize("feature_type", [None, "float16"])
@pytest.mark.parametrize("memory", [None, "1M"])
def test_a_copy_keeps_the_encoding_of_its_nodes(shop, tmp_path, monkeypatch, feature_type, memory):
    monkeypatch.setattr(on_disk, "SMALL_TABLE", 0)
    graph = gm.open(shop["typed"], memory=memory)
    assert bool(on_disk.budget_of(graph)) == bool(memory)
    graph.save(tmp_path / "copy", feature_type=feature_type)
    encodings = store_encodings(graph)
    assert encodings.nodes
    assert store_encodings(gm.open(tmp_path / "copy")) == encodings


def test_a_copy_trains_as_its_original(shop, cli, tmp_path):
    words = "--edges", shop.folder / "buys.csv", "--two-sided", "--time", "when", "--label", "fraud"
    assert cli("import", tmp_path / "store", *words, "--split", "random", "--split-fractions", "50,25,25").status == 0
    gm.open(tmp_path / "store").save(tmp_path / "copy")
    original, copy = (
        gm.train(tmp_path / name, tmp_path / f"{name}-run", task="edge", max_steps=2) for name in ("store", "copy")
    )
    assert (copy["settings"], copy["split_edges"]) == (original["settings"], original["split_edges"])
    original_encodings, encodings = (store_encodings(gm.open(tmp_path / name)) for name in ("store", "copy"))
    assert encodings.edges
    assert encodings == original_encodings
    assert copy["loss"] == pytest.approx(original["loss"], abs=1e-6)


@pytest.mark.parametrize("in_place", [True, False])
def test_features_put_in_place_of_the_imported_ones_have_no_encoding(shop, tmp_path, in_place):
    graph = gm.open(shop["typed"])
    encodings = store_encodings(graph)
    kind = next(iter(encodings.nodes))
    nodes = graph.node_sets[kind]
    own = {"feat": np.ones(nodes.columns["feat"].shape, np.float32)}
    if in_place:
        nodes.columns.update(own)
    else:
        graph = replace(graph, node_sets=graph.node_sets | {kind: replace(nodes, columns=nodes.columns | own)})
    graph.save(tmp_path / "copy")
    del encodings.nodes[kind]
    assert store_encodings(gm.open(tmp_path / "copy")) == encodings
