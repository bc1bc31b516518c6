"""`graphmill partition`: every row and edge arrives once, the parts are even, and few edges cross."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.partition import open_partition, writer
from graphmill.partition.triples import divide_relations
from graphmill.store import EDGE, Categories, EdgeList, EdgeSet, NodeSet, SparseMatrix, Text, whole_graphs
from tests.graphs import dense_features, make_graph, random_graph
from tests.typed_graphs import BUYS, FOLLOWS, ends_of, market


@pytest.fixture
def partition(cli, tmp_path):
    def run(graph, parts, *flags):
        graph.save(tmp_path / "store", force=True)
        return cli("partition", tmp_path / "store", "--parts", parts, "--out", tmp_path / "parts", "--json", *flags)

    return run


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(writer, "_spare_memory", lambda *_: 37 * 2 * writer._BYTES_AN_ENTRY)
    monkeypatch.setattr("graphmill.partition.members._PARTS_AT_ONCE", 2)


def with_edges(graph, **changes):
    return replace(graph, edge_sets={EDGE: replace(graph.edges, **changes)})


def communities(count=4000, groups=8):
    """Shuffled, with skewed degrees; a twentieth of the edges leave their group."""
    random = np.random.default_rng(0)
    members = random.permutation(count).reshape(groups, -1)
    group = random.integers(groups, size=10 * count)
    other = np.where(random.random(len(group)) < 0.05, random.integers(groups, size=len(group)), group)
    a, b = (members[side, (random.random(len(group)) ** 3 * members.shape[1]).astype(int)] for side in (group, other))
    return make_graph(np.r_[a, b], np.r_[b, a], count)


def knowledge_graph():
    """One relation has half of the triples. Each of the others keeps to entities of its own."""
    random = np.random.default_rng(0)
    relations = np.r_[np.zeros(3000, int), random.integers(1, 21, 3000)]
    heads, tails = np.where(
        relations,
        600 + 30 * (relations - 1) + random.integers(30, size=(2, 6000)),
        random.integers(600, size=(2, 6000)),
    )
    names = Text.of(f"r{number}" for number in range(22))  # The last has no triple.
    column = Categories(relations[np.lexsort((heads, tails))].astype(np.int32), names)
    test = EdgeList(np.int32([1, 2]), np.int32([3, 4]), {"relation": Categories(np.int32([0, 21]), names)})
    graph = make_graph(heads, tails, 1200)
    return with_edges(graph, columns={"relation": column, "weight": np.arange(6000.0)}, held_out={"test": test})


@pytest.mark.parametrize(("sparse", "parts"), [(False, 1), (False, 5), (True, 3), (True, 60)])
def test_each_part_has_its_own_nodes_rows_and_edges(partition, small_pieces, tmp_path, sparse, parts):
    graph = with_edges(random_graph(sparse=sparse), columns={"weight": np.arange(400.0)})
    graph.columns["note"] = Text.of("é" * (node % 4) for node in range(60))
    summary = partition(graph, parts).json
    opened, edges, seen = open_partition(tmp_path / "parts", verify=True), graph.edges, []
    for number in range(parts):
        part = opened.part(number, verify=True)
        assert part.nodes.tolist() == np.flatnonzero(opened.owners["node"] == number).tolist() == part.targets.tolist()
        assert part.columns["note"].tolist() == [graph.columns["note"][node] for node in part.nodes]
        assert isinstance(part.columns["feat"], SparseMatrix) == sparse
        own_features = dense_features(make_graph([], [], len(part.nodes), feat=part.columns["feat"]))
        np.testing.assert_array_equal(own_features, dense_features(graph)[part.nodes.tolist()])
        numbers = part.edge_columns["weight"].astype(int)
        assert part.sources.tolist() == edges.sources[numbers].tolist() and (np.diff(numbers) > 0).all()
        assert part.edge_targets().tolist() == (np.searchsorted(edges.offsets, numbers, "right") - 1).tolist()
        seen += numbers.tolist()
    assert sorted(seen) == list(range(400))
    crossing = opened.owners["node"][edges.sources] != np.repeat(opened.owners["node"], np.diff(edges.offsets))
    assert summary["remote_share"] == crossing.mean()
    assert (opened.graph.digest, opened.graph.num_edges) == (gm.open(tmp_path / "store").digest, 400)
    np.testing.assert_array_equal(opened.graph.columns["label"].codes, graph.columns["label"].codes)


@pytest.mark.parametrize("method", ["stream", "metis"])
def test_every_type_is_divided_and_each_edge_goes_with_its_target(partition, small_pieces, tmp_path, method):
    if method == "metis":
        pytest.importorskip("pymetis")
    graph = market()
    assert partition(graph, 2, "--method", method).status == 0
    opened = open_partition(tmp_path / "parts", verify=True)
    for number in range(2):
        share = opened.share(number, verify=True)
        own = {kind: np.flatnonzero(owner == number) for kind, owner in opened.owners.items()}
        assert {kind: nodes.ids.tolist() for kind, nodes in share.node_sets.items()} == {
            kind: nodes.tolist() for kind, nodes in own.items()
        }
        assert all(len(own[kind]) <= 1.03 * -(-nodes.count // 2) for kind, nodes in graph.node_sets.items())
        features = graph.node_sets["user"].columns["feat"]
        np.testing.assert_array_equal(share.node_sets["user"].columns["feat"], features[own["user"]])
        for name, edges in graph.edge_sets.items():
            ours, kept = share.edge_sets[name], np.isin(ends_of(edges)[1], own[edges.target_type])
            assert np.diff(ours.offsets).tolist() == np.diff(edges.offsets)[own[edges.target_type]].tolist()
            assert ours.sources.tolist() == edges.sources[kept].tolist()
            assert all(ours.columns[key].tolist() == column[kept].tolist() for key, column in edges.columns.items())


@pytest.mark.parametrize(("method", "most_crossing"), [("stream", 0.25), ("metis", 0.08)])
def test_parts_are_even_and_follow_communities(partition, tmp_path, method, most_crossing):
    if method == "metis":
        pytest.importorskip("pymetis")
    summary = partition(graph := communities(), 4, "--method", method).json
    owner = open_partition(tmp_path / "parts").owners["node"]
    of_edges = owner.repeat(np.diff(graph.edges.offsets))
    balances = [4 * np.bincount(parts).max() / len(parts) for parts in (owner, of_edges)]
    assert [summary["node_balance"], summary["edge_balance"]] == pytest.approx(balances)
    assert summary["remote_share"] == pytest.approx(np.mean(owner[graph.edges.sources] != of_edges), abs=1e-4)
    assert summary["node_balance"] <= 1.03 and summary["edge_balance"] <= 1.03
    assert summary["remote_share"] < most_crossing  # At random it is 0.75.


@pytest.mark.parametrize("method", ["stream", "metis"])
def test_graphs_that_cannot_be_balanced_are_still_divided(partition, method):
    if method == "metis":
        pytest.importorskip("pymetis")
    assert partition(make_graph([], [], 12), 4, "--method", method).json["node_balance"] == 1
    star = make_graph(np.arange(400), np.zeros(400), 400)
    assert partition(star, 4, "--method", method, "--force").json["node_balance"] <= 1.03


def test_the_memory_does_not_change_a_graphs_parts(partition, tmp_path, request):
    partition(communities(400), 3)
    roomy = open_partition(tmp_path / "parts").digest
    request.getfixturevalue("small_pieces")
    assert partition(communities(400), 3, "--force").status == 0
    assert open_partition(tmp_path / "parts").digest == roomy


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_process_stays_within_its_memory(partition, tmp_path):
    count, limit = 200_000, 230 << 20
    assert partition(random_graph(), 2).status == 0  # Compiling is not what is measured.
    users = NodeSet(count, columns={"feat": np.ones((count, 200), np.float32)})
    sources = np.random.default_rng(0).integers(count, size=25 * count, dtype=np.int32)
    edges = {
        name: EdgeSet(25 * np.arange(count + 1), sources, columns, *name.split(":")[::2])
        for name, columns in ((BUYS, {"time": sources.astype(np.int64)}), (FOLLOWS, {}))
    }
    gm.Graph({"user": users, "item": NodeSet(count)}, edges).save(tmp_path / "large")
    program = (
        "import sys; from graphmill.cli.main import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    flags = "--parts", "2", "--out", tmp_path / "large-parts", "--memory", str(limit), "--json"
    printed = subprocess.check_output(
        [sys.executable, "-c", program, "partition", tmp_path / "large", *flags], text=True
    )
    assert sum(part["bytes"] for part in json.loads(printed.splitlines()[0])["per_part"]) > limit
    assert int(printed.split("VmHWM:")[1].split()[0]) << 10 < limit


def test_relations_stay_whole_and_entities_follow_their_triples(partition, small_pieces, tmp_path):
    graph = knowledge_graph()
    summary, opened = partition(graph, 4).json, open_partition(tmp_path / "parts")
    assert summary["node_balance"] <= 1.03 and summary["edge_balance"] <= 1.03
    assert np.flatnonzero(opened.relation_is_split).tolist() == [0]
    edges, uses, by_relation, seen = graph.edges, np.zeros((1200, 4), int), np.zeros((22, 4), int), []
    for number in range(4):
        part = opened.part(number)
        numbers, relations = part.edge_columns["weight"].astype(int), part.edge_columns["relation"].codes
        assert part.sources.tolist() == edges.sources[numbers].tolist()
        assert part.edge_targets().tolist() == (np.searchsorted(edges.offsets, numbers, "right") - 1).tolist()
        assert relations.tolist() == edges.columns["relation"].codes[numbers].tolist()
        assert part.nodes.tolist() == np.flatnonzero(opened.owners["node"] == number).tolist()
        np.add.at(uses[:, number], np.r_[part.sources, part.edge_targets()], 1)
        np.add.at(by_relation[:, number], relations, 1)
        seen += numbers.tolist()
    assert sorted(seen) == list(range(6000))
    assert (by_relation[np.arange(22), opened.relation_owner] == by_relation.max(1)).all()
    assert opened.relation_triples.tolist() == by_relation.sum(1).tolist()
    assert ((by_relation > 0).sum(1) > 1).tolist() == opened.relation_is_split.tolist()
    at_home = uses[np.arange(1200), opened.owners["node"]]
    assert at_home.sum() > 0.93 * uses.max(1).sum()  # A full part turns a few away.
    assert summary["remote_share"] == pytest.approx(1 - at_home.sum() / 12_000)
    assert opened.graph.edges.held_out["test"].columns["relation"].codes.tolist() == [0, 21]
    assert opened.graph.edges.columns["relation"].names[21] == "r21"


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=30), st.integers(1, 9))
def test_every_triple_of_a_relation_is_dealt_and_no_part_overflows(triples, parts):
    loads, shares = np.zeros(parts), divide_relations(np.array(triples), parts)
    assert [sum(count for _, count in own) for own in shares] == triples
    for part, count in (share for own in shares for share in own):
        loads[part] += count
    assert loads.max() <= 1.03 * -(-sum(triples) // parts)


def test_bad_requests_are_refused_and_change_nothing(partition, cli, tmp_path, monkeypatch):
    graph = random_graph()
    assert "Give from 1 to 60" in partition(graph, 61).error
    assert "Give a larger --memory" in partition(graph, 2, "--memory", "1M").error
    assert "Use --method stream" in partition(graph, 2, "--method", "metis", "--memory", "1M").error
    assert "divided by its relations" in partition(knowledge_graph(), 2, "--method", "metis").error
    none = EdgeSet(np.zeros(2, np.int64), np.empty(0, np.int32))
    sets = {whole_graphs.EDGES: none, whole_graphs.MEMBERS: replace(none, target_type="graph")}
    assert "from 1 to 1" in partition(gm.Graph({"node": NodeSet(1), "graph": NodeSet(1)}, sets), 2).error
    assert "does not exist" in partition(make_graph([9], [0], 3), 2).error
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert "graphmill[metis]" in partition(graph, 2, "--method", "metis").error
    assert [entry.name for entry in tmp_path.iterdir()] == ["store"]
    assert (
        "not a partition"
        in cli("partition", tmp_path / "store", "--parts", 2, "--out", tmp_path / "store", "--force").error
    )
    monkeypatch.chdir(tmp_path)
    assert "Name a folder inside it" in cli("partition", "store", "--parts", 2, "--out", ".").error
    assert partition(graph, 3).status == 0
    assert "--force" in partition(graph, 2).error
    assert partition(graph, 2, "--force").json["parts"] == 2 and not (tmp_path / "parts/part-2").exists()


def test_a_part_that_is_missing_foreign_or_damaged_is_named(partition, tmp_path):
    partition(random_graph(), 3)
    folder = tmp_path / "parts"
    shutil.rmtree(folder / "part-0")
    with pytest.raises(gm.InputError, match="part-0: is missing"):
        open_partition(folder).part(0)
    shutil.copytree(folder / "part-1", folder / "part-0")
    with pytest.raises(gm.InputError, match="part-0: belongs to another partition"):
        open_partition(folder).part(0)
    (file,) = folder.glob("part-2/*/own.feat.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(gm.InputError, match=r"own\.feat\.npy: was altered"):
        open_partition(folder).part(2, verify=True)
