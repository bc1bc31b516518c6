"""What each release stored still opens, answers as it did, and resumes to where that release would have got."""

import json
import shutil
from pathlib import Path

import pytest

import graphmill as gm
from tests.released.replay import REPLAY, answer, differences
from tests.shop import read_rows

HERE = Path(__file__).parent
JOBS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.rglob(REPLAY))


def corrected(job, steps):
    """Where a release's answer was wrong, the right one."""
    if job == "0.1.0/stream_of_nodes":  # After a rollback it kept the later slices in the graph.
        steps[-1][1]["predictions"] = steps[2][1]["predictions"]
    return steps


@pytest.mark.parametrize("job", JOBS)
def test_a_releases_files_open_answer_and_resume(tmp_path, monkeypatch, job):
    monkeypatch.chdir(shutil.copytree(HERE / job, tmp_path / "copy"))
    for command, then in corrected(job, json.loads(Path(REPLAY).read_text())):
        assert list(differences(then, answer(command))) == [], command


def test_the_first_releases_node_run_opens_predicts_and_resumes(cli, tmp_path):
    folder = shutil.copytree(HERE / "first", tmp_path / "copy")

    def predicts_as(file):
        assert cli("gnn", "predict", folder / "run", "--out", tmp_path / file).status == 0
        now, then = (
            {row["id"]: float(row["probability"]) for row in read_rows(place / file)} for place in (tmp_path, folder)
        )
        assert now == pytest.approx(then, abs=1e-5)

    assert cli("info", folder / "run", "--verify", "--json").json["status"] == "finished"
    predicts_as("predictions.csv")
    assert cli("gnn", "train", folder / "store", "--out", folder / "run", "--resume", "--epochs", 4).status == 0
    predicts_as("predictions-after-4-epochs.csv")


def test_this_release_has_stored_its_files():
    assert any(job.startswith(f"{gm.__version__}/") for job in JOBS), "Run `python -m tests.released.make`."


@pytest.mark.parametrize("now", [{}, {"a": [0.5]}, {"a": [0.501, "x"]}, {"a": [float("nan"), "x"]}, {"a": [0.5, "y"]}])
def test_another_answer_is_noticed(now):
    assert not list(differences({"a": [0.5, "x"]}, {"a": [0.50001, "x"], "new": 1}))
    assert list(differences({"a": [0.5, "x"]}, now))
