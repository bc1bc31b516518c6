import numpy as np
import pytest
import yaml

from tests.ingest.helpers import edges_of, features_of, labels_of, splits_of, triples_of

EDGES = [(0, 1), (0, 1), (2, 2), (3, 0)]
FEATURES = np.arange(10, dtype=np.float32).reshape(5, 2) / 2
LABELS = [1, 0, 2, 1, None]
SPLITS = {"train": [0, 3], "valid": [1], "test": [2]}


def check(graph):
    assert edges_of(graph) == EDGES
    np.testing.assert_array_equal(features_of(graph), FEATURES)
    assert labels_of(graph) == LABELS
    assert splits_of(graph) == SPLITS


def lines(rows):
    return "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in rows)


@pytest.fixture
def ogb(write, tmp_path):
    def make(name, scheme="time", binary=False):
        if binary:
            data = {"edge_index": np.transpose(EDGES), "num_nodes_list": [5], "num_edges_list": [4]}
            write(f"{name}/raw/data.npz", data | {"node_feat": FEATURES, "node_year": np.arange(5)[:, None]})
            write(f"{name}/raw/node-label.npz", {"node_label": np.array(LABELS, float)[:, None]})
        else:
            files = {"edge": EDGES, "num-node-list": [5], "num-edge-list": [4], "node-feat": FEATURES}
            for stem, rows in (files | {"node-label": [1, 0, 2, 1, '""'], "node_year": range(5)}).items():
                write(f"{name}/raw/{stem}.csv.gz", lines(rows))
        for split, nodes in SPLITS.items():
            write(f"{name}/split/{scheme}/{split}.csv.gz", lines(nodes[::-1]))
        return tmp_path / name

    return make


@pytest.mark.parametrize("binary", [False, True])
def test_ogb(imported, ogb, binary):
    graph = imported("--from", ogb("ogbn_arxiv", binary=binary), "--split", "time")
    check(graph)
    assert graph.columns["year"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "scheme"), [("products", "x"), ("ogbl_collab_pyg", "x"), ("ppassoc", "x"), ("renamed", "sales_ranking")]
)
def test_ogb_adds_reverses_where_its_loader_does(imported, ogb, write, name, scheme):
    folder = ogb(name, scheme)
    write(f"{name}/raw/edge-feat.csv.gz", lines([(edge, 9) for edge in range(4)]))
    expected = [(*ends, [edge, 9]) for edge, (u, v) in enumerate(EDGES) for ends in ((u, v), (v, u))]
    assert edges_of(imported("--from", folder), "feat") == sorted(expected)
    check(imported("--from", folder, "--directed"))


@pytest.mark.parametrize("stem", ["species", "node_species"])
def test_proteins_has_its_species_before_and_after_ogbs_loader_renames_them(imported, ogb, write, stem):
    write(f"proteins/raw/{stem}.csv.gz", lines([9606, 9606, 4932, 7955, 7955]))
    assert imported("--from", ogb("proteins")).columns["species"].tolist() == [9606, 9606, 4932, 7955, 7955]


def test_wikikg2_is_a_knowledge_graph(imported, cli, write, tmp_path):
    files = {"edge": [*EDGES, (0, 1)], "edge_reltype": [2, 0, 2, 3, 2], "num-node-list": [5], "num-edge-list": [5]}
    for stem, rows in files.items():
        write(f"wikikg-v2/raw/{stem}.csv.gz", lines(rows))
    write("wikikg-v2/split/time/valid.pt", b"never loaded")
    graph = imported("--from", tmp_path / "wikikg-v2", "--duplicates", "merge")
    assert triples_of(graph) == [(0, 0, 1), (0, 2, 1), (2, 2, 2), (3, 3, 0)]
    assert (imported.summary["relations"], imported.summary["duplicates"]) == (4, 1)
    assert cli("kge", "train", graph.path, "--out", tmp_path / "run", "--max-steps", 2, "--json").json["steps"] == 2


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("raw/edge_reltype.csv.gz", "0\n1\n-1\n0\n", "edge_reltype.csv.gz: should number each edge's relation"),
        ("raw/edge.csv.gz", "0,1\n", "has 1 edges, and"),
        ("raw/edge.csv.gz", "0,1\n0,1\n0,5\n0,1\n", "edge.csv.gz, edge 2 (counted from 0): 5 is not a node"),
        ("raw/edge.csv.gz", "0,1\n0,1.5\n", "line 2, column 2: '1.5' is not a whole number"),
        ("raw/node-feat.csv.gz", "1,2\n", "node-feat.csv.gz: has 1 rows, but there are 5"),
        ("raw/num-node-list.csv.gz", "2\n3\n", "lists 2 graphs"),
        ("raw/triplet-type-list.csv.gz", "a,b,c\n", "num-node-dict.csv.gz: does not exist"),
        ("split/time/valid.csv.gz", "", "the valid split is empty"),
    ],
)
def test_bad_ogb(refused, ogb, write, file, content, message):
    folder = ogb("arxiv")
    write(f"arxiv/{file}", content)
    assert message in refused("--from", folder)


