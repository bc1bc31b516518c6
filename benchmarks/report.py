"""Time and peak memory of `graphmill report` on a run of the products-shaped graph.

    python benchmarks/report.py [--work DIR] [--scale 1] [--run RUN]

Each is a whole command with warm kernels and file caches, and the median of three (`--exact`: one). Memory is the
peak resident size, mapped pages included. The accuracy is that of the report's groups together. Linux only.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def graphmill(*words: object) -> tuple[float, float, dict]:
    """Seconds, GiB and the result."""
    command, start = [sys.executable, "-m", "graphmill", *map(str, words), "--json"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, json.loads(printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--run", type=Path, help="a finished run, in place of one that this trains")
    args = parser.parse_args()
    store, folder = args.work / f"products-{args.scale:g}" / "store", args.work / "report"
    shutil.rmtree(folder, ignore_errors=True)
    if not (run := args.run):
        if not store.exists():
            graphmill("generate", store, "--like", "products", "--scale", args.scale)
        graphmill("gnn", "train", store, "--out", run := folder / "run", "--max-steps", 100)
    without = shutil.copytree(run, folder / "without", ignore=shutil.ignore_patterns("outputs.safetensors"))
    cases = {
        "A finished run": ([run], 4),
        "One that kept no outputs": ([without], 4),
        "With `--exact`": ([run, "--exact"], 2),
    }
    print("| | Seconds | GiB | Examples | Accuracy |\n" + "|---" * 5 + "|")
    for case, (words, repeats) in cases.items():
        runs = [graphmill("report", *words, "--out", folder / "page.html", "--force") for _ in range(repeats)][1:]
        seconds, gib = statistics.median(one[0] for one in runs), max(one[1] for one in runs)
        errors = runs[0][2]["runs"][0]["errors"]
        accuracy = sum(group["accuracy"] * group["examples"] for group in errors["by"]["degree"]) / errors["examples"]
        print(f"| {case} | {seconds:.1f} | {gib:.2f} | {errors['examples']:,} | {accuracy:.4f} |", flush=True)


if __name__ == "__main__":
    main()
