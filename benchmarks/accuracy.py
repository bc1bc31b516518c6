"""Test figures of `gnn train` with no settings, over five seeds, on five public graphs.

    python benchmarks/accuracy.py DATA [--model sage] [--only cora ...]

DATA holds the folders cora, citeseer, pubmed, tolokers and github; docs/benchmarks.md says what is in them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import graphmill as gm

PLANETOID = "--edges edges.csv.gz --nodes nodes.csv.gz --features features.npz --undirected"
GITHUB = "--edges musae_git_edges.csv.gz --nodes musae_git_target.csv.gz --features musae_git_features.json.gz"
SETS = {  # folder, flags of import, metric
    "cora": ("cora", PLANETOID, "accuracy"),
    "citeseer": ("citeseer", PLANETOID, "accuracy"),
    "pubmed": ("pubmed", PLANETOID, "accuracy"),
    "tolokers": ("tolokers", "--from tolokers.npz --undirected", "auc"),
    "github": ("github", f"{GITHUB} --label ml_target", "accuracy"),
    "github-undirected": ("github", f"{GITHUB} --label ml_target --undirected", "accuracy"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="default: the preset's")
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print("| Graph | Metric | Validation | Test | Lowest | Seconds a run |\n|---|---|---|---|---|---|")
    for name in args.only:
        folder, flags, metric = SETS[name]
        with tempfile.TemporaryDirectory() as work:
            command = [sys.executable, "-m", "graphmill", "import", Path(work, "store"), *flags.split()]
            subprocess.run(command, cwd=args.data / folder, check=True, capture_output=True)
            runs = [
                gm.train(Path(work, "store"), Path(work, str(s)), model=args.model, seed=s) for s in range(args.seeds)
            ]
        valid, test = ([100 * run[f"{split}_{metric}"] for run in runs] for split in ("valid", "test"))
        seconds = statistics.median(run["train_seconds"] for run in runs)
        figures = f"{statistics.mean(valid):.1f} | {statistics.mean(test):.1f} ± {statistics.pstdev(test):.1f}"
        print(f"| {name} | {metric} | {figures} | {min(test):.1f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
