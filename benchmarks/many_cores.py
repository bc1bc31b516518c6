"""What of a step cannot run on many cores at once, and the speed that this predicts.

    python benchmarks/many_cores.py --data FB15K_237 [--work DIR] [--jobs ...] [--scale 1]

The work is cut for 64 threads, and then runs on one. A timer's signal samples whether that thread holds the GIL, and
whether it is inside a piece of a `parallel_ranges`. The serial share is the time in which it holds the GIL or is
outside. The prediction deals the measured pieces to the threads, so it counts the waits at barriers. No call ends
before its share of the GIL has passed, and helpers take the measured time to wake. It knows nothing of memory's
bandwidth. The speed on the cores at hand is measured too. Linux only.
"""

import argparse
import ctypes
import heapq
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import gnn_cpu
import numba
import numpy as np
import torch
import torch.nn.functional as F
from gnn_peers.harness import BATCH as SEEDS
from gnn_peers.harness import CLASSES, FANOUT, HEADS, HIDDEN
from kge_peers.driving import prepare
from kge_peers.workload import BATCH, FLOATS, NEGATIVES

import graphmill as gm
from graphmill.kernels.cpu import team
from graphmill.kernels.cpu.arithmetic import largest
from graphmill.kernels.cpu.simd import LANES, NARROW_PAYS, VECTOR_BYTES, load, splat, store
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.optimizer import Adam
from graphmill.settings.kge import make_settings
from graphmill.strategies.kge.choice import make_trainer
from graphmill.support import threads
from graphmill.tasks.triples import TripleQueries
from graphmill.training.kge.defaults import choose_settings

NETWORK_JOBS = ("GraphSAGE step", "GATv2 step", "full inference")
TRIPLE_JOBS = ("ComplEx epoch", "default KGE epoch", "deterministic KGE steps", "ranking")
CUT_FOR, PREDICTED = 64, (2, 16, 64)
SAMPLES = np.zeros((5, LANES), np.float32)  # by 2 * inside a piece + holding the GIL; and then whether inside
_AT, _holds_gil = SAMPLES.ctypes.data, ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))


@numba.cfunc("void(int32)")
def _sample(_):
    cell = _AT + VECTOR_BYTES * (2 * int(largest(load(_AT + 4 * VECTOR_BYTES))) + _holds_gil())
    store(cell, load(cell) + splat(1))


