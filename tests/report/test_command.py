import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.runtime.timing import MAX_INTERVALS, StepInterval, Timing
from tests.graphs import learnable_graph

RELEASED = Path(__file__).parents[1] / "released/first"


def test_laps_stay_few_and_lose_nothing():
    timing = Timing()
    for step in range(1, 10_001):
        timing.add_interval(StepInterval(step, step / 2, 1, 8, 0.25, 4.0))
    assert (
        MAX_INTERVALS / 2 <= len(timing.intervals) <= MAX_INTERVALS
        and len({interval.steps for interval in timing.intervals[:-1]}) == 1
    )
    assert sum(interval.examples for interval in timing.intervals) == 80_000 and timing.intervals[-1].at == 5000
    assert {(interval.loss, interval.rate) for interval in timing.intervals} == {(0.5, 32)}


def test_times_go_on_over_a_resume_and_add_up(report, tmp_path):
    learnable_graph(120).save(tmp_path / "store")
    run = tmp_path / "run"
    gm.train(tmp_path / "store", run, epochs=2, hidden=8, batch_size=20)
    results = gm.train(tmp_path / "store", run, epochs=4, resume=True)
    intervals, seconds = RunFolder(run).read_timing().intervals, report(run, "--quick")[0]["seconds"]
    assert [interval.step for interval in intervals] == [*range(1, 13)] and sorted(
        intervals, key=lambda interval: interval.at
    ) == intervals
    assert sum(interval.loss for interval in intervals[-3:]) / 3 == pytest.approx(results["loss"])
    assert seconds["sampling and fetching"] + seconds["compute"] == pytest.approx(
        sum(interval.seconds for interval in intervals)
    )
    assert seconds["validation"] > 0 and intervals[-1].at <= results["train_seconds"]
    assert sum(seconds.values()) == pytest.approx(results["train_seconds"] + results["eval_seconds"])


def test_a_released_run_and_what_is_missing_of_it(cli, report, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "first")
    assert report(folder / "run")[0]["errors"]["examples"] == 4
    assert "Validation auc" in (tmp_path / "report.html").read_text()
    (folder / "store").rename(tmp_path / "moved")
    with (folder / "run/log.jsonl").open("a") as log:
        log.write('{"epoch": "three"}\n')
    (found,) = report(folder / "run")
    assert found["errors"] is None and "log.jsonl, line 3" in found["notes"][0] and "is gone" in found["notes"][-1]
    assert "is gone" in (tmp_path / "report.html").read_text()
    assert report(folder / "run", "--store", tmp_path / "moved")[0]["errors"]["examples"] == 4
    assert "nowhere" in cli("report", folder / "run", "--store", tmp_path / "nowhere").error


def test_nothing_is_replaced_without_force(cli, node_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (shutil.copytree(node_run, Path(name, "run")) for name in "ab")
    for _ in range(2):  # The same page again is no replacement.
        assert cli("report", first, "--json").json["out"] == "a/run/report.html"
    before = (first / "report.html").read_bytes()
    assert "--force" in cli("report", first, "--quick", "--tensorboard", "boards").error
    assert (first / "report.html").read_bytes() == before and not Path("boards").exists()
    both = cli("report", first, second, first, "--quick", "--json").json
    assert (both["out"], [run["name"] for run in both["runs"]]) == ("report.html", ["a/run", "b/run"])
    assert "ends in .html" in cli("report", first, "--out", first / "run.json", "--force").error
    assert "neither a run nor" in cli("report", "a").error and "does not exist" in cli("report", "c").error
    many = [shutil.copytree(first, f"run{number}") for number in range(11)]
    assert "limit of 10" in cli("report", *many).error


def test_tensorboard_reads_the_curves(report, node_run, tmp_path):
    report(node_run, "--quick", "--tensorboard", tmp_path / "boards")
    events = EventAccumulator(str(tmp_path / "boards/run")).Reload()
    log = [*map(json.loads, (node_run / "log.jsonl").read_text().splitlines())]
    for tag, name in ("valid/accuracy", "valid_accuracy"), ("train/epoch_loss", "loss"):
        assert {one.step: one.value for one in events.Scalars(tag)} == pytest.approx(
            {line["step"]: line[name] for line in log}
        )
    assert all(one.value > 0 for one in events.Scalars("train/examples_per_second"))
