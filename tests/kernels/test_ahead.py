"""Compiling in other processes: the list of kernels, the workers, and `graphmill warmup`."""

import inspect
import os
import subprocess
import sys
import time
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

from graphmill.cli.main import build_parser
from graphmill.kernels.compiler import ahead, signatures
from graphmill.kernels.cpu import sampling
from graphmill.kernels.cpu.jit import kernel
from graphmill.settings.warmup import KINDS
from tests.kernels import jobs

ADVICE = "Run `python -m tests.kernels.jobs`."


def test_the_list_names_kernels_as_they_are():
    for line in ahead.lines():
        parameters = inspect.signature(resolve_name(ahead.PACKAGE + line.kernel)).parameters
        assert len(signatures.from_text(line.signature)) == len(parameters), f"{line.kernel}: {ADVICE}"


@pytest.mark.parametrize(("kind", "job"), [("nodes", "gnn"), ("kge", "kge")])
def test_the_list_has_what_the_default_jobs_use(kind, job, tmp_path):
    commands = KINDS[kind][: next(at for at, command in enumerate(KINDS[kind]) if f"--out {job} " in command) + 1]
    used = set(jobs.record(commands, tmp_path)[job])
    listed = {(line.kernel, line.signature) for line in ahead.lines() if job in line.jobs}
    assert len(used ^ listed) <= len(used) // 3, ADVICE  # A few depend on the processor.


def test_warmups_commands_are_commands():
    parser = build_parser()
    assert all(parser.parse_args(command.split()).run_command for commands in KINDS.values() for command in commands)


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """An empty cache, and a list of two jobs."""
    rows = [(("gnn",), "sampling._shuffle", "(int64[1] uint64)"), (("gnn",), "sampling._gone", "()")]
    rows += [(("kge", "gnn-other"), "sampling._shuffle", f"({kind}[1] uint64)") for kind in ("int8", "int16")]
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    for name, value in ("lines", lambda: [ahead.Line(*row) for row in rows]), ("_started", []), ("_workers", []):
        monkeypatch.setattr(ahead, name, value)
    monkeypatch.setattr(ahead, "enabled", True)
    monkeypatch.setattr(ahead, "thread_count", lambda: 2)
    script = f"import graphmill.kernels.compiler.ahead as a; a.lines = lambda: [a.Line(*row) for row in {rows}]; "
    monkeypatch.setattr(ahead, "_WORKER", script + ahead._WORKER)
    yield
    ahead.stop()


def test_a_worker_compiles_what_the_job_then_loads_and_is_not_started_again(listed):
    ahead.compile_ahead("gnn", None, "unlisted")
    assert [worker.wait() for worker in ahead._workers] == [0]
    order, shuffle = np.arange(9), kernel(sampling._shuffle.py_func)
    shuffle(order, np.uint64(5))
    assert shuffle.stats.cache_hits and np.array_equal(order, sampling.permutation(9, np.uint64(5)))
    ahead._started.clear()
    ahead.compile_ahead("gnn")
    assert len(ahead._workers) == 1


def test_a_kernel_of_another_job_of_the_family_starts_that_job(listed):
    ahead._started.append("gnn")
    ahead.notice_missing(ahead.PACKAGE + "sampling._shuffle", "(int64[1] uint64)")
    assert not ahead._workers
    ahead.notice_missing(ahead.PACKAGE + "sampling._shuffle", "(int8[1] uint64)")
    assert (ahead._started, len(ahead._workers)) == (["gnn", "gnn-other"], 1)


def test_a_job_that_waits_for_a_kernel_compiles_another_meanwhile(listed):
    ahead._started.append("kge")
    *_, held, other = ahead.lines()
    with held.entry.claim():
        assert [ahead.compile_next(), ahead.compile_next()] == [True, False]
    assert (held.entry.exists(), other.entry.exists()) == (False, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_end_when_their_job_is_killed(tmp_path):
    script = "import graphmill as gm, graphmill.kernels.compiler.ahead as a; gm.set_threads(2); a.compile_ahead('kge')"
    command = [sys.executable, "-c", f"{script}; print(a._workers[0].pid, flush=True); input()"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as job:
        status = Path(f"/proc/{int(job.stdout.readline())}/stat")
        job.kill()
    with pytest.raises(OSError):
        while status.read_text().rpartition(") ")[2][0] != "Z":
            time.sleep(0.01)
        raise OSError("It has ended, and nothing has collected it.")
    assert len(list(tmp_path.rglob("*.nbc"))) < sum("kge" in line.jobs for line in ahead.lines())


def test_warmup_fills_the_named_cache_and_refuses_one_that_others_can_write_to(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", "kernels")
    monkeypatch.setitem(KINDS, "kge", ["generate kg --like freebase --scale 0.001", "partition kg --parts 2 --out p"])
    result = cli("warmup", "kge", "--json").json
    assert result["compiled"] == len(list(tmp_path.glob("kernels/graphmill/*/*.nbc"))) > 0
    assert list(result["kinds"]) == ["kge"]
    assert "Choose from nodes" in cli("warmup", "everything").error
    (tmp_path / "kernels/graphmill").chmod(0o777)
    assert "other users can write" in cli("warmup").error
