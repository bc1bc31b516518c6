"""Real trainers that are killed, stopped, doubled and starved of disk."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import graphmill as gm
from graphmill.stream.monitor import read_status
from tests.streams import KGE, configure, day, latest, put, put_days, triples

TASKS = {"triples": 25, "links": 8, "labels": 8}  # and their kills, unless GRAPHMILL_KILLS says


def break_trainers(*words, before=()):
    command = [*before, sys.executable, "-m", "tests.stream.faults", *map(str, words)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Traceback" not in done.stderr
    return int(done.stdout.split()[-1]), done.stderr


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("task", TASKS)
def test_killed_at_random_it_publishes_what_an_unbroken_run_does(tmp_path, task):
    wanted = int(os.environ.get("GRAPHMILL_KILLS", TASKS[task]))
    kills, messages = break_trainers("kill", task, tmp_path, wanted)
    assert kills >= wanted
    assert "resumes after the slice" in messages


@pytest.mark.parametrize("task", TASKS)
def test_with_the_disk_full_it_stops_and_then_publishes_the_same(tmp_path, task):
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", str(tmp_path)]
    if sys.platform != "linux" or subprocess.run(["env", *probe], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    stops, messages = break_trainers("fill", task, tmp_path, before=probe[:2])
    assert stops >= (10 if task == "triples" else 5)
    assert messages.count("No space left on device") >= stops


def test_a_live_trainer_waits_refuses_a_second_rolls_back_and_stops(tmp_path, spawn, cli):
    out, config = tmp_path / "published", configure(tmp_path, {"ready_marker": "_SUCCESS"})
    put_days(tmp_path, 3)
    for number in 0, 2:
        (tmp_path / "slices" / day(number) / "_SUCCESS").touch()
    trainer = spawn("stream", config, "--json")
    wait_until(lambda: f"_SUCCESS in {tmp_path}/slices/{day(1)}" in read_status(out).get("detail", ""), trainer)
    assert [entry["label"] for entry in cli("info", out, "--json").json["slices"]] == [day(0)]
    assert "another trainer is running" in cli("stream", config).error

    (tmp_path / "slices" / day(1) / "_SUCCESS").touch()
    wait_until(lambda: read_status(out)["published_version"] == 3, trainer)
    assert cli("rollback", out, "--to", day(0), "--json").json == {"version": 4, "restores": 1, "label": day(0)}
    assert latest(out) == latest(out, 1)

    trainer.send_signal(signal.SIGTERM)
    result = json.loads(trainer.communicate(timeout=60)[0])
    assert (trainer.returncode, result["state"], len(result["slices"])) == (0, "stopped", 3)


def test_sigterm_in_a_long_slice_keeps_none_of_it(tmp_path, spawn):
    put(tmp_path, day(0), triples(0))
    out, trainer = tmp_path / "published", spawn("stream", configure(tmp_path, executor=[KGE | {"epochs": 1e6}]))
    wait_until(lambda: read_status(out)["state"] == "learning", trainer)
    trainer.send_signal(signal.SIGTERM)
    assert trainer.wait(60) == 0
    assert [path.name for path in (out / "store").iterdir()] == ["manifest.json"]
    assert [entry["examples"] for entry in gm.stream.run(configure(tmp_path), until=day(0))["slices"]] == [120]


def test_two_ranks_publish_what_one_does(tmp_path, spawn):
    put_days(tmp_path, 7, rows=400, drift=1)
    for number in 3, 4, 5:  # The gate holds these back, and the last is learned behind it.
        put(tmp_path, day(number), [(f"x{number}-{at}", "r0", "e30") for at in range(50)])
    put(tmp_path, day(6), triples(2, 400, drift=1))
    keys = {"embedding": {"max_age": 2}, "gate": {"metric": "unknown", "limit": 0.9}}
    alone = gm.stream.run(configure(tmp_path, out="alone", **keys), until=day(6))
    assert [one["published"] for one in alone["slices"]] == [1, 1, 1, 0, 0, 0, 1]
    gm.stream.run(configure(tmp_path, **keys), until=day(0))
    stdout, stderr = spawn("stream", tmp_path / "config.yaml", "--until", day(6), "--procs", 2, "--json").communicate()
    assert stdout, stderr
    assert [one["metrics"].get("mrr") for one in json.loads(stdout)["slices"]] == pytest.approx(
        [one["metrics"].get("mrr") for one in alone["slices"]]
    )
    assert latest(tmp_path / "published") == latest(tmp_path / "alone")
