"""`train --force` replaces a run only once the new one is whole, and only the files that graphmill wrote."""

import errno
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from tests.graphs import learnable_graph
from tests.triples import family_triples

FLAGS = {"gnn": ("--hidden", 8, "--fanout", "3,3", "--batch-size", 64), "kge": ("--dim", 8, "--deterministic")}
MINE = "notes.txt", "report.html", "profile/notes.txt", "profile/rank1.trace.json"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    learnable_graph().save(folder / "gnn")
    gm.from_triples(*family_triples()).save(folder / "kge")
    return folder


@pytest.fixture(params=FLAGS)
def words(request, cli, stores, tmp_path):
    """The command that trained tmp_path/run, in which the user then put files."""
    words = request.param, "train", stores / request.param, "--out", tmp_path / "run", "--json", *FLAGS[request.param]
    assert cli(*words, "--epochs", 1, "--profile").status == 0
    for name in MINE:
        (tmp_path / "run" / name).write_text("mine")
    return words


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_diverges_changes_nothing(cli, words, tmp_path):
    before = contents(tmp_path)
    assert "finite" in cli(*words, "--force", "--epochs", 3, "--lr", 1e30, "--profile").error
    assert contents(tmp_path) == before


def test_a_full_disk_changes_nothing(cli, words, tmp_path, monkeypatch):
    def full(path):
        if "checkpoint" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(tmp_path)
    monkeypatch.setattr("graphmill.support.files.sync", full)
    assert "No space" in cli(*words, "--force", "--epochs", 2).error
    assert contents(tmp_path).items() >= before.items()


def test_success_replaces_only_what_graphmill_wrote(cli, words, tmp_path):
    run = tmp_path / "run"
    assert "did not write it" in cli("report", run, "--quick", "--force").error
    assert cli(*words, "--force", "--epochs", 2).json["run"] == str(run)
    assert {name for name, content in contents(run).items() if content == b"mine"} == set(MINE)
    assert not (run / "profile/rank0.trace.json").exists() and not list(run.glob(".replacement*"))
    record = RunFolder(run).read_record()
    assert record.results["epochs"] == 2 and (run / record.store.relative_path).samefile(words[2])

    (run / "report.html").unlink()
    assert cli("report", run, "--quick").status == 0
    (run / "profile/rank0.trace.json").write_text("mine")
    assert cli(*words, "--force", "--epochs", 1, "--profile").status == 0
    assert not (run / "report.html").exists() and (run / "profile/rank0.trace.json").read_text() == "mine"
    assert b"graphmill-trace" in (run / "profile/rank0.1.trace.json").read_bytes()


def test_a_killed_replacement_leaves_the_old_model_and_resumes(cli, spawn, words, tmp_path):
    run, before = tmp_path / "run", contents(tmp_path)
    process = spawn(*words, "--force", "--epochs", 100_000, "--patience", 0, "--seed", 5)
    while not (run / ".replacement/log.jsonl").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert contents(tmp_path).items() >= before.items() and cli("info", run, "--verify").status == 0
    steps = RunFolder(run).replacement.read_checkpoint().position.step + 3
    resumed = cli(*words, "--resume", "--max-steps", steps)
    assert "resuming after step" in resumed.stderr and resumed.json["steps"] == steps
    assert RunFolder(run).read_record().settings["seed"] == 5 and not (run / ".replacement").exists()


def test_a_kill_while_the_files_move_is_mended_by_the_next_reader(cli, words, tmp_path, monkeypatch):
    run, new, replace = tmp_path / "run", tmp_path / "new", Path.replace
    assert cli(*words, "--out", new, "--epochs", 2, "--seed", 1).status == 0
    for moves in range(3):
        copy, left = RunFolder(shutil.copytree(run, tmp_path / f"copy{moves}")), iter(range(moves))
        shutil.copytree(new, copy.replacement.path)
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(Path, "replace", lambda *paths, left=left: (next(left), replace(*paths)))
            copy.accept_replacement()
        assert copy.read_record() == RunFolder(new).read_record()
        np.testing.assert_equal(copy.read_model(), RunFolder(new).read_model())
        assert contents(copy.path).items() >= contents(new).items()


def test_ranks_replace_a_run_together(cli, stores, tmp_path):
    words = "gnn", "train", stores / "gnn", "--out", tmp_path, "--json", *FLAGS["gnn"], "--epochs"
    cli(*words, 1)
    assert cli(*words, 2, "--force", "--procs", 2, "--profile").json["run"] == str(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("profile/*")) == ["rank0.trace.json", "rank1.trace.json"]
    assert RunFolder(tmp_path).read_record().results["ranks"] == 2
