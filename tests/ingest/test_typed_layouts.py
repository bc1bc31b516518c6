import numpy as np
import pytest
import yaml

from tests.ingest.helpers import typed_edges_of

COUNTS = {"author": 2, "paper": 4}
EDGES = {("author", "writes", "paper"): [(0, 0), (0, 3), (1, 1)], ("paper", "cites", "paper"): [(1, 0), (3, 2)]}
FEATURES, LABELS, YEARS = np.arange(8, dtype=np.float32).reshape(4, 2) / 2, [1, 0, 2, 1], [2001, 2002, 2003, 2004]
SPLITS = {"train": [0, 3], "valid": [1], "test": [2]}


def check(graph):
    assert {name: nodes.count for name, nodes in graph.node_sets.items()} == COUNTS
    for triplet, pairs in EDGES.items():
        assert typed_edges_of(graph, ":".join(triplet)) == pairs
    assert typed_edges_of(graph, "paper:rev_writes:author") == [(0, 0), (1, 1), (3, 0)]
    papers = graph.node_sets["paper"]
    np.testing.assert_array_equal(papers.columns["feat"], FEATURES)
    assert papers.columns["label"].codes.tolist() == LABELS
    assert {name: nodes.tolist() for name, nodes in papers.splits.items()} == SPLITS
    assert not graph.node_sets["author"].columns


def lines(rows):
    return "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)


@pytest.fixture
def ogb(write, tmp_path):
    def make(binary=False):
        if binary:
            write("mag/raw/num_nodes_dict.npz", {name: [count] for name, count in COUNTS.items()})
            write("mag/raw/edge_index_dict.npz", {"___".join(key): np.transpose(one) for key, one in EDGES.items()})
            for stem, rows in {"node_feat": FEATURES, "node-label": LABELS, "node_year": YEARS}.items():
                write(f"mag/raw/{stem}.npz", {"paper": np.reshape(rows, (4, -1))})
        else:
            files = {"num-node-dict": [list(COUNTS), list(COUNTS.values())], "triplet-type-list": EDGES}
            files |= {"node-feat/paper/node-feat": FEATURES, "node-feat/paper/node_year": YEARS}
            files |= {"node-label/paper/node-label": LABELS}
            for number, (key, pairs) in enumerate(EDGES.items()):
                own = {"edge": pairs, "num-edge-list": [len(pairs)], "edge_reltype": [number] * len(pairs)}
                files |= {f"relations/{'___'.join(key)}/{stem}": rows for stem, rows in own.items()}
            for stem, rows in files.items():
                write(f"mag/raw/{stem}.csv.gz", lines(rows))
        write("mag/split/time/nodetype-has-split.csv.gz", "author,paper\nFalse,True\n")
        for split, nodes in SPLITS.items():
            write(f"mag/split/time/paper/{split}.csv.gz", lines(nodes))
        return tmp_path / "mag"

    return make


@pytest.mark.parametrize("binary", [False, True])
def test_ogb(imported, refused, ogb, binary):
    check(imported("--from", ogb(binary)))
    assert imported("--from", ogb(binary), "--time", "year").node_sets["paper"].columns["time"].tolist() == YEARS
    assert "no column 'years', which --time names. Did you mean" in refused("--from", ogb(binary), "--time", "years")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("relations/author___writes___paper/edge", "0,0\n2,1\n0,1\n", "edge 1 (counted from 0): 2 is not a node"),
        ("relations/author___writes___paper/edge", "0,0\n", "has 1 edges, and"),
        ("node-feat/paper/node-feat", "1,2\n", "has 1 rows, but there are 4"),
        ("num-node-dict", "author,paper\n2\n", "one row of their counts"),
        ("triplet-type-list", "author,writes,book\n", "joins 'book', which is no node type"),
    ],
)
def test_bad_ogb(refused, ogb, write, file, content, message):
    folder = ogb()
    write(f"mag/raw/{file}.csv.gz", content)
    assert message in refused("--from", folder)


@pytest.fixture
def graphbolt(write):
    made = []

    def array(name, values, **more):
        made.append(write(f"gb/{len(made)}.npy", np.array(values)))
        return {"name": name, "format": "numpy", "path": made[-1].name, **more}

    def make(change=lambda metadata: None):
        nodes, writes = {"name": "classes"}, "author:writes:paper"
        for key, seeds in zip(("train_set", "validation_set", "test_set"), SPLITS.values(), strict=True):
            nodes[key] = [{"type": "paper", "data": [array("seeds", seeds), array("labels", np.take(LABELS, seeds))]}]
        links = {
            "name": "links",
            "train_set": [{"type": writes, "data": [array("seeds", [(0, 0)])]}],
            "validation_set": [{"type": writes, "data": [array("node_pairs", [(1, 2)])]}],
            "test_set": [{"type": writes, "data": [array("seeds", [(0, 3), (0, 2)]), array("labels", [1, 0])]}],
        }
        metadata = {
            "graph": {
                "nodes": [{"type": name, "num": count} for name, count in COUNTS.items()],
                "edges": [array(None, np.transpose(pairs), type=":".join(key)) for key, pairs in EDGES.items()],
                "feature_data": [array("timestamp", [7, 8, 9], domain="edge", type=writes)],
            },
            "feature_data": [array("feat", FEATURES, domain="node", type="paper")],
            "tasks": [links, nodes],
        }
        change(metadata)
        return write("gb/metadata.yaml", yaml.safe_dump(metadata)).parent

    return make


def test_graphbolt(imported, graphbolt):
    check(imported("--from", graphbolt()))
    graph = imported("--from", graphbolt(), "--time", "timestamp")
    assert typed_edges_of(graph, "paper:rev_writes:author", "time") == [(0, 0, 7), (1, 1, 9), (3, 0, 8)]


def test_graphbolts_true_links_are_held_out(imported, graphbolt):
    held_out = imported("--from", graphbolt(), "--split", "links").edge_sets["author:writes:paper"].held_out
    pairs = {name: [*edges.sources, *edges.targets] for name, edges in held_out.items()}
    assert pairs == {"valid": [1, 2], "test": [0, 3]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata["feature_data"][0].update(type="papers"), "the type 'papers', which is not known"),
        (lambda metadata: metadata["graph"]["edges"][0].pop("type"), "such as user:likes:item"),
        (lambda metadata: metadata["graph"]["nodes"][0].update(num=1), "1 is not a node"),
    ],
)
def test_bad_graphbolt(refused, graphbolt, change, message):
    assert message in refused("--from", graphbolt(change))
