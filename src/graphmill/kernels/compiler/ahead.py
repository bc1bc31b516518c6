"""Compiling, in other processes, the kernels that a job is about to need.

`jobs.txt` lists them in the order of their first use. The job takes them from the front, as it meets them, and its
workers from the back; the cache's claims keep them apart. The list is only a guess: the code is the same whoever
compiles it, so a wrong line costs time and changes no result.
"""

import atexit
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

from graphmill.kernels.compiler.cache import KERNELS, Entry, location
from graphmill.support.threads import thread_count

LIST = Path(__file__).with_name("jobs.txt")
PACKAGE = "graphmill.kernels.cpu."

_MAX_WORKERS = 4  # Each holds some 200 MiB, and with more the job waits for its largest kernel anyway.
_WORKER = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import work; work(sys.argv[1])"

enabled = True
_started: list[str] = []
_workers: list[subprocess.Popen[bytes]] = []


@dataclass(frozen=True)
class Line:
    jobs: tuple[str, ...]
    kernel: str
    signature: str

    @property
    def entry(self) -> Entry:
        return Entry(KERNELS.joinpath(*self.kernel.split(".")[:-2]), PACKAGE + self.kernel, self.signature)


@cache
def lines() -> list[Line]:
    rows = [row.split(" ", 2) for row in LIST.read_text("utf-8").splitlines() if not row.startswith("#")]
    return [Line(tuple(jobs.split(",")), kernel, signature) for kernel, jobs, signature in rows]


def compile_ahead(family: str, *variants: object) -> None:
    """Start on what the cache lacks of `family-variant`, for the first variant that is listed, or else of `family`."""
    listed = {job for line in lines() for job in line.jobs}
    _start(next((job for variant in variants if (job := f"{family}-{variant}") in listed), family))


def notice_missing(kernel: str, signature: str) -> None:
    """A kernel that no started job lists shows which job this really is, as for a store with sparse features."""
    families = {job.partition("-")[0] for job in _started}
    for line in lines() if families else ():
        if (PACKAGE + line.kernel, line.signature) == (kernel, signature) and not set(line.jobs) & set(_started):
            for job in [job for job in line.jobs if job.partition("-")[0] in families][:1]:
                _start(job)


def _start(job: str) -> None:
    if not enabled or job in _started or os.environ.get("LOCAL_RANK", "0") != "0":  # One rank speaks for its machine.
        return
    _started.append(job)
    missing = sum(not line.entry.exists() for line in lines() if job in line.jobs)
    wanted = min(thread_count() - 1, _MAX_WORKERS, missing // 2)
    if not wanted or not sys.executable or getattr(sys, "frozen", False) or location() is None:
        return
    for _ in range(max(1, wanted - sum(worker.poll() is None for worker in _workers))):
        with suppress(OSError):
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER, job, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
            _workers.append(worker)
            threading.Thread(target=worker.wait, daemon=True, name="graphmill-compiler").start()


@atexit.register
def stop() -> None:
    while _workers:
        with _workers.pop() as worker:
            worker.kill()


def work(job: str) -> None:
    """A worker's whole life. Its input closes when the job ends, however that does."""

    def end_with_the_job() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_the_job, daemon=True).start()
    from graphmill.kernels.compiler.signatures import from_text

    for line in reversed(lines()):
        if job in line.jobs and not line.entry.exists():
            try:
                resolve_name(PACKAGE + line.kernel).precompile(from_text(line.signature))
            except Exception:  # The line is for another processor. This keeps later jobs from starting a worker for it.
                line.entry.write(b"")
    os._exit(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
