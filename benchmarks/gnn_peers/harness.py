"""What the three contenders share: the workload, the clock, and a command line of `TASK FOLDER THREADS`.

Each contender runs in its own environment and process, so this imports nothing but NumPy and torch.
"""

import ctypes
import json
import os
import re
import sys
import time
from itertools import islice, pairwise, repeat
from pathlib import Path

import numpy as np
import torch

BATCH, FANOUT, HIDDEN, CLASSES, DROPOUT = 1024, [10, 10, 10], 256, 47, 0.5
ADAM = {"lr": 1e-3, "weight_decay": 5e-4}
WARM_UP, TIMED = 4, 20
TYPED_FANOUT, HEADS, PAIRS = [5, 5, 5], 4, 512  # Two edge types lead to each node. A pair has one negative.
EDGE_TYPES = [("a", "a"), ("b", "a"), ("a", "b"), ("b", "b")]
QUALITY = json.loads(os.environ.get("BENCHMARK_QUALITY", "{}"))  # what gnn_quality.py asks for
if QUALITY:
    FANOUT, HIDDEN, ADAM["lr"] = QUALITY["fanout"], QUALITY["hidden"], QUALITY["lr"]


def arrays(folder, *names):
    return [torch.from_numpy(np.load(folder / f"{name}.npy")) for name in names]


def widths(features):
    return list(pairwise([features, *[HIDDEN] * (len(FANOUT) - 1), CLASSES]))


def median_ms(make_batches, work, warm_up=WARM_UP, count=TIMED, seconds=float("inf")):
    """From the end of one batch's work to the end of the next, so that waiting for the batch counts.

    Once three batches are timed, it stops after `seconds`.
    """

    def endless():
        while True:
            yield from make_batches()

    ends = [time.perf_counter()]
    for batch in islice(endless(), warm_up + count):
        work(batch)
        ends.append(time.perf_counter())
        if len(ends) > warm_up + 3 and ends[-1] - ends[warm_up] > seconds:
            break
    return 1e3 * float(np.median(np.diff(ends)[warm_up:]))


def time_and_edges(make_batches, edges_of, step=None):
    edges = []

    def work(batch):
        edges.append(edges_of(batch))
        if step:
            step(batch)

    return {"ms": median_ms(make_batches, work, 2, seconds=3), "edges": sum(edges) / len(edges)}


def seed_times(count):
    """In the later half of the edges' times."""
    return torch.from_numpy(np.random.default_rng(1).integers(10**9 // 2, 10**9, count))


def some_edges(folder):
    return [
        torch.from_numpy(np.load(folder / f"shuffled_{end}.npy", "r")[: 50 * PAIRS].copy()) for end in ("src", "dst")
    ]


def link_loss(h, sources, targets, negatives):
    own = h[sources]
    scores = torch.stack([(own * h[targets]).sum(1), -(own * h[negatives]).sum(1)])
    return -torch.nn.functional.logsigmoid(scores).mean()


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def training_step(model, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)

    def step(batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    return step


def time_to_quality(model, make_batches, validation, outputs_and_labels):
    """(seconds since the process was started, accuracy) after every few steps. Validation is not counted."""
    step, progress, idle = (
        training_step(model, lambda batch: torch.nn.functional.cross_entropy(*outputs_and_labels(batch))),
        [],
        0.0,
    )
    for number, batch in enumerate((batch for _ in repeat(None) for batch in make_batches()), 1):
        step(batch)
        if number % (8 if number <= 64 else 32):
            continue
        paused = time.time()
        with torch.no_grad():
            model.eval()
            hits = [logits.argmax(1) == labels for logits, labels in map(outputs_and_labels, validation())]
            model.train()
        progress.append((paused - QUALITY["started"] - idle, torch.cat(hits).float().mean().item()))
        if progress[-1][1] >= QUALITY["target"] or progress[-1][0] > QUALITY["cap"]:
            break
        idle += time.time() - paused
    return {"progress": progress}


def shared_weights(features):
    """The same (own weight, neighbour weight, bias) a layer for every contender, so that outputs can be compared."""
    random = np.random.default_rng(0)
    shapes = [((out, into), (out, into), (out,)) for into, out in widths(features)]
    return [[torch.from_numpy(random.normal(0, 0.08, shape).astype(np.float32)) for shape in layer] for layer in shapes]


def inference_result(seconds, logits):
    return {"seconds": seconds, "some_logits": logits[:: len(logits) // 100].tolist()}


def keep_freed_memory():
    """Have glibc reuse large blocks instead of mapping new ones. It makes the peers about twice as fast."""
    mmap_max, trim_threshold = -4, -1
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)


def main(*tasks):
    task, folder, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    result = {function.__name__: function for function in tasks}[task](Path(folder))
    # Not getrusage: its peak can be the parent's, from before the exec.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps(result | {"peak_gib": peak / 2**20}))
