"""Seconds from files to a validation accuracy on the products-shaped graph: graphmill's defaults, and tuned recipes.

    python benchmarks/gnn_quality.py --peers DIR [--work DIR] [--scale 1] [--targets 0.9 0.93] [--cap 60]

The files are CSC arrays, which the peers use as they are and graphmill has to import. Start-up counts. With a recipe,
each contender runs an ordinary loop and validates on 4,096 nodes every few steps, which does not count. With its
defaults, graphmill runs `gnn train`, whose validation after each epoch does.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from gnn_cpu import HERE, PEERS, command_line, interpreters, measure, prepare

import graphmill as gm
from graphmill.runtime.run_folder import LOG

RECIPES = {
    "3 layers of 256": {"fanout": [10, 10, 10], "hidden": 256, "lr": 0.01},
    "2 layers of 128": {"fanout": [15, 10], "hidden": 128, "lr": 0.01},
}
NAMES = {"graphmill": "graphmill", "graphbolt": "GraphBolt", "pyg": "PyG"}


def imported(prepared, folder):
    """Lay the files out in `folder`, and import them. The seconds that this takes."""
    for name in "indptr", "indices", "features", "labels", "train":
        (folder / f"{name}.npy").symlink_to((prepared / f"{name}.npy").resolve())
    splits = gm.open(prepared / "store").splits
    for name in "valid", "test":
        np.save(folder / f"{name}.npy", splits[name])
    started = time.time()
    command_line("import", folder / "store", "--from", folder)
    seconds = time.time() - started
    np.save(folder / "some_valid.npy", np.random.default_rng(0).permutation(splits["valid"])[:4096])
    return seconds


def with_defaults(folder, started, target, cap):
    log, progress = folder / "run" / LOG, []
    command = [sys.executable, "-m", "graphmill", "gnn", "train", folder / "store", "--out", folder / "run"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as training:
        while training.poll() is None and not any(at > cap or accuracy >= target for at, accuracy in progress):
            time.sleep(0.2)
            lines = log.read_text().splitlines(keepends=True)[len(progress) :] if log.exists() else []
            progress += [(time.time() - started, json.loads(one)["valid_accuracy"]) for one in lines if "\n" in one]
        training.kill()
    return progress


def row(title, progress, targets):
    reached = (next((f"{at:.0f}" for at, accuracy in progress if accuracy >= one), None) for one in targets)
    cells = [cell or f"not in {progress[-1][0]:.0f}" for cell in reached]
    print(f"| {title} | {' | '.join(cells)} | {max(accuracy for _, accuracy in progress):.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=HERE / "scratch")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--targets", type=float, nargs="+", default=[0.9, 0.93])
    parser.add_argument("--cap", type=float, default=60, help="the seconds after which a contender stops")
    args = parser.parse_args()
    prepare(prepared := args.work / f"products-{args.scale:g}", None, args.scale)
    pythons, threads, target = interpreters(args.peers), len(os.sched_getaffinity(0)), max(args.targets)
    print(f"| Seconds from files | {' | '.join(f'To {one:.0%}' for one in args.targets)} | Best accuracy |")
    print("|---" * (2 + len(args.targets)) + "|")
    with tempfile.TemporaryDirectory(dir=args.work) as scratch:
        importing = imported(prepared, folder := Path(scratch))
        row("graphmill, defaults", with_defaults(folder, time.time() - importing, target, args.cap), args.targets)
        for title, recipe in RECIPES.items():
            for name in "graphmill", *PEERS:
                job = {"started": time.time() - importing * (name == "graphmill"), "target": target, "cap": args.cap}
                os.environ["BENCHMARK_QUALITY"] = json.dumps(recipe | job)
                progress = measure(pythons[name], name, "quality", folder, threads)["progress"]
                row(f"{NAMES[name]}, {title}", progress, args.targets)
    print(f"\nOf graphmill's seconds, {importing:.0f} are the import.")


if __name__ == "__main__":
    main()
