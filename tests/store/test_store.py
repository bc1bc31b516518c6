import json
import subprocess
import sys

import numpy as np
import pytest

import graphmill as gm
from graphmill.store import Categories, EdgeSet, Graph, NodeSet, StoreWriter, Text
from graphmill.store.arrays import release_pages
from tests.graphs import learnable_graph, to_sparse


@pytest.fixture
def store(tmp_path):
    learnable_graph().save(tmp_path / "store")
    return tmp_path / "store"


def test_types_and_every_kind_of_column_come_back(tmp_path, cli):
    columns = {
        "feat": to_sparse(np.eye(2, 5, dtype=np.float32)),
        "label": Categories(np.array([1, -1], np.int32), Text.of(["no", "sí"])),
        "../odd name": np.arange(12, dtype=">f8").reshape(2, 3, 2),
        "../ODD NAME": Text.of(["", "x"]),
    }
    nodes = {"user": NodeSet(2, Text.of(["007", "nan"]), columns, {"valid": np.empty(0, np.int32)}), "item": NodeSet(3)}
    buys = EdgeSet(np.array([0, 2, 2, 3]), np.array([0, 1, 1], np.int32), {"time": np.array([5, 6, 7])}, "user", "item")
    Graph(nodes, {"buys": buys}).save(tmp_path / "typed")

    graph = gm.open(tmp_path / "typed")
    users, edges = graph.node_sets["user"], graph.edge_sets["buys"]
    assert users.ids.tolist() == ["007", "nan"] and len(users.splits["valid"]) == 0
    assert (users.columns["feat"].shape, users.columns["feat"].indices.tolist()) == ((2, 5), [0, 1])
    assert (users.columns["label"].codes.tolist(), users.columns["label"].names[-1]) == ([1, -1], "sí")
    assert users.columns["../odd name"].tolist() == columns["../odd name"].tolist()
    assert users.columns["../ODD NAME"].tolist() == ["", "x"]
    assert (edges.source_type, edges.sources.tolist(), edges.columns["time"].tolist()) == ("user", [0, 1, 1], [5, 6, 7])
    summary = cli("info", tmp_path / "typed", "--json", "--verify").json
    assert (summary["nodes"], summary["edges"], summary["relations"]) == (5, 3, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["typed"]
    with pytest.raises(gm.InputError, match="has 2 node types"):
        _ = graph.splits


def test_arrays_are_read_only_maps_of_plain_npy_files(store):
    features = gm.open(store).columns["feat"]
    assert not features.flags.writeable and not features.flags.owndata
    release_pages(features[10:])
    np.testing.assert_array_equal(features, np.load(next(store.glob("*/node.feat.npy"))))


DAMAGE = {
    "is truncated": lambda content: content[:-1],
    "has grown": lambda content: content + b"x",
    "was altered: its header": lambda content: content.replace(b"False", b"True ", 1),
    "was altered: it does not match": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_verify_names_any_damaged_file(cli, store, cause):
    for file in store.glob("*/*.npy"):
        whole = file.read_bytes()
        file.write_bytes(DAMAGE[cause](whole))
        assert f"{file}: {cause}" in cli("info", store, "--verify").error
        file.write_bytes(whole)
    assert "Every file matches" in cli("info", store, "--verify").stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: "{}", "is not a graphmill-store file"),
        (lambda text: text.replace('"count": 600', '"count": 601'), "was altered"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "Upgrade graphmill"),
    ],
)
def test_a_damaged_or_newer_manifest(cli, store, change, message):
    (store / "manifest.json").write_text(change((store / "manifest.json").read_text()))
    assert message in cli("info", store).error
    learnable_graph().save(store, force=True)
    assert len(list(store.glob("segment-*"))) == 1 and gm.open(store).num_nodes == 600


def test_a_missing_file_or_store(cli, store):
    next(store.glob("*/edge.sources.npy")).unlink()
    assert "edge.sources.npy: cannot be read" in cli("info", store).error
    assert "is not a store" in cli("info", store.parent).error
    assert "does not exist" in cli("info", store / "nothing").error


def test_replacing_needs_force_and_readers_keep_their_view(store):
    old = gm.open(store)
    with pytest.raises(gm.InputError, match="--force"):
        learnable_graph(100).save(store)
    learnable_graph().save(store, force=True)
    assert gm.open(store).digest == old.digest
    learnable_graph(100).save(store, force=True)
    assert gm.open(store).digest != old.digest
    np.testing.assert_array_equal(old.columns["feat"], learnable_graph().columns["feat"])


def test_force_never_touches_a_folder_that_is_not_a_store(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(gm.InputError, match="other files"):
        learnable_graph().save(tmp_path, force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_one_writer_at_a_time(tmp_path):
    with StoreWriter.create(tmp_path / "store"), pytest.raises(gm.InputError, match="another graphmill process"):
        learnable_graph().save(tmp_path / "store")
    assert not list(tmp_path.iterdir())


DIE_AT_A_SYNC = """
import os, sys
import graphmill as gm
graph, left = gm.open(sys.argv[3]), int(sys.argv[2])
def fsync(descriptor):
    global left
    left -= 1
    if left < 0:
        os.kill(os.getpid(), 9)
os.fsync = fsync
graph.save(sys.argv[1], force=True)
"""


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_leaves_the_old_store_the_new_one_or_none(cli, tmp_path, tmp_path_factory, replacing):
    path, seen = tmp_path / "store", []
    learnable_graph(100).save(new := tmp_path_factory.mktemp("new") / "store")
    if replacing:
        learnable_graph().save(path)
    for syncs in 3, 10, 11, 12:  # Among the arrays; before and after the manifest's rename; after the folder's.
        subprocess.run([sys.executable, "-c", DIE_AT_A_SYNC, path, str(syncs), new], check=False)
        seen.append(cli("info", path, "--verify", "--json").json["nodes"] if path.exists() else None)
    assert seen == ([600, 600, 100, 100] if replacing else [None, None, None, 100])
    learnable_graph().save(path, force=True)
    assert [entry.name for entry in tmp_path.iterdir()] == ["store"] and len(list(path.glob("segment-*"))) == 1
