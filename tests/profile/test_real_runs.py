"""Real training processes, slowed or killed from outside."""

import csv
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.processes import ranks_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the second rank through /proc")


@pytest.fixture
def train(cli, spawn, tmp_path):
    """Start a profiled run, and return its process once it has recorded a step."""

    def start(*flags):
        assert cli("generate", tmp_path / "store", "--like", "products", "--scale", 0.005).status == 0
        small = "--batch-size", 256, "--hidden", 64, "--fanout", "10,10", "--epochs", 100_000, "--no-eval"
        process = spawn("gnn", "train", tmp_path / "store", "--out", tmp_path / "run", "--profile", *small, *flags)
        trace = tmp_path / "run/profile/rank0.trace.json"
        while not (trace.exists() and b'"step"' in trace.read_bytes()):
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.05)
        return process

    return start


@pytest.mark.parametrize(("slowed", "ending"), [(0, "SIGKILL"), (1, "SIGTERM")])
def test_a_rank_that_is_slowed_from_outside_is_named_however_the_run_ends(cli, train, tmp_path, slowed, ending):
    leader = train("--procs", 2, "--threads", 2)
    (follower,) = ranks_of(leader.pid)
    victim = (leader.pid, follower)[slowed]
    try:
        for _ in range(60):
            os.kill(victim, signal.SIGSTOP)
            time.sleep(0.03)
            os.kill(victim, signal.SIGCONT)
            time.sleep(0.01)
    finally:
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGCONT)
    leader.send_signal(signal.Signals[ending])
    leader.communicate()
    outcome = cli("profile", "-d", tmp_path / "run", "--json")
    result, killed = outcome.json, ending == "SIGKILL"
    assert (result["ranks"], result["stragglers"]) == (2, [slowed])
    assert result["per_rank"][1 - slowed]["wait_us"] > result["per_rank"][slowed]["wait_us"]
    assert ("rank0.trace.json: ends early" in outcome.stderr, bool(result["skipped"])) == (killed, killed)
    phases = set(result["per_rank"][0]["phases_us"])
    assert {"sample", "fetch", "compute", "exchange"} <= phases and (killed or "save" in phases)
    lines = (tmp_path / "run/profile/rank0.trace.json").read_text().split(",\n")
    whole_lines = lines[:-1] if killed else lines
    assert len([line for line in whole_lines if '"name":"step"' in line]) == len(rank_0_steps(result))


def rank_0_steps(result):
    with Path(result["output"], "rank_steps.csv").open() as file:
        return [row["step"] for row in csv.DictReader(file) if row["rank"] == "0"]
