"""Training and prediction with features four times `--memory`, beside the same commands with everything in memory.

    python benchmarks/larger_than_memory.py [--work DIR] [--scale 1] [--width 1024] [--lines two three predict]

Under the limit the features' file is first dropped from the page cache (posix_fadvise), and then read with O_DIRECT.
The system's count of the bytes that came from the disk shows that it was. Each run is its own process. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from gnn_cpu import HERE, command_line

import graphmill as gm

FANOUTS = {"two": ("10,10", 192), "three": ("10,10,10", 20)}  # and the steps
# The command line, and then what the system knows of the process. A parent's getrusage would mix its own peak in.
MEASURED = """
import json, re, sys
from graphmill.cli.main import main
status = main(sys.argv[1:])
facts = open("/proc/self/status").read() + open("/proc/self/io").read()
print(json.dumps({key: int(re.search(key + r":\\s*(\\d+)", facts)[1]) for key in ("VmHWM", "read_bytes")}))
sys.exit(status)
"""


def measure(store, limit, *words):
    (path,) = store.glob("*/node.feat.npy")
    if limit:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        words += "--memory", limit, "--direct-io"
    else:
        np.load(path, "r").reshape(-1)[::512].max()
    command = [sys.executable, "-c", MEASURED, "gnn", *map(str, words), "--force", "--json"]
    result, facts = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.rsplit(b"\n", 2)[:2]
    facts = json.loads(facts)
    return json.loads(result) | {"peak": facts["VmHWM"] / 2**20, "disk": facts["read_bytes"] / 2**30}


def row(title, times, results, difference):
    figures = [*times, times[1] / times[0], *(result["peak"] for result in results), results[1]["disk"]]
    print(f"| {title} | {' | '.join(f'{x:,.0f}' if x > 99 else f'{x:.3g}' for x in figures)} | {difference:.0e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=HERE / "scratch")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--feature-type", default="float32")
    parser.add_argument("--lines", nargs="*", choices=[*FANOUTS, "predict"], default=[*FANOUTS, "predict"])
    args = parser.parse_args()
    store = args.work / f"products-{args.scale:g}-{args.width}-{args.feature_type}"
    if not store.exists():
        command_line(
            "generate", store, "--scale", args.scale, "--width", args.width, "--feature-type", args.feature_type
        )
    table = gm.open(store).columns["feat"]
    limit = getattr(table, "values", table).nbytes // 4
    print(f"The limit is {limit / 2**30:.2f} GiB.\n")
    print(
        "| | In memory | Under the limit | Ratio | Peak, GiB | Peak under the limit | GiB from the disk | Difference |"
    )
    print("|---" * 8 + "|")
    for line in filter(FANOUTS.__contains__, args.lines):
        fanout, steps = FANOUTS[line]
        flags = "--out", args.work / f"run-{line}", "--fanout", fanout, "--max-steps", steps, "--no-eval"
        results = [measure(store, memory, "train", store, *flags) for memory in (None, limit)]
        # In memory the median, which leaves the start out. Under the limit the mean: a median would miss the reads.
        times = [results[0]["step_ms"], 1e3 * results[1]["train_seconds"] / results[1]["steps"]]
        row(f"Step, fanout {fanout}, ms", times, results, abs(results[0]["loss"] - results[1]["loss"]))
    if "predict" in args.lines:
        files = {None: args.work / "in-memory.parquet", limit: args.work / "under-the-limit.parquet"}
        results = [measure(store, memory, "predict", args.work / "run-two", "--out", files[memory]) for memory in files]
        first, second = (pq.read_table(file)["score"].to_numpy() for file in files.values())
        row("Prediction, 2 layers, s", [result["seconds"] for result in results], results, np.abs(first - second).max())


if __name__ == "__main__":
    main()
