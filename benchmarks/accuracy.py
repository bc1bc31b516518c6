"""Test figures of `gnn train` with no settings, over five seeds, on five public graphs, in both precisions.

    python benchmarks/accuracy.py DATA [--only cora ...]

DATA holds the folders cora, citeseer, pubmed, tolokers and github; docs/benchmarks.md says what is in them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder

PLANETOID = "--edges edges.csv.gz --nodes nodes.csv.gz --features features.npz --undirected"
GITHUB = "--edges musae_git_edges.csv.gz --nodes musae_git_target.csv.gz --features musae_git_features.json.gz"
SETS = {  # folder, flags of import, metric
    "cora": ("cora", PLANETOID, "accuracy"),
    "citeseer": ("citeseer", PLANETOID, "accuracy"),
    "pubmed": ("pubmed", PLANETOID, "accuracy"),
    "tolokers": ("tolokers", "--from tolokers.npz --undirected", "auc"),
    "github": ("github", f"{GITHUB} --label ml_target", "accuracy"),
}
SPLITS = "valid", "test"


def in_both_precisions(work, seeds, **settings):
    """The default's runs, and float32's. A model too small for narrow products gives equal bits, and runs once."""

    def train(seed, precision):
        flags = {"mode": "cpu-cpu", "precision": precision}  # With a mode it is one network, and never a search.
        run = gm.train(work / "store", work / "run", seed=seed, force=True, **flags, **settings)
        return run | {"weights": {name: rows.tobytes() for name, rows in RunFolder(work / "run").read_model().items()}}

    usual, first = [train(seed, None) for seed in seeds], train(seeds[0], "fp32")
    if all(first[key] == usual[0][key] for key in first if key == "weights" or key.startswith(("valid_", "test_"))):
        return usual, usual
    return usual, [first, *(train(seed, "fp32") for seed in seeds[1:])]


def spread(values):
    values = list(values)
    return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.pstdev(values):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print(f"| Graph | Model | Metric | Validation | In fp32 | Test | In fp32 |\n{'|---' * 7}|")
    for name in args.only:
        folder, flags, metric = SETS[name]
        with tempfile.TemporaryDirectory() as work:
            command = [sys.executable, "-m", "graphmill", "import", Path(work, "store"), *flags.split()]
            subprocess.run(command, cwd=args.data / folder, check=True, capture_output=True)
            for model in [None, "sage"] if flags == PLANETOID else [None]:
                both = in_both_precisions(Path(work), range(args.seeds), model=model)
                cells = [spread(run[f"{split}_{metric}"] for run in runs) for split in SPLITS for runs in both]
                print(f"| {name} | {both[0][0]['settings']['model']} | {metric} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