@contextmanager
def _watched(calls):
    """Add to `calls` the seconds of each `parallel_ranges`' pieces, and the most threads that it allows.

    An `in_pieces` has None there. Python does not see its pieces, so they are taken to be equal.
    """
    plain, inside = threads.parallel_ranges, SAMPLES[4]

    def watching(work, size, grain, most=threads.MAX_THREADS):
        if inside[0]:
            return [work(start, min(start + grain, size)) for start in range(0, size, grain)]
        seconds = []
        for start in range(0, size, grain):
            inside[0], began = 1, time.thread_time()
            work(start, min(start + grain, size))
            inside[0] = 0
            seconds.append(time.thread_time() - began)
        return calls.append((seconds, most))

    def watching_team(function, arguments, size, grain):
        if inside[0]:
            return function(*arguments, 0, size)
        inside[0], began, pieces = 1, time.thread_time(), -(-size // grain)
        function(*arguments, 0, size)
        inside[0] = 0
        return calls.append(([(time.thread_time() - began) / max(1, pieces)] * pieces, None))

    ours = [module for name, module in sys.modules.items() if name.startswith("graphmill.")]
    swaps = {"parallel_ranges": (plain, watching), "in_pieces": (team.in_pieces, watching_team)}
    users = [(module, name) for module in ours for name in swaps if vars(module).get(name) is swaps[name][0]]
    for module, name in users:
        setattr(module, name, swaps[name][1])
    SAMPLES.fill(0)
    ctypes.CDLL(None).signal(signal.SIGALRM, ctypes.c_void_p(_sample.address))
    signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for module, name in users:
            setattr(module, name, swaps[name][0])


def waking_seconds():
    """From asking for a helper until it works: the median of many hand-overs."""
    delays, has_begun = [], threading.Event()

    def meet(*_):
        if threading.current_thread() is threading.main_thread():
            has_begun.wait(1)
        elif not has_begun.is_set():
            delays.append(time.perf_counter() - asked)
            has_begun.set()

    threads.set_threads(2)
    for _ in range(500):
        has_begun.clear()
        asked = time.perf_counter()
        threads.parallel_ranges(meet, 2, 1)
    return float(np.median(delays))


def predicted_seconds(calls, count, gil_share, waking):
    """Python's helpers wake one by one, and a team's as a tree. Each takes the next piece when it is free."""
    total = 0.0
    for seconds, most in calls:
        turns = range(min(count, most)) if most else [(helper + 1).bit_length() - 1 for helper in range(count)]
        free, last = [waking * turn for turn in turns], 0.0
        for piece in seconds:
            last = max(last, free[0] + piece)
            heapq.heapreplace(free, free[0] + piece)
        total += max(last, sum(seconds) * gil_share * bool(most))
    return total


def seconds_on(job, count):
    threads.set_threads(count)
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def row(name, job, waking):
    seconds_on(job, cores := len(os.sched_getaffinity(0)))  # It loads the kernels.
    measured = seconds_on(job, cores)
    threads.set_threads(CUT_FOR)
    torch.set_num_threads(1)
    with _watched(calls := []):
        started = time.thread_time()
        job()
        whole = time.thread_time() - started
    _, _, free, held = (SAMPLES[:4, 0] / SAMPLES[:4, 0].sum()).tolist()
    outside = whole - sum(sum(seconds) for seconds, _ in calls)
    in_python = sum(sum(seconds) for seconds, most in calls if most) or 1
    speeds = [
        whole / (outside + predicted_seconds(calls, count, min(1, whole * held / in_python), waking))
        for count in PREDICTED
    ]
    pieces = len(max(calls, key=lambda call: sum(call[0]))[0])
    cells = [name, f"{1 - free:.1%}", str(pieces), *(f"{speed:.1f}x" for speed in [*speeds, whole / measured])]
    return f"| {' | '.join(cells)} |"


def network_job(store, name):
    """Five steps as `gnn train` takes them, of the work in gnn_cpu.py; or its inference."""
    graph, is_attention = gm.open(store), name == "GATv2 step"
    widths = graph.columns["feat"].shape[1], HIDDEN, CLASSES
    model = gm.nn.GATv2(*widths, heads=HEADS, self_loops=False) if is_attention else gm.nn.GraphSAGE(*widths)
    if name == "full inference":
        return lambda: gm.infer(model, graph)
    optimizer, seeds = Adam(model, 1e-3, 5e-4), gm.batches(graph.splits["train"][: 5 * SEEDS], SEEDS)

    def steps():
        for batch in seeds.sample_neighbors(graph, FANOUT).fetch("feat", "label"):
            F.cross_entropy(model(batch.blocks, batch["feat"]), batch["label"]).backward()
            optimizer.step()

    return steps


def knowledge_graph_job(graph, name):
    """An epoch, with the settings of kge_cpu.py or with the defaults; some steps; or the test split's ranking."""
    values = {"dim": FLOATS, "batch_size": BATCH, "negatives": NEGATIVES, "chunk_size": NEGATIVES, "loss": "logistic"}
    settings = make_settings(values | {"deterministic": name == "deterministic KGE steps"})
    model = built_in(choose_settings(graph, {}, {}) if name == "default KGE epoch" else settings)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of training, validation and test triples")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--jobs", nargs="+", choices=NETWORK_JOBS + TRIPLE_JOBS, default=NETWORK_JOBS + TRIPLE_JOBS)
    args, waking = parser.parse_args(), waking_seconds()
    predictions = " | ".join(f"Predicted on {count}" for count in PREDICTED)
    print(
        f"| | Serial share | Pieces of the longest call | {predictions} | Measured on {len(os.sched_getaffinity(0))} |"
    )
    print("|---" * (4 + len(PREDICTED)) + "|")
    for name in args.jobs:
        if name in NETWORK_JOBS:
            gnn_cpu.prepare(folder := args.work / f"products-{args.scale:g}", None, args.scale)
            job = network_job(folder / "store", name)
        else:
            job = knowledge_graph_job(prepare(args.data, args.work / args.data.name), name)
        print(row(name, job, waking), flush=True)
    print(f"\nA helper wakes in {1e6 * waking:.0f} µs.")


if __name__ == "__main__":
    main()
