import numpy as np
import pytest

import graphmill as gm


@pytest.fixture
def generate(cli, tmp_path):
    return lambda *flags: cli("generate", tmp_path / "store", "--like", "products", "--force", "--json", *flags)


@pytest.mark.parametrize("scale", [0.001, 0.02])
def test_has_the_shape_of_products(generate, scale):
    summary = generate("--scale", scale).json
    graph = gm.open(summary["path"])
    assert (graph.num_nodes, graph.num_edges) == (round(2_449_029 * scale), 2 * round(61_859_140 * scale))
    assert (summary["duplicates"], summary["self_loops"]) == (0, 0)
    assert graph.columns["feat"].shape[1] == 100
    assert len(np.unique(graph.columns["label"].codes)) == 47
    assert [len(graph.splits[name]) for name in ("train", "valid")] == [round(196_615 * scale), round(39_323 * scale)]
    degrees = np.diff(graph.edges.offsets)
    assert np.median(degrees) < 0.8 * degrees.mean()
    assert degrees.max() > 10 * degrees.mean()


def test_features_tell_the_label_and_neighbours_tell_it_better(generate):
    graph = gm.open(generate("--scale", 0.01).json["path"])
    features, labels, edges = graph.columns["feat"], graph.columns["label"].codes, graph.edges
    neighbours = np.add.reduceat(features[edges.sources], edges.offsets[:-1]) / np.diff(edges.offsets)[:, None]

    def accuracy(inputs):
        weights = np.linalg.lstsq(inputs[::2], np.eye(47)[labels[::2]], rcond=None)[0]
        return np.mean((inputs[1::2] @ weights).argmax(axis=1) == labels[1::2])

    alone = accuracy(features)
    assert 0.3 < alone < accuracy(np.hstack([features, neighbours])) - 0.15


def test_only_the_seed_decides(generate):
    flags = [(), ("--seed", 0, "--memory", "1M"), ("--seed", 1)]
    default, same, other = (generate("--scale", 0.001, *more).json["digest"] for more in flags)
    assert default == same != other


def test_too_small_a_scale(generate):
    assert "from 0.001" in generate("--scale", 0.0001).error