@pytest.fixture
def graphbolt(write):
    def array(name, values, **more):
        path = write(f"gb/data/{len(made)}.npy", np.array(values))
        made.append(path)
        return {"name": name, "format": "numpy", "path": f"data/{path.name}", **more}

    made = []

    def make(seeds="seeds", node_type=None, edges=None, change=lambda metadata: None):
        typed = {} if node_type is None else {"type": node_type or None}
        write("gb/edges.csv", lines(EDGES))
        task = {"name": "classes", "num_classes": 3}
        for key, nodes in zip(("train_set", "validation_set", "test_set"), SPLITS.values(), strict=True):
            task[key] = [{**typed, "data": [array(seeds, nodes), array("labels", [LABELS[n] for n in nodes])]}]
        relations = [array(None, np.transpose(pairs), type=name) for name, pairs in (edges or {}).items()]
        metadata = {
            "graph": {"nodes": [{"num": 5, **typed}], "edges": relations or [{"format": "csv", "path": "edges.csv"}]},
            "feature_data": [array("embedding", FEATURES, domain="node", in_memory=False, **typed)],
            "tasks": [{"name": "links", "train_set": [{"data": [array("seeds", EDGES)]}]}, task],
        }
        if not edges:
            metadata["feature_data"].append(array("weight", [[4], [3], [2], [1]], domain="edge"))
        change(metadata)
        return write("gb/metadata.yaml", yaml.safe_dump(metadata)).parent

    return make


@pytest.mark.parametrize(("seeds", "node_type"), [("seeds", None), ("seed_nodes", "")])
def test_graphbolt(imported, graphbolt, seeds, node_type):
    graph = imported("--from", graphbolt(seeds, node_type))
    check(graph)
    assert edges_of(graph, "weight") == [(0, 1, 3), (0, 1, 4), (2, 2, 2), (3, 0, 1)]


def test_graphbolt_with_one_named_node_type(imported, refused, graphbolt):
    check(imported("--from", graphbolt(node_type="user", edges={"user:knows:user": EDGES})))
    folder = graphbolt(node_type="u", edges={"u:likes:u": EDGES[:3], "u:knows:u": EDGES[3:]})
    assert "would mix" in refused("--from", folder, "--duplicates", "merge")
    graph = imported("--from", folder)
    check(graph)
    relation = graph.edges.columns["relation"]
    assert [relation.names[code] for code in relation.codes] == ["u:knows:u"] + ["u:likes:u"] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata["feature_data"][0].update(format="torch"), "a pickle"),
        (lambda metadata: metadata.update(graph_topology=metadata.pop("graph")), "preprocessed"),
        (lambda metadata: metadata["graph"]["nodes"].append({"num": 1}), "2 node types"),
        (lambda metadata: metadata["graph"]["nodes"][0].update(num="many"), "graph.nodes[0].num"),
        (lambda metadata: metadata["graph"]["edges"][0].update(path="gone.csv"), "gone.csv: does not exist"),
    ],
)
def test_bad_graphbolt(refused, graphbolt, change, message):
    assert message in refused("--from", graphbolt(change=change))


CSC = {"indptr": [0, 1, 3, 4, 4, 4], "indices": [3, 0, 0, 2], "features": FEATURES, "labels": [1, 0, 2, 1, -1]} | SPLITS


def csc_folder(write, **changes):
    return [write(f"csc/{name}.npy", np.array(values)) for name, values in (CSC | changes).items()][0].parent  # noqa: RUF015


def test_csc_folder(imported, write):
    check(imported("--from", csc_folder(write)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indptr": [0, 3, 1, 4, 4, 4]}, "indptr.npy: falls at position 2"),
        ({"indices": [3, 0, 0]}, "indptr.npy: runs from 0 to 4"),
        ({"indices": [3, 0, 0, 5]}, "indices.npy, edge 3 (counted from 0): 5 is not a node"),
        ({"labels": [0, 1]}, "labels.npy: has 2 rows, but there are 5"),
    ],
)
def test_bad_csc_folder(refused, write, changes, message):
    assert message in refused("--from", csc_folder(write, **changes))


def test_one_npz_with_several_splits(imported, refused, write):
    def masks(*choices):
        return [np.isin(range(5), SPLITS[name]) for name in choices]

    arrays = {"edges": EDGES, "node_features": FEATURES, "node_labels": CSC["labels"]}
    arrays |= {"train_masks": masks("train", "test"), "val_masks": masks("valid", "valid")}
    path = write("graph.npz", arrays | {"test_masks": masks("test", "train")})
    check(imported("--from", path))
    assert splits_of(imported("--from", path, "--split", "1"))["train"] == SPLITS["test"]
    assert "from 0 to 1" in refused("--from", path, "--split", "2")


def test_what_is_no_layout(refused, write):
    assert "no layout" in refused("--from", write("folder/edges.csv", "1,2\n").parent)
    assert "--label: applies only together with --edges" in refused("--from", "x", "--label", "y")
