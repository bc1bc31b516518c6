"""gcn_ns, gcn_cv and graphsage_cv against the same models on full neighbourhoods.

    python benchmarks/control_variates.py accuracy DATA [--only cora ...]
    python benchmarks/control_variates.py time DATA [--only tolokers ...]

DATA is as for accuracy.py. `accuracy` gives test figures over five seeds, each at its best validation epoch. `time`
gives the seconds that gcn_cv and gcn_ns take to a validation score, which is what the full-neighbourhood models reach
less one point. It needs a quiet machine. With --store it times a store of your own.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import accuracy

import graphmill as gm

SETS = accuracy.SETS | {"github-undirected": ("github", f"{accuracy.SETS['github'][1]} --undirected", "accuracy")}
CITATIONS = {"self_loop": True, "scaling": "rows"}
GCN_RUNS = [("gcn_cv", -1), ("gcn_cv", 1), ("gcn_ns", -1), ("gcn_ns", 3), ("gcn_ns", 1)]  # model, neighbours
# The settings that DGL gives for graphsage_cv on Reddit, with fewer epochs: this graph's best is among the first.
SAGE = {"hidden": 128, "dropout": 0.2, "weight_decay": 0, "epochs": 10}
ACCURACY = {
    "cora": (CITATIONS, GCN_RUNS),
    "citeseer": (CITATIONS, GCN_RUNS),
    "pubmed": (CITATIONS, GCN_RUNS),
    "github-undirected": (SAGE, [("graphsage_cv", -1), ("graphsage_cv", 1)]),
}
TIME = {
    "cora": CITATIONS,
    "pubmed": CITATIONS,
    "github-undirected": {"self_loop": True, "epochs": 20},
    "tolokers": {"self_loop": True, "epochs": 100},
}
TIMED_RUNS = [("gcn_cv", 1), ("gcn_ns", 1), ("gcn_ns", 3), ("gcn_ns", 10)]


def import_set(data, name, store):
    folder, flags, _ = SETS[name]
    command = [sys.executable, "-m", "graphmill", "import", store, *flags.split()]
    subprocess.run(command, cwd=data / folder, check=True, capture_output=True)
    return store


def train(store, run, model, neighbors, seed, settings):
    return gm.train(store, run, force=True, model=model, num_neighbors=neighbors, seed=seed, **settings)


def report_accuracy(name, store, run, seeds):
    settings, runs = ACCURACY[name]
    exact = None
    for model, neighbors in runs:
        results = [train(store, run, model, neighbors, seed, settings) for seed in range(seeds)]
        valid, test = ([100 * result[f"{split}_accuracy"] for result in results] for split in ("valid", "test"))
        full = settings | {"precision": "fp32"}
        in_fp32 = [100 * train(store, run, model, neighbors, seed, full)["test_accuracy"] for seed in range(seeds)]
        exact = statistics.mean(test) if neighbors == -1 else exact
        figures = f"{statistics.mean(valid):.1f} | {statistics.mean(test):.1f} ± {statistics.pstdev(test):.1f}"
        figures += f" | {statistics.mean(in_fp32):.1f} ± {statistics.pstdev(in_fp32):.1f}"
        gap = "" if neighbors == -1 else f"{statistics.mean(test) - exact:+.1f}"
        print(f"| {name} | {model} | {'all' if neighbors == -1 else neighbors} | {figures} | {gap} |", flush=True)


def report_time(name, store, run, seeds, settings):
    def curves(model, neighbors):
        """For each seed: the validation score after each epoch, and the seconds of an epoch's steps."""
        for seed in range(seeds):
            result = train(store, run, model, neighbors, seed, settings)
            log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
            scores = [100 * line[f"valid_{result['settings']['metric']}"] for line in log]
            yield scores, result["step_ms"] / 1e3 * result["steps"] / len(log)

    best = [statistics.mean(max(scores) for scores, _ in curves(model, -1)) for model in ("gcn_cv", "gcn_ns")]
    target, reference = min(best) - 1, None
    for model, neighbors in TIMED_RUNS:
        runs = list(curves(model, neighbors))
        reached = [next((at + 1 for at, score in enumerate(scores) if score >= target), math.inf) for scores, _ in runs]
        before = precompute_seconds(store, run) if model == "gcn_cv" else 0
        seconds = before + statistics.median(epochs * each for epochs, (_, each) in zip(reached, runs, strict=True))
        reference = reference or seconds
        figures = f"{sum(map(math.isfinite, reached))}/{seeds} | {statistics.median(reached):g} | {before:.3f}"
        figures += f" | {seconds:.3f} | {seconds / reference:.2f}"
        print(f"| {name} | {target:.1f} | {model} | {neighbors} | {figures} |", flush=True)


def precompute_seconds(store, run):
    model, graph = gm.load_model(run), gm.open(store)
    return min(timeit.repeat(lambda: model.prepare(graph), number=1, repeat=3))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["accuracy", "time"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--only", nargs="+", choices=SETS)
    parser.add_argument("--store", type=Path, help="for `time`, in place of DATA")
    parser.add_argument("--epochs", type=int, default=10, help="with --store")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    if not (args.data or (args.store and args.what == "time")):
        parser.error("give DATA")
    gm.set_threads(args.threads)
    if args.what == "accuracy":
        print("| Graph | Model | Neighbours | Validation | Test | In fp32 | Against all |\n" + "|---" * 7 + "|")
    else:
        print("| Graph | Target | Model | Neighbours | Reached | Epochs | Precomputing | Seconds | Against gcn_cv |")
        print("|---" * 9 + "|")
    sets = ACCURACY if args.what == "accuracy" else TIME
    with tempfile.TemporaryDirectory() as work:
        run = Path(work, "run")
        if args.store:
            return report_time(args.store.name, args.store, run, args.seeds, {"self_loop": True, "epochs": args.epochs})
        for name in (name for name in sets if name in (args.only or sets)):
            store = import_set(args.data, name, Path(work, name))
            if args.what == "accuracy":
                report_accuracy(name, store, run, args.seeds)
            else:
                report_time(name, store, run, args.seeds, TIME[name])
    return None


if __name__ == "__main__":
    main()
