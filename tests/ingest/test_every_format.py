"""One random graph in every format and spelling gives one store."""

import numpy as np
import pytest

from tests.ingest import graph_files
from tests.ingest.helpers import edges_of, features_of, labels_of, triples_of
from tests.ingest.table_files import WRITERS, rows_of

ODD_IDS = ["007", "7", "nan", "1e5", "Zoë", "a b", "x,y", "#tag", "2020-01-02", "1" * 20, "true"]


def random_graph(seed):
    """The columns of its edges, its nodes, and features in the nodes' order. Odd seeds have ids that are text."""
    rng = np.random.default_rng(seed)
    ids = [*ODD_IDS, *(f"n{n}" for n in range(25))] if seed % 2 else (rng.choice(10**12, 36, replace=False)).tolist()
    ids = [ids[at] for at in rng.permutation(len(ids))]

    def some(values, count):
        return [values[at] for at in rng.integers(len(values), size=count)]

    edges = {"src": some(ids, 90), "dst": some(ids, 90), "weight": some([0.5, 1200.0, 35.0, 2400.25], 90)}
    nodes = {"id": ids, "label": some(["red", "blue"], 36), "size": some([1.5, 1200.0, 7.0, 7.0, None], 36)}
    return edges, nodes, {"x": (np.arange(36) / 4 + 0.25).tolist(), "y": some([-0.5, 1000.0], 36)}


TYPED = "json lines", "excel", "parquet", "feather", "two colons", "header behind a hash", "pandas index"
DIGESTS = {}  # by seed: that of the first format


@pytest.mark.parametrize(("name", "seed"), [*((name, 1) for name in WRITERS), *((name, 2) for name in ("csv", *TYPED))])
def test_tables(imported, tmp_path, name, seed):
    edges, nodes, features = random_graph(seed)
    triples = {"head": edges["src"], "relation": [f"r{n % 3}" for n in range(90)], "tail": edges["dst"]}
    tables = {"edges": edges, "nodes": nodes, "features": features, "triples": triples}
    flags = {role: (f"--{role}", WRITERS[name](tmp_path / role, columns)) for role, columns in tables.items()}
    graph = imported(*flags["edges"], *flags["nodes"], "--weight", "weight")
    assert (graph.ids.tolist(), labels_of(graph)) == (nodes["id"], nodes["label"])
    assert edges_of(graph, "weight") == sorted(rows_of(edges))
    assert imported.summary["missing_values"] == nodes["size"].count(None) > 0
    assert imported.summary["digest"] == DIGESTS.setdefault(seed, imported.summary["digest"])
    graph = imported(*flags["nodes"], *flags["features"], edges=f'"{nodes["id"][0]}","{nodes["id"][1]}"\n')
    assert features_of(graph).tolist() == [*map(list, rows_of(features))]
    assert triples_of(imported(*flags["triples"], "--split", "none")) == sorted(rows_of(triples))


@pytest.mark.parametrize("seed", range(2))
def test_files_that_are_graphs(imported, seed):
    rng = np.random.default_rng(seed)
    nodes = list(range(1, 21))
    edges = sorted({(u, v) for u, v in rng.integers(1, 20, (50, 2)).tolist()})
    imported(edges="".join(f"{u},{v}\n" for u, v in edges), nodes="".join(f"{node}\n" for node in nodes))
    digest = imported.summary["digest"]
    endings = {"matrix_market": "mtx", "konect": "tsv", "adjacency_list": "adjlist", "pajek": "net"}
    for name in (*endings, "graphml", "gexf", "gml"):
        imported(edges=(f"g.{endings.get(name, name)}", getattr(graph_files, name)(nodes, edges)))
        assert imported.summary["digest"] == digest, name
