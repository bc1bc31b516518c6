"""Test figures of `gnn train` on typed graphs, with attention and on links, with no flags but the model or the task.

    python benchmarks/accuracy_tasks.py DATA [--only acm ...] [--seeds 0 1 2 3 4]
    python benchmarks/accuracy_tasks.py DATA --link-networks [--only beauty ...]

The second compares the networks for links, at seed 0. docs/benchmarks.md says what DATA holds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from accuracy import SPLITS, in_both_precisions, spread

import graphmill as gm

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

BEAUTY = "recommendation/amazon_beauty", "--edges interactions.csv.gz --two-sided --time position"
GOWALLA = "recommendation/gowalla", "--edges interactions.csv.gz --two-sided --edge-split split"
PUBMED = "graphs/pubmed", CORA[1].replace("edges.csv.gz", "../../temporal/pubmed/edges.csv.gz --time year")
LINK_NETWORKS = {  # data, settings, and models with their decoders
    "beauty": (BEAUTY, {"split": "last"}, ("lightgcn dot", "sasrec dot", "sasrec pair")),
    "gowalla": (GOWALLA, {"top_k": 20}, ("lightgcn dot", "lightgcn pair")),
    "cora": (CORA, {}, ("sage dot", "sage pair", "lightgcn dot", "lightgcn pair")),
    "pubmed": (
        PUBMED,
        {"epochs": 8},
        ("sage dot", "sage pair", "lightgcn dot", "sasrec dot"),
    ),
}


def acm_schema(folder, work):
    paper = {"file": folder / "papers.csv.gz", "features": folder / "paper_features.npz", "split": "split_60"}
    edges = [{"file": folder / f"paper_{to}.csv.gz", "source": "paper", "target": to} for to in ("author", "subject")]
    (path := work / "schema.json").write_text(json.dumps({"nodes": {"paper": paper}, "edges": edges}, default=str))
    return path


def import_store(data, case, work):
    folder, flags = (data / case[0]).resolve(), case[1]
    words = flags.split() if flags else ["--from", acm_schema(folder, work)]
    command = [sys.executable, "-m", "graphmill", "import", work / "store", *words]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def compare_link_networks(data, names):
    print(f"| Data | Model | Decoder | Validation recall | AUC | MRR | Recall | NDCG | CPU seconds |\n{'|---' * 9}|")
    for name in names:
        case, settings, networks = LINK_NETWORKS[name]
        metrics = "auc", "mrr", *(f"{metric}@{settings.get('top_k', 10)}" for metric in ("recall", "ndcg"))
        with tempfile.TemporaryDirectory() as scratch:
            import_store(data, case, work := Path(scratch))
            for model, decoder in map(str.split, networks):
                begun, flags = time.process_time(), {"task": "link", "model": model, "decoder": decoder, **settings}
                run = gm.train(work / "store", work / "run", force=True, **flags)
                figures = [run[f"valid_{metrics[2]}"], *(run[f"test_{metric}"] for metric in metrics)]
                cells = name, model, decoder, *(f"{100 * one:.1f}" for one in figures)
                print(f"| {' | '.join(cells)} | {time.process_time() - begun:.0f} |", flush=True)
        for baseline, figures in run["baselines"].items():
            print(f"| {name} | {baseline} | | | {' | '.join(f'{100 * figures[one]:.1f}' for one in metrics)} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*CASES, *LINK_NETWORKS])
    parser.add_argument("--link-networks", action="store_true")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    cases = LINK_NETWORKS if args.link_networks else CASES
    if not cases.keys() >= set(args.only or ()):
        parser.error(f"--only takes {', '.join(cases)} here")
    if args.link_networks:
        compare_link_networks(args.data, args.only or cases)
        return
    print(f"| Case | Metric | Validation | In fp32 | Test | In fp32 | Baselines on test |\n{'|---' * 7}|")
    for name in args.only or cases:
        case, settings, metrics = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            import_store(args.data, case, work := Path(scratch))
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
