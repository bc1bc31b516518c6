"""Compiling, in other processes, the kernels that a job is about to need.

`jobs.txt` lists them for each job, in the order in which workers take them. The job compiles what it meets, and the
cache's claims keep them all apart. Which job it is is only a guess, which its first kernels correct. The code is the
same whoever compiles it, so a wrong guess costs time and changes no result.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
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
_started: list[str] = []  # the guesses, of which the last holds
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
    """A kernel that no guess so far lists shows which job this really is, as for a store with sparse features."""
    for line in lines() if _started else ():
        if (PACKAGE + line.kernel, line.signature) == (kernel, signature) and set(_started).isdisjoint(line.jobs):
            family = _started[-1].partition("-")[0]
            for job in [job for job in line.jobs if job.partition("-")[0] == family][:1]:
                _start(job)


def compile_next() -> bool:
    """Compile a kernel of the job that nobody has begun. False if there is none."""
    from graphmill.kernels.compiler.signatures import from_text

    for line in _missing(_started[-1]) if _started and location() else ():
        with line.entry.claim(wait=False) as free:
            if free and not line.entry.exists():
                with suppress(Exception):
                    resolve_name(PACKAGE + line.kernel).compile_claimed(from_text(line.signature))
                if not line.entry.exists():  # It is for another processor. Later jobs need start no worker for it.
                    line.entry.write(b"")
                return line.entry.exists()
    return False


def _missing(job: str) -> Iterator[Line]:
    return (line for line in lines() if job in line.jobs and not line.entry.exists())


def _start(job: str) -> None:
    if not enabled or _started[-1:] == [job] or os.environ.get("LOCAL_RANK", "0") != "0":  # One rank a machine does it.
        return
    _started.append(job)
    running = [worker for worker in _workers if worker.poll() is None]
    for worker in running:
        with suppress(OSError):
            assert worker.stdin
            worker.stdin.write(f"{job}\n".encode())
    wanted = min(thread_count() - 1, _MAX_WORKERS, len(list(_missing(job))) // 2)
    if not wanted or not sys.executable or getattr(sys, "frozen", False) or location() is None:
        return
    for _ in range(wanted - len(running)):
        with suppress(OSError):
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER, job, *map(str, sys.path)],
                bufsize=0,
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
    """A worker's whole life. Its input names each better guess, and closes when the job ends, however that does."""

    def listen() -> None:
        for name in sys.stdin:
            _started.append(name.strip())
        os._exit(0)

    _started.append(job)
    threading.Thread(target=listen, daemon=True).start()
    while compile_next():
        pass
    os._exit(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.clear)
