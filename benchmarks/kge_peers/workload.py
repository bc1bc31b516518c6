"""What the contenders share: the workload, and a command line of one job in JSON.

Each runs in its own environment, and DGL-KE's is Python 3.7, so this imports nothing but NumPy.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FLOATS, BATCH, NEGATIVES, GAMMA = 400, 1000, 200, 12.0
LEARNING_RATES = {"complex": 0.1, "distmult": 0.1, "transe_l2": 0.1, "rotate": 0.01}
SPLITS = ("train", "valid", "test")
RESULT = "result: "
SNAPSHOTS = 16


def triples(job, split):
    """[triples, 3] numbers of head, relation and tail."""
    return np.load(job.folder / f"{split}.npy")


def finish(result):
    """The benchmark ends the process, and any that it started, when it reads this line."""
    print(f"\n{RESULT}{json.dumps(result)}", flush=True)


class Snapshots:
    """A model at even times since the peer's launch. They are ranked afterwards, and saving them is not counted."""

    def __init__(self, job, model="complex"):
        self.job, self.model, self.seconds, self.saving = job, model, [], 0.0

    def offer(self, read_tables):
        """`read_tables` gives the entities, the relations that ask for tails, and those that ask for heads."""
        now, between = time.time(), self.job.cap / SNAPSHOTS
        seconds = now - self.job.launched - self.saving
        if seconds // between <= (self.seconds or [0])[-1] // between:
            return
        entities, for_tails, for_heads = read_tables()
        relations = np.stack([for_tails, for_heads], 1).reshape(-1, entities.shape[1])
        np.savez(self.job.scratch / f"{len(self.seconds)}.npz", entities=entities, relations=relations)
        self.seconds.append(seconds)
        self.saving += time.time() - now
        if seconds >= self.job.cap:
            finish({"seconds": self.seconds, "model": self.model})


def main(*tasks):
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    job.folder, job.scratch = Path(job.folder), Path(job.scratch)
    finish({task.__name__: task for task in tasks}[job.task](job))
