"""Test figures of `gnn train` on typed graphs, with attention and on links, with no flags but the model or the task.

    python benchmarks/accuracy_tasks.py DATA [--only acm ...] [--seeds 0 1 2 3 4]

DATA holds graphs/acm, graphs/cora and temporal/collegemsg; docs/benchmarks.md says what is in them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from accuracy import SPLITS, in_both_precisions, spread

CORA = "graphs/cora", "--edges edges.csv.gz --nodes nodes.csv.gz --features features.npz --undirected"
ACM = "graphs/acm", None
MESSAGES = "temporal/collegemsg", "--edges CollegeMsg.txt.gz --time 3"
RANKING = "auc", "mrr", "hits@10", "recall@10", "ndcg@10"
CASES = {  # data, settings, metrics. Where each node has one class, micro-F1 is the accuracy.
    "acm": (ACM, {}, ("accuracy", "f1")),
    "acm-rgcn": (ACM, {"model": "rgcn"}, ("accuracy", "f1")),
    "cora-gat": (CORA, {"model": "gat"}, ("accuracy",)),
    "cora-gatv2": (CORA, {"model": "gatv2"}, ("accuracy",)),
    "cora-link": (CORA, {"task": "link"}, ("auc", "ap")),
    "collegemsg": (MESSAGES, {"task": "link"}, RANKING),
    "collegemsg-new": (MESSAGES, {"task": "link", "repeats": False}, RANKING),
}


def acm_schema(folder, work):
    paper = {"file": folder / "papers.csv.gz", "features": folder / "paper_features.npz", "split": "split_60"}
    edges = [{"file": folder / f"paper_{to}.csv.gz", "source": "paper", "target": to} for to in ("author", "subject")]
    (path := work / "schema.json").write_text(json.dumps({"nodes": {"paper": paper}, "edges": edges}, default=str))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    print(f"| Case | Metric | Validation | In fp32 | Test | In fp32 | Baselines on test |\n{'|---' * 7}|")
    for name in args.only:
        (folder, flags), settings, metrics = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            work, folder = Path(scratch), (args.data / folder).resolve()
            words = flags.split() if flags else ["--from", acm_schema(folder, work)]
            command = [sys.executable, "-m", "graphmill", "import", work / "store", *words]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            both = in_both_precisions(work, args.seeds, **settings)
        for metric in metrics:
            cells = [spread(run[f"{split}_{metric}"] for run in runs) for split in SPLITS for runs in both]
            others = ", ".join(
                f"{baseline} {spread(run['baselines'][baseline][metric] for run in both[0])}"
                for baseline in both[0][0].get("baselines", ())
            )
            print(f"| {name} | {metric} | {' | '.join(cells)} | {others} |", flush=True)


if __name__ == "__main__":
    main()
