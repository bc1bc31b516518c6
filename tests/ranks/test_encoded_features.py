"""A table's encoding goes with its graph into a partition and into shared memory."""

import json
import secrets
import shutil
import sys

import numpy as np
import pytest

SETTINGS = "--model", "sage", "--epochs", 3, "--json"


@pytest.fixture
def import_table(cli, tmp_path):
    def run(name, seed, *flags):
        rng, edges, nodes = np.random.default_rng(seed), tmp_path / "edges.csv", tmp_path / "nodes.csv"
        edges.write_text("src,dst\n" + "".join(f"n{a},n{b}\n" for a, b in rng.integers(0, 90, (400, 2))))
        rows = (f"n{n},{'abc'[n % 3]},{n % 3 + rng.normal():.3f},{rng.choice(['x', 'y'])}\n" for n in range(90))
        nodes.write_text("id,label,size,kind\n" + "".join(rows))
        assert cli("import", tmp_path / name, "--edges", edges, "--nodes", nodes, *flags, "--json").json["nodes"] == 90
        assert cli("partition", tmp_path / name, "--parts", 2, "--out", tmp_path / f"{name}-parts", "--json").json
        return tmp_path / name

    return run


def chosen(run):
    record = json.loads((run / "run.json").read_text())
    return record["settings"], record["model"]["encoding"]


def test_a_partition_trains_as_its_store(cli, import_table, tmp_path):
    whole = cli("gnn", "train", import_table("store", 0), "--out", tmp_path / "whole", *SETTINGS).json
    parts = cli("gnn", "train", tmp_path / "store-parts", "--out", tmp_path / "parts", *SETTINGS).json
    assert chosen(tmp_path / "parts") == chosen(tmp_path / "whole")
    assert parts["loss"] == pytest.approx(whole["loss"], abs=1e-5)


def test_a_partition_keeps_numbers_as_labels(cli, import_table, tmp_path):
    import_table("store", 0, "--label", "size", "--label-kind", "numbers", "--feature-columns", "kind")
    whole, parts = (
        cli("gnn", "train", tmp_path / name, "--out", tmp_path / f"{name}-run", *SETTINGS).json
        for name in ("store", "store-parts")
    )
    assert parts["test_rmse"] == pytest.approx(whole["test_rmse"], abs=1e-5)


def test_a_run_predicts_on_a_partition_of_other_data_in_its_own_encoding(cli, import_table, tmp_path):
    run = tmp_path / "run"
    assert cli("gnn", "train", import_table("store", 0), "--out", run, *SETTINGS).json
    import_table("other", 1)

    def predict(name):
        return cli("gnn", "predict", run, "--store", tmp_path / name, "--out", tmp_path / f"{name}.csv", "--json")

    assert predict("other").json["rows"] == predict("other-parts").json["rows"] == 90
    found, wanted = (np.loadtxt(tmp_path / f"{name}.csv", str, delimiter=",") for name in ("other-parts", "other"))
    assert found[:, :2].tolist() == wanted[:, :2].tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="shares a graph")
def test_a_shared_graph_keeps_it_when_its_store_is_gone(cli, spawn, import_table, tmp_path):
    store, name = import_table("store", 0), f"test-{secrets.token_hex(4)}"
    assert cli("gnn", "train", store, "--out", tmp_path / "whole", *SETTINGS).json
    owner = spawn("share", store, "--name", name, "--json")
    assert owner.stdout.readline()
    shutil.rmtree(store)
    assert cli("gnn", "train", "--graph-name", name, "--out", tmp_path / "shared", *SETTINGS).json
    assert chosen(tmp_path / "shared") == chosen(tmp_path / "whole")
    owner.terminate()
    assert owner.wait(30) == 0
