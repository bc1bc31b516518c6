"""The benchmarks' side: the data in every contender's form, and running a contender."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from graphmill.runtime.ranks import Ranks
from graphmill.sources.triples import open_graph

from .workload import BATCH, FLOATS, GAMMA, LEARNING_RATES, NEGATIVES, RESULT, SPLITS


def command(*words):
    return [sys.executable, "-m", "graphmill", *map(str, words), "--json"]


def command_line(*words):
    return json.loads(subprocess.run(command(*words), stdout=subprocess.PIPE, check=True).stdout)


def training_flags(model, steps, dim=FLOATS):
    """The work that the peers do too, whatever graphmill would choose by itself."""
    scale = (GAMMA + 2) / (dim // 2 if model == "rotate" else dim)
    return (
        f"--model {model} --dim {dim} --batch-size {BATCH} --negatives {NEGATIVES} --chunk-size {NEGATIVES} "
        f"--loss logistic --temperature 0 --margin 0 --gamma {GAMMA} --init-scale {scale} --lr {LEARNING_RATES[model]} "
        f"--regularization 0 --dropout 0 --no-reciprocal --no-in-batch --typed-negatives 0 --max-steps {steps} "
        "--no-self-negatives --no-eval --force"
    ).split()


def prepare(data, folder):
    """A store, and for the peers the same triples by number. It is done once for a folder."""
    if not (done := folder / "prepared").exists():
        command_line("import", folder / "store", "--from", data, "--force")
    graph = open_graph(folder / "store", Ranks())
    if not done.exists():
        for split in SPLITS:
            triples = graph.split(split)
            rows = np.stack([triples.heads, triples.relations, triples.tails], 1).astype(np.int64)
            np.save(folder / f"{split}.npy", rows := np.random.default_rng(0).permutation(rows))
            np.savetxt(folder / f"{split}.txt", rows, "%d", "\t")
        for name, count in ("entities", graph.entities), ("relations", graph.relations):
            np.savetxt(folder / f"{name}.txt", np.arange(count), "%d")
        done.touch()
    return graph


def run_peer(python, script, graph, folder, scratch, **job):
    job |= {"folder": str(folder), "scratch": str(scratch), "entities": graph.entities, "relations": graph.relations}
    words = [python, "-W", "ignore", Path(__file__).with_name(script), json.dumps(job | {"launched": time.time()})]
    environment = os.environ | _tuning() | {"PYSTOW_HOME": str(scratch)}
    if script == "run_dglke.py":
        environment |= {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True) as peer:
        try:
            line = next((line for line in peer.stdout if line.startswith(RESULT)), None)
        finally:
            os.killpg(peer.pid, signal.SIGKILL)
    return json.loads(line.removeprefix(RESULT)) if line else sys.exit(f"{script} failed on {job}")


def _tuning():
    """Have glibc reuse large blocks instead of mapping new ones, and an older MKL use AVX2 on AMD's processors too."""
    tuning = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
    return tuning | ({"MKL_DEBUG_CPU_TYPE": "5"} if "AuthenticAMD" in Path("/proc/cpuinfo").read_text() else {})
