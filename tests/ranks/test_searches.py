"""A search of `graphmill train` that loses a rank."""

import os
import signal
import sys
import time

import pytest

from tests.completion.conftest import by_time, events, saved
from tests.processes import ranks_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")


@pytest.mark.parametrize(
    ("flags", "first", "metric"),
    [
        ("--task link --model trees --split-fractions 0.6,0.25,0.15", "ranker.json", "test_ndcg@10"),
        ("--model rules", "recurrence.safetensors", "mrr"),
    ],
)
def test_a_killed_rank_is_named_and_the_search_resumes(cli, spawn, shop, tmp_path, flags, first, metric):
    store = shop["timed"] if "link" in flags else saved(tmp_path / "store", *by_time(events()))
    assert cli("partition", store, "--parts", 2, "--by", "nodes", "--out", tmp_path / "parts").status == 0
    flags = *flags.split(), "--budget", "10m", "--json"  # It ends long before.
    words = "train", tmp_path / "parts", "--out", tmp_path / "run", *flags, "--procs", 2
    job, trial = spawn(*words), tmp_path / "run/trials" / first
    while not trial.exists():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.002)
    os.kill(next(ranks_of(job.pid)), signal.SIGKILL)
    assert "rank 1 was killed by signal 9" in job.communicate(timeout=120)[1] and job.returncode == 1
    if "link" not in flags:  # Only the search takes triples that are divided so.
        assert "with --by relations" in cli("kge", "train", tmp_path / "parts", "--out", tmp_path / "one").error
    written = trial.stat().st_mtime_ns
    resumed, alone = cli(*words, "--resume").json, cli("train", store, "--out", tmp_path / "alone", *flags).json
    assert (resumed["ranks"], trial.stat().st_mtime_ns) == (2, written)
    assert resumed[metric] == pytest.approx(alone[metric], abs=1e-6)
