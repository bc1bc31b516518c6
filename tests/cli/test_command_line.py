"""The command as a whole: what it loads, how it reads flags, and the way from tables to predictions."""

import csv
import json
import os
import pty
import runpy
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import graphmill as gm
from graphmill.cli.main import COMMANDS
from tests import forks
from tests.graphs import learnable_graph

LOADED = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from graphmill.cli.main import main; main()"


def modules_loaded_by(*words):
    finished = subprocess.run(
        [sys.executable, "-c", LOADED, *map(str, words)], capture_output=True, text=True, check=True
    )
    return set(finished.stdout.splitlines()[-1].split())


def test_a_command_loads_only_what_it_needs(tmp_path):
    learnable_graph().save(tmp_path / "store")
    assert not modules_loaded_by("--help") & {"numpy", "torch", "numba", "pyarrow", "rich"}
    training = modules_loaded_by("gnn", "train", tmp_path / "store", "--out", tmp_path / "run", "--epochs", 1)
    assert "torch" in training and not training & {"pyarrow", "torch._dynamo"}
    assert not modules_loaded_by("info", tmp_path / "run", "--verify") & {"torch", "numba"}


@pytest.mark.parametrize("command", ["", *COMMANDS, "gnn train", "gnn predict", "kge train", "dglke emb_sim"])
def test_every_command_has_help(cli, command):
    outcome = cli(*command.split(), "--help")
    assert outcome.status == 0 and "--threads" in outcome.stdout


def test_flags_take_underscores_negative_lists_and_any_place(cli, tmp_path):
    learnable_graph().save(tmp_path / "a_b")
    words = "--json", "gnn", "--seed", 3, "train", tmp_path / "a_b", f"--out={tmp_path}/c_d", "--fanout", "-1,-1"
    settings = cli(*words, "--max_steps=2", "--weight_decay", 0).json["settings"]
    assert (settings["seed"], settings["fanout"], settings["max_steps"], settings["weight_decay"]) == (
        3,
        [-1, -1],
        2,
        0,
    )
    assert (tmp_path / "c_d/run.json").exists()


def test_a_reader_that_leaves_early_is_no_error(spawn, tmp_path):
    learnable_graph().save(tmp_path / "store")
    process = spawn("info", tmp_path / "store")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_a_name_cannot_steer_the_terminal(cli, tmp_path):
    assert "\\x1b[2J: does not exist" in cli("info", tmp_path / "\x1b[2J").error


def test_a_terminal_gets_a_progress_bar_and_stdout_only_the_json(tmp_path):
    learnable_graph().save(tmp_path / "store")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "graphmill", "gnn", "train", "store", "--out", "run", "--epochs", "3", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with forks.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Reading fails once the other side has closed.
            while piece := os.read(ours, 4096):
                screen += piece
        os.close(ours)
        assert json.loads(process.stdout.read())["epochs"] == 3
    assert b"training" in screen and b"100%" in screen


def test_tables_in_predictions_out(cli, tmp_path):
    graph = learnable_graph()
    ids = [f"{number:05}" for number in np.random.default_rng(0).permutation(600)]
    labels = [("ant", "bee", "cat")[code] for code in graph.columns["label"].codes]
    rows = [[ids[n], labels[n] if n < 400 else "", *map(str, graph.columns["feat"][n])] for n in range(600)]
    header = ["id", "label", *(f"f{at}" for at in range(12))]
    (tmp_path / "nodes.csv").write_text("\n".join(",".join(row) for row in [header, *rows]))
    pairs = zip(graph.edges.sources, np.repeat(range(600), np.diff(graph.edges.offsets)), strict=True)
    (tmp_path / "edges.tsv").write_text("source\ttarget\n" + "".join(f"{ids[u]}\t{ids[v]}\n" for u, v in pairs))

    cli("import", tmp_path / "store", "--edges", tmp_path / "edges.tsv", "--nodes", tmp_path / "nodes.csv")
    accuracy = cli("gnn", "train", tmp_path / "store", "--out", tmp_path / "run", "--json").json["test_accuracy"]
    cli("gnn", "predict", tmp_path / "run", "--out", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        predicted = {row["id"]: row["prediction"] for row in csv.DictReader(file)}
    right = np.array([predicted[name] == label for name, label in zip(ids, labels, strict=True)])
    assert right[gm.open(tmp_path / "store").splits["test"]].mean() == pytest.approx(accuracy)
    assert right[400:].mean() > 0.9  # of the nodes whose labels it never saw


def test_the_example_learns_more_than_the_features_tell(tmp_path, pytestconfig, monkeypatch, capsys):
    (graph := learnable_graph()).save(tmp_path / "store")
    monkeypatch.setattr(sys, "argv", ["own_model.py", str(tmp_path / "store")])
    runpy.run_path(str(pytestconfig.rootpath / "examples/own_model.py"))
    x, y, splits = graph.columns["feat"], graph.columns["label"].codes, graph.splits
    baseline = LogisticRegression().fit(x[splits["train"]], y[splits["train"]])
    errors = 1 - float(capsys.readouterr().out.split()[-1]), 1 - baseline.score(x[splits["test"]], y[splits["test"]])
    assert errors[0] < errors[1] / 2


def test_threads_reach_a_torch_that_is_loaded_later():
    script = "import graphmill as gm; gm.set_threads(7); gm.nn; import torch; print(torch.get_num_threads())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "7\n"


def test_every_public_name_loads():
    assert all(getattr(gm, name) for name in gm.__all__)


@pytest.mark.usefixtures("no_deadline")
@pytest.mark.parametrize(("name", "floor"), [("cora", 0.79), ("citeseer", 0.68)])
def test_the_defaults_on_public_graphs(cli, shared, tmp_path, name, floor):
    """One seed, so the floors lie below the means that benchmarks/accuracy.py reports."""
    data = shared / "data/graphs" / name
    files = "--edges", data / "edges.csv.gz", "--nodes", data / "nodes.csv.gz", "--features", data / "features.npz"
    cli("import", tmp_path / "store", *files, "--undirected")
    assert cli("gnn", "train", tmp_path / "store", "--out", tmp_path / "one", "--json").json["test_accuracy"] > floor
    assert gm.train(tmp_path / "store", tmp_path / "best", budget="10s")["test_accuracy"] > floor
