"""What the contenders share: the workload, and a command line of one job in JSON.

Each runs in its own environment, and DGL-KE's is Python 3.7, so this imports nothing but NumPy.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FLOATS, BATCH, NEGATIVES, GAMMA = 400, 1000, 200, 12.0
LEARNING_RATES = {"complex": 0.1, "distmult": 0.1, "transe_l2": 0.1, "rotate": 0.01}
SPLITS = ("train", "valid", "test")
RESULT = "result: "
SNAPSHOTS = 8


def triples(job, split):
    """[triples, 3] numbers of head, relation and tail."""
    return np.load(job.folder / f"{split}.npy")


def finish(result):
    """The benchmark ends the process, and any that it started, when it reads this line."""
    print(f"\n{RESULT}{json.dumps(result)}", flush=True)


class Snapshots:
    """A ComplEx model at even times up to the cap. They are ranked afterwards, so validation costs no peer any time."""

    def __init__(self, job):
        self.job, self.seconds = job, []

    def offer(self, seconds, read_tables):
        """`read_tables` gives the entities, the relations that ask for tails, and those that ask for heads."""
        if seconds < self.job.cap * (len(self.seconds) + 1) / SNAPSHOTS:
            return
        entities, for_tails, for_heads = read_tables()
        relations = np.stack([for_tails, for_heads], 1).reshape(-1, entities.shape[1])
        np.savez(self.job.scratch / f"{len(self.seconds)}.npz", entities=entities, relations=relations)
        self.seconds.append(seconds)
        if seconds >= self.job.cap:
            finish({"seconds": self.seconds})


def main(*tasks):
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    job.folder, job.scratch = Path(job.folder), Path(job.scratch)
    finish({task.__name__: task for task in tasks}[job.task](job))
