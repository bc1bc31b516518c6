"""What of knowledge-graph training and ranking cannot run on many cores at once, as JSON.

    python benchmarks/kge_serial_share.py STORE [--threads 64] [--jobs training ranking]

The work is cut for so many threads, and then runs on one. A timer's signal samples whether that thread holds the GIL,
and whether it is inside a piece of a `parallel_ranges`. `serial_share` is the time in which it holds the GIL or is
outside. `predicted_speedup` deals the measured pieces to the threads, so it counts the waits at barriers, and lets no
call end before its share of the GIL has passed. It knows nothing of memory's bandwidth. Linux only.
"""

import argparse
import ctypes
import heapq
import json
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numba
import numpy as np
from kge_peers.workload import BATCH, FLOATS, NEGATIVES

from graphmill.kernels.cpu.arithmetic import largest
from graphmill.kernels.cpu.simd import LANES, NARROW_PAYS, VECTOR_BYTES, load, splat, store
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.ranks import Ranks
from graphmill.settings.kge import make_settings
from graphmill.sources.triples import open_graph
from graphmill.strategies.kge.choice import make_trainer
from graphmill.support import threads
from graphmill.tasks.triples import TripleQueries
from graphmill.training.kge.defaults import choose_settings

JOBS = ("training", "default training", "deterministic training", "ranking")
SAMPLES = np.zeros((5, LANES), np.float32)  # by 2 * inside a piece + holding the GIL; and then whether inside
_AT, _holds_gil = SAMPLES.ctypes.data, ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))


@numba.cfunc("void(int32)")
def _sample(_):
    cell = _AT + VECTOR_BYTES * (2 * int(largest(load(_AT + 4 * VECTOR_BYTES))) + _holds_gil())
    store(cell, load(cell) + splat(1))


@contextmanager
def _watched(calls):
    """Add to `calls` the seconds of each `parallel_ranges`' pieces, and the most threads that it allows."""
    plain, inside = threads.parallel_ranges, SAMPLES[4]

    def watching(work, size, grain, most=threads.MAX_THREADS):
        if inside[0]:
            return plain(work, size, grain)
        seconds = []
        for start in range(0, size, grain):
            inside[0], began = 1, time.thread_time()
            work(start, min(start + grain, size))
            inside[0] = 0
            seconds.append(time.thread_time() - began)
        return calls.append((seconds, most))

    ours = [module for name, module in sys.modules.items() if name.startswith("graphmill.")]
    users = [module for module in ours if vars(module).get("parallel_ranges") is plain]
    for module in users:
        module.parallel_ranges = watching
    SAMPLES.fill(0)
    ctypes.CDLL(None).signal(signal.SIGALRM, ctypes.c_void_p(_sample.address))
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for module in users:
            module.parallel_ranges = plain


def measure(job, count):
    """Of a function that has run before."""
    with _watched(calls := []):
        started = time.thread_time()
        job()
        whole = time.thread_time() - started
    free_outside, held_outside, free, held = (SAMPLES[:4, 0] / SAMPLES[:4, 0].sum()).tolist()
    predicted = whole - sum(sum(seconds) for seconds, _ in calls)
    for seconds, most in calls:
        ends = [0.0] * min(count, most)
        for piece in seconds:
            heapq.heapreplace(ends, ends[0] + piece)
        predicted += max(*ends, sum(seconds) * held / (held + free))
    longest, most = max(calls, key=lambda call: sum(call[0]))
    return {
        "seconds": round(whole, 3),
        "serial_share": round(1 - free, 4),
        "gil_share": round(held + held_outside, 4),
        "outside_share": round(free_outside + held_outside, 4),
        "pieces": len(longest),
        "threads": min(count, most, len(longest)),
        "predicted_speedup": round(whole / predicted, 1),
    }


def prepared(graph, name):
    """An epoch, with the settings of kge_cpu.py or with the defaults; some steps; or the test split's ranking."""
    values = {"dim": FLOATS, "batch_size": BATCH, "negatives": NEGATIVES, "chunk_size": NEGATIVES, "loss": "logistic"}
    settings = make_settings(values | {"deterministic": name == "deterministic training"})
    model = built_in(choose_settings(graph, {}, {}) if name == "default training" else settings)
    model.narrow = NARROW_PAYS
    trainer = make_trainer(model, graph)
    trainer.embeddings.randomize()
    if name == "ranking":
        TripleQueries(graph, graph.split("test")[:2000], True, None).ranks(trainer.embeddings)
        return lambda: TripleQueries(graph, graph.split("test"), True, None).ranks(trainer.embeddings)
    trainer.compile()
    trainer._take(0, 1)
    if settings.deterministic:
        return lambda: [trainer._take(step, 1) for step in range(100)]
    return lambda: trainer._take(0, trainer.steps_per_epoch)


def serial_shares(store, count=64, jobs=JOBS):
    """It leaves this thread serial, so call it in a process of its own."""
    threads.set_threads(count)
    threads.run_serially()
    graph = open_graph(Path(store), Ranks())
    return {name: measure(prepared(graph, name), count) for name in jobs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path, help="of triples, such as FB15k-237's")
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()
    print(json.dumps(serial_shares(args.store, args.threads, args.jobs), indent=1))
