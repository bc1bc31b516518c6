"""Filtered MRR of `kge train` on four public knowledge graphs, in its default precision and in float32.

    python benchmarks/kge_accuracy.py DATA [--only umls umls:rotate fb15k-237:transe_l2 ...] [--seeds 5] [--keep DIR]

DATA holds the folders fb15k-237, wn18rr, codex-m and umls, each with train, valid and test triples. A line is a graph
with no settings, or `graph:model`, which takes the graph's preset where that has the model. With several seeds, a
figure is their mean and standard deviation. Every other column is of the default precision.
"""

import argparse
import json
import statistics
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


def train(store, out, flags):
    started = time.perf_counter()
    run = graphmill("kge", "train", store, "--out", out, "--force", *flags)
    run["seconds"] = time.perf_counter() - started
    print(store.name, *flags, {key: round(run[key], 4) for key in ("valid_mrr", "mrr", "seconds")}, file=sys.stderr)
    return run


def figure(runs, key, digits=3, spread=True):
    values = [run[key] for run in runs]
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if spread and len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}" if values else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", default=RUNS, metavar="LINE")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--no-float32", action="store_true", help="run the default precision alone")
    parser.add_argument("--flags", default="", help="more flags for every run, as one word")
    parser.add_argument("--keep", type=Path, help="a folder for the stores and the runs")
    args = parser.parse_args()
    both = "Validation MRR | In fp32 | Test MRR | In fp32"
    print(f"| Graph | Flags | {both} | Hits@1 | Hits@10 | Epochs | Whole command, s | In fp32 |\n{'|---' * 11}|")
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        for name in args.only:
            graph, _, model = name.partition(":")
            graphmill("import", work / graph, "--from", args.data / graph, "--force")
            flags = ["--preset", graph] * (model in PRESETS.get(graph, ())) + ["--model", model] * bool(model)
            flags += args.flags.split()
            usual, full = [], []
            for seed in range(args.seeds):
                out, seeded = f"{graph}-{model or 'plain'}-{seed}", [*flags, "--seed", seed]
                usual.append(train(work / graph, work / out, seeded))
                if not args.no_float32:
                    full.append(train(work / graph, work / f"{out}-fp32", [*seeded, "--precision", "fp32"]))
            cells = [figure(runs, key) for key in ("valid_mrr", "mrr") for runs in (usual, full)]
            cells += [figure(usual, key, spread=False) for key in ("hits@1", "hits@10")]
            cells += [figure(usual, "epochs", 0, False), *(figure(runs, "seconds", 0, False) for runs in (usual, full))]
            shown = f"`{' '.join(flags)}`" if flags else "none"
            print(f"| {graph} | {shown} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
