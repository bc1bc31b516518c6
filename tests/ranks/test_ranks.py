"""Collectives and faults, among real processes."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from graphmill.runtime.ranks import Ranks, network, run_job, transport
from graphmill.support.errors import InputError, RankFailed
from tests.ranks import jobs


def test_one_rank_needs_no_torch():
    program = (
        "import sys; from tests.ranks.jobs import *; run_job(collectives, None); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    with pytest.raises(ValueError, match="do not divide 3 rows"):
        Ranks().all_to_all(np.zeros(3), [2])


def test_three_ranks_exchange_arrays_and_gradients_on_loopback_alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    hook = sys.excepthook
    assert run_job(jobs.everything, jobs.Request("all"), procs=3) == (0, 3, 3)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth0"
    assert sys.excepthook is hook


@pytest.mark.parametrize(
    ("what", "rank", "procs", "gloo_on", "error", "message"),
    [
        ("stall", 2, 3, "", RankFailed, "rank 2 stalled, and kept the others waiting for 2 seconds"),
        ("stall", 0, 2, "lo", RankFailed, "rank 0 stalled"),
        ("freeze", 1, 2, "", RankFailed, "rank 1 stopped answering"),
        ("refuse", 1, 2, "", InputError, "rank 1: a file is missing here"),
    ],
)
def test_a_rank_that_fails_is_named_and_nothing_hangs(monkeypatch, what, rank, procs, gloo_on, error, message):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", gloo_on)
    started = time.monotonic()
    with pytest.raises(error, match=f"^{message}"):
        run_job(jobs.misbehave, jobs.Request(what, rank), procs=procs, timeout=2)
    assert time.monotonic() - started < 90  # The stall would last for 600.


def test_nccl_starts_on_loopback_too(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    assert run_job(jobs.through_nccl, jobs.Request("live"), procs=2) in ("=lo", "=lo0")
    assert os.environ["NCCL_SOCKET_IFNAME"] == "eth0"


@pytest.mark.parametrize(
    ("what", "timeout", "message"), [("die", 600, "rank 1 was killed by signal 9"), ("hang", 1, "NCCL's exchange")]
)
def test_a_gpu_that_waits_for_a_dead_rank_is_released_and_the_rank_named(monkeypatch, what, timeout, message):
    monkeypatch.setattr(jobs, "ABORTED", [])
    with pytest.raises(RankFailed, match=message):
        run_job(jobs.through_nccl, jobs.Request(what, 1), procs=2, timeout=timeout)
    assert len(jobs.ABORTED) == 1


def test_when_rank_0_is_killed_the_others_say_so_and_leave_nothing(tmp_path):
    command = [sys.executable, "-c", "from tests.ranks.jobs import main; main()", "die", "0", "2", "600"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    ended = subprocess.run(command, capture_output=True, text=True, timeout=90, env=environment)
    assert "error: rank 0 died" in ended.stderr and "Traceback" not in ended.stderr
    assert not list(tmp_path.glob("graphmill-ranks-*"))


def test_a_bad_launch_is_explained(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="RANK='2' in the environment is not a number from 0 to 1"):
        run_job(jobs.collectives, None)


def test_ranks_that_all_reach_rank_0_by_loopback_stay_there(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert network.choose_interface(1, ["127.0.0.1", "127.0.1.1"]) in ("lo", "lo0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert network.choose_interface(1, ["127.0.0.1", "127.0.1.1"]) is None


def test_what_gloo_prints_while_it_connects_stays_off_stdout(capfd):
    with transport._stdout_on_stderr():
        os.write(1, b"[Gloo] connected")
    os.write(1, b"result")
    assert tuple(capfd.readouterr()) == ("result", "[Gloo] connected")
