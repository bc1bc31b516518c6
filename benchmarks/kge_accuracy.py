"""Filtered MRR of `kge train`, with its presets and with no settings, on four public knowledge graphs.

    python benchmarks/kge_accuracy.py DATA [--only umls fb15k-237:rotate ...] [--keep DIR]

DATA holds the folders fb15k-237, wn18rr, codex-m and umls, each with train, valid and test triples.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from graphmill.settings.kge_presets import PRESETS

RUNS = [f"{graph}:{model}" for graph, models in PRESETS.items() for model in models]
RUNS += ["umls", "codex-m", "fb15k-237", "wn18rr"]


def graphmill(*words):
    command = [sys.executable, "-m", "graphmill", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    parser.add_argument("--keep", type=Path, help="a folder for the stores and the runs")
    args = parser.parse_args()
    print("| Graph | Flags | Validation MRR | Test MRR | Hits@1 | Hits@10 | Epochs | Whole command, s |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        for name in args.only:
            graph, _, model = name.partition(":")
            graphmill("import", work / graph, "--from", args.data / graph, "--force")
            flags = ["--preset", graph, "--model", model] if model else []
            started = time.perf_counter()
            run = graphmill(
                "kge", "train", work / graph, "--out", work / f"{graph}-{model or 'plain'}", "--force", *flags
            )
            seconds = time.perf_counter() - started
            figures = " | ".join(f"{run[key]:.3f}" for key in ("valid_mrr", "mrr", "hits@1", "hits@10"))
            shown = f"`{' '.join(flags)}`" if flags else "none"
            print(f"| {graph} | {shown} | {figures} | {run['epochs']:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
