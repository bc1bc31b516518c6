"""`graphmill train` with no flag but the question, beside LightGBM on features made by hand.

    python benchmarks/best_answer.py DATA [--only tolokers dnf ...] [--seeds 0 1 2] [--keep DIR] [--flags "..."]

DATA is as docs/benchmarks.md describes it. Figures are the test's, as the mean and deviation over the seeds. Seconds
are the slowest whole command's. Both sides learn from the training and validation examples in the end.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import yaml
from accuracy import SETS
from accuracy_tasks import acm_schema
from lightgbm_peer import hand_made

FROZEN = "2010-01-01"  # where the test of the Formula 1 tasks begins


class Case(NamedTuple):
    store: str
    metric: str
    flags: str = ""


def driver_case(task, store, metric):
    return Case(store, metric, f"--for drivers --examples DATA/relational/f1/tasks/{task}.csv.gz")


CASES = {
    "tolokers": Case("tolokers", "auc"),
    "minesweeper": Case("minesweeper", "auc"),
    "bitcoin": Case("bitcoin", "auc"),
    "bitcoin-never": Case("bitcoin", "auc", "--label-delay never"),
    "cora": Case("cora", "accuracy"),
    "citeseer": Case("citeseer", "accuracy"),
    "pubmed": Case("pubmed", "accuracy"),
    "acm": Case("acm", "accuracy"),
    "github": Case("github", "accuracy"),
    "dnf": driver_case("dnf", "f1", "auc"),
    "top3": driver_case("top3", "f1", "auc"),
    "position": driver_case("position", "f1", "mae"),
    "dnf-frozen": driver_case("dnf", "f1-frozen", "auc"),
    "top3-frozen": driver_case("top3", "f1-frozen", "auc"),
    "position-frozen": driver_case("position", "f1-frozen", "mae"),
}


def graphmill(*words, cwd=None):
    command = [sys.executable, "-m", "graphmill", *map(str, words), "--json"]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def frozen_database(folder, work):
    """The tables without any row after `FROZEN`."""
    schema = yaml.safe_load((folder / "schema.yaml").read_text())
    races = pd.read_csv(folder / "races.csv.gz")
    for entry in schema["tables"].values():
        rows = pd.read_csv(folder / entry["file"], dtype=str, keep_default_na=False)
        if "raceId" in rows:
            rows = rows[rows.raceId.astype(int).isin(races.raceId[races.date <= FROZEN])]
        rows.to_csv(work / entry["file"], index=False)
    (work / "schema.yaml").write_text(yaml.safe_dump(schema))
    return work / "schema.yaml"


def import_store(name, data, work):
    if (store := work / name).exists():
        return store
    (files := work / f"{name}-files").mkdir(parents=True, exist_ok=True)
    folder, words = data / "graphs" / name, []
    if name in SETS or name == "minesweeper":
        words = SETS[name][1].split() if name in SETS else ["--from", "minesweeper.npz", "--undirected"]
    elif name == "acm":
        words = ["--from", acm_schema(folder, files)]
    elif name == "bitcoin":
        rows, folder = pd.read_csv(data / "temporal/bitcoin_alpha/ratings.csv.gz"), files
        rows.assign(negative=(rows.pop("rating") < 0) * 1).to_csv(files / "ratings.csv", index=False)
        words = ["--edges", "ratings.csv", "--time", "time", "--edge-label", "negative"]
    else:
        folder = data / "relational/f1"
        words = ["--from", frozen_database(folder, files) if name == "f1-frozen" else "schema.yaml"]
    graphmill("import", store, *words, cwd=folder)
    return store


def spread(values):
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=lambda text: Path(text).resolve(), help="a folder for the stores and the runs")
    parser.add_argument("--flags", default="", help="more flags for every run, as one word")
    args = parser.parse_args()
    print("| Case | Metric | graphmill | LightGBM by hand | Trees without the graph | Kept | Seconds |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        work = args.keep or Path(scratch)
        for name in args.only:
            case, runs, seconds = CASES[name], [], []
            store = import_store(case.store, args.data, work)
            flags = [word.replace("DATA", str(args.data)) for word in f"{case.flags} {args.flags}".split()]
            for seed in args.seeds:
                started = time.perf_counter()
                runs.append(
                    graphmill("train", store, "--out", work / f"{name}-{seed}", "--force", "--seed", seed, *flags)
                )
                seconds.append(time.perf_counter() - started)
                figures = {key: runs[-1][key] for key in (f"valid_{case.metric}", f"test_{case.metric}", "ended_by")}
                print(name, seed, figures, runs[-1]["members"], f"{seconds[-1]:.0f} s", file=sys.stderr)
            ours = spread([run[f"test_{case.metric}"] for run in runs])
            theirs = spread(hand_made.figures(name, case.metric, store, args.data, args.seeds))
            alone = [run["baselines"].get("trees_without_graph", run["baselines"]["constant"]) for run in runs]
            kinds = {line["kind"] for run in runs for line in run["tried"] if line["model"] in run["members"]}
            cells = name, case.metric, ours, theirs, spread([one[case.metric] for one in alone])
            print(f"| {' | '.join(map(str, cells))} | {', '.join(sorted(kinds))} | {max(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
