"""The commands under torchrun: restarts, two machines with nothing in common, and ranks that do not agree."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from graphmill.runtime.ranks.key_value import FolderStore
from graphmill.runtime.ranks.torchrun import _was_begun
from tests.graphs import learnable_graph
from tests.triples import random_knowledge_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and network namespaces")

SETTINGS = "--hidden", 16, "--fanout", "4,4", "--patience", 0
TORCHRUN = sys.executable, "-m", "torch.distributed.run"


@pytest.fixture
def store(tmp_path):
    learnable_graph().save(tmp_path / "store")
    return tmp_path / "store"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_weights(first, second):
    ours, theirs = (load_file(run / "checkpoint.safetensors") for run in (first, second))
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-4)


def rank_of(launcher, rank):
    for file in Path(f"/proc/{launcher.pid}/task").glob("*/children"):
        for pid in file.read_text().split():
            with suppress(OSError):
                name, environment = (Path("/proc", pid, one).read_bytes() for one in ("comm", "environ"))
                if name == b"rank %d\n" % rank or b"RANK=%d" % rank in environment.split(b"\0"):  # A fork, or not.
                    return int(pid)
    raise AssertionError(f"rank {rank} is not running")


def test_a_rank_killed_mid_epoch_is_named_and_torchrun_resumes_the_job(cli, start, shop, tmp_path):
    """Links of a typed graph on parts, whose learned rows lie with the ranks."""
    flags = *SETTINGS, "--task", "link", "--batch-size", 32, "--epochs", 3, "--lr", 1e-4, "--json"
    parts = tmp_path / "parts"
    assert cli("partition", shop["two-sided"], "--parts", 2, "--out", parts).status == 0
    launch = "--nproc-per-node", 2, "--max-restarts", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()
    job = start(*TORCHRUN, *launch, "-m", "graphmill", "gnn", "train", parts, "--out", tmp_path / "run", *flags)
    while not (tmp_path / "run/log.jsonl").exists():  # The first epoch's checkpoint
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.005)
    os.kill(rank_of(job, 1), signal.SIGKILL)
    printed, notices = job.communicate(timeout=180)
    assert job.returncode == 0, notices
    result, alone = (
        json.loads(printed),
        cli("gnn", "train", shop["two-sided"], "--out", tmp_path / "alone", *flags).json,
    )
    assert "rank 1 stopped answering" in notices and f"resuming after step {alone['steps'] // 3}" in notices
    assert (result["ranks"], result["steps"]) == (2, alone["steps"])
    assert result["test_mrr"] == pytest.approx(alone["test_mrr"], abs=2e-3)
    assert_same_weights(tmp_path / "run", tmp_path / "alone")


def test_a_scheduler_that_signals_torchrun_and_its_ranks_gets_a_checkpoint_of_the_spread_tables(cli, start, tmp_path):
    random_knowledge_graph().save(tmp_path / "kg")
    train = "kge", "train", tmp_path / "kg", "--out", tmp_path / "run", "--dim", 8, "--chunk-size", 64
    launch = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    job = start(*TORCHRUN, *launch, "-m", "graphmill", *train, "--epochs", 1_000_000, "--eval-interval", 5)
    while not (tmp_path / "run/log.jsonl").exists():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.005)
    for process in [rank_of(job, 0), rank_of(job, 1), job.pid]:
        os.kill(process, signal.SIGTERM)
    notices = job.communicate(timeout=120)[1]
    step = int(re.search(r"stopped after step (\d+) and saved", notices.replace(",", ""))[1])
    assert f"resuming after step {step:,}" in cli(*train, "--resume", "--max-steps", step + 1).stderr


def test_a_process_can_stay_out_of_its_launchers_job(cli, store, tmp_path, monkeypatch):
    launched = {
        "RANK": 1,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GRAPHMILL_ALONE": 1,
    }
    for name, value in launched.items():
        monkeypatch.setenv(name, str(value))
    assert cli("gnn", "train", store, "--out", tmp_path / "run", *SETTINGS, "--epochs", 1, "--json").json["ranks"] == 1


def test_two_machines_that_share_no_folder_work_on_their_own_parts(cli, start, store, shop, two_machines, tmp_path):
    homes, flags = [tmp_path / "first", tmp_path / "second"], (*SETTINGS, "--batch-size", 64, "--json")
    for name, whole in {"parts": store, "purchases": shop["fraud"]}.items():
        assert cli("partition", whole, "--parts", 2, "--out", tmp_path / name).status == 0
        for at, home in enumerate(homes):
            shutil.copytree(tmp_path / name, home / name, ignore=shutil.ignore_patterns(f"part-{1 - at}"))
    links, search = "--task link --hidden 8 --max-steps 4 --json", "--model trees --budget 2s --no-refit --json"
    cli("gnn", "train", store, "--out", homes[0] / "run", *flags, "--max-steps", 7)
    commands = (
        "gnn train parts --out run --resume --epochs 3 --profile --json",
        "gnn predict run --store parts --out p.parquet --json",
        f"gnn train purchases --out links {links}",
        f"train purchases --out search {search}",
        "eval search --store purchases --json",
    )
    program = f"import sys; from graphmill.cli.main import main; sys.exit(any(main(c.split()) for c in {commands}))"
    launch = *TORCHRUN, "--nnodes", 2, "--master-addr", "10.0.0.1", "--master-port", 29500
    jobs = [
        start(*launch, "--node-rank", at, "--no-python", sys.executable, "-c", program, cwd=homes[at], env=machine)
        for at, machine in enumerate(os.environ | one for one in two_machines)
    ]
    (printed, notices), (second_printed, second_notices) = (job.communicate(timeout=180) for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0], notices + second_notices
    assert second_printed == "" and {entry.name for entry in homes[1].iterdir()} == {"parts", "purchases"}
    result, _, of_links, searched, evaluated = map(json.loads, printed.splitlines())
    alone = cli("gnn", "train", shop["fraud"], "--out", tmp_path / "links", *links.split()).json
    assert of_links["test_mrr"] == pytest.approx(alone["test_mrr"], abs=2e-3)
    assert evaluated["test_auc"] == pytest.approx(searched["test_auc"]) and searched["ranks"] == 2
    alone = cli("gnn", "train", store, "--out", tmp_path / "alone", *flags, "--epochs", 3).json
    assert result["test_loss"] == pytest.approx(alone["test_loss"], abs=1e-4) and result["fetched_bytes_per_step"] > 0
    assert_same_weights(homes[0] / "run", tmp_path / "alone")
    assert cli("profile", "-d", homes[0] / "run", "--json").json["ranks"] == 2
    cli("gnn", "predict", tmp_path / "alone", "--out", tmp_path / "p.parquet")
    ours, theirs = (pq.read_table(place / "p.parquet").to_pydict() for place in (homes[0], tmp_path))
    assert ours == theirs | {"score": pytest.approx(theirs["score"], abs=1e-4)}


def test_ranks_with_other_settings_or_data_are_refused_before_anything_is_written(start, store, tmp_path):
    learnable_graph(signal=0.5).save(tmp_path / "other")
    second_rank = ["store --lr 0.5", "other"]
    jobs, port = [], free_port()  # Both jobs of a process use it.
    for rank, commands in enumerate([["store"] * 2, second_rank]):
        program = (
            "from graphmill.cli.main import main\n"
            f"for words in {commands}:\n"
            "    print(main(f'gnn train {words} --out run'.split()))"
        )
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        environment["MASTER_PORT"] = str(port)
        jobs.append(start(sys.executable, "-c", program, cwd=tmp_path, env=environment))
    for job in jobs:
        statuses, notices = job.communicate(timeout=120)
        assert statuses.split() == ["2", "2"], notices
        assert "the ranks differ in --lr: 0.5 on rank 1, and not given on rank 0" in notices
        assert "the ranks differ in their data: 600 nodes" in notices
    assert not (tmp_path / "run").exists()


def test_a_start_that_was_refused_does_not_come_back_as_a_resume(tmp_path):
    kv = FolderStore(tmp_path)
    assert [_was_begun(kv, "job", restart) for restart in (False, True)] == [False, False]
    kv.set("job", "begun")
    assert _was_begun(kv, "job", False)  # A machine that only followed the others' restart has counted none.
    assert _was_begun(kv, "with a new store", True)
