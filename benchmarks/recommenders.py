"""`graphmill train --task link` on public data: its test figures, its time and its server's latency, beside peers.

    python benchmarks/recommenders.py DATA [--only beauty ...] [--peers PEERS] [--keep DIR]
    python benchmarks/recommenders.py DATA --growth [--keep DIR]

Each peer is tuned on the same validation links, and fitted again on all that graphmill knows in its test. The server is
asked for the top ten of random sources, one at a time over one connection. --growth trains on a generated shop, and on
one with ten times the users and items.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy_tasks import BEAUTY, CORA, GOWALLA, MESSAGES, PUBMED, import_store
from completion import remembered
from kge_peers.driving import command

import graphmill as gm
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.sources.edge_lists import EdgePairs
from graphmill.tasks.examples.link_snapshots import snapshot_of
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.link_evaluation import LinkEvaluation

CASES = {
    "beauty": (BEAUTY, 10),
    "gowalla": (GOWALLA, 20),
    "collegemsg": (MESSAGES, 10),
    "pubmed": (PUBMED, 10),
    "cora": (CORA, 10),
}
GRIDS = {
    "als": [
        {"factors": 256, "alpha": alpha, "regularization": ridge}
        for alpha, ridge in ((5, 1), (5, 20), (30, 20), (30, 150))
    ],
    "ease": [{"ridge": ridge} for ridge in (10, 60, 400)],
}
PEER_NAMES = {"als": "`implicit`'s ALS", "ease": "EASE in NumPy"}
MAX_EASE_TARGETS = 16_000  # Its time grows with their cube.


def train(store, run, *flags):
    """Its results, with the whole command's seconds and peak memory."""
    started = time.perf_counter()
    with subprocess.Popen(
        command("train", store, "--out", run, "--task", "link", "--force", *flags), stdout=subprocess.PIPE
    ) as job:
        results, usage = json.loads(job.stdout.read()), os.wait4(job.pid, 0)[2]
    return results | {"seconds": time.perf_counter() - started, "gib": usage.ru_maxrss / 2**20}


def latencies(run, count):
    """The median and the 99th percentile, in ms."""
    ids, seconds = LinkPredictor(run).sources.ids, []
    with subprocess.Popen(command("serve", run, "--port", 0), stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["url"].removeprefix("http://")
            with closing(http.client.HTTPConnection(address)) as connection:
                for one in ids.take(np.random.default_rng(0).integers(len(ids), size=count)).to_pylist():
                    started = time.perf_counter()
                    connection.request("POST", "/v1/links", json.dumps({"ids": [one], "k": 10}).encode())
                    if len(json.loads(connection.getresponse().read())["results"][0]["matches"]) != 10:
                        sys.exit(f"the server gave no top ten for {one}")
                    seconds.append(time.perf_counter() - started)
        finally:
            server.terminate()
    return np.percentile(seconds, [50, 99]).tolist()


def peer_figures(predictor, split, method, grid, python):
    """Recall, NDCG and seconds, for each setting."""
    settings, name = predictor.search.settings, predictor.plan.link.name
    links = LinkExamples.split(predictor.graph, name, settings)
    evaluation = LinkEvaluation(links, split, settings, predictor.search.sizes.ranked[split])
    known, shape = EdgePairs.of(snapshot_of(links, split).known, name), (len(predictor.sources.ids), links.candidates)
    with tempfile.TemporaryDirectory() as scratch:
        job, script = Path(scratch, "job.npz"), Path(__file__).with_name("recommender_peers") / "run_peer.py"
        np.savez(
            job,
            sources=known.sources,
            targets=known.targets,
            shape=shape,
            asked=evaluation.ranked,
            barred=evaluation.left_out.pairs(),
        )
        subprocess.run([python, script, job, method, str(settings.top_k), json.dumps(grid)], check=True)
        found = dict(np.load(job.with_name("lists.npz")))
    return [
        [*(float(values.mean()) for values in evaluation.list_metrics(lists).values()), float(seconds)]
        for lists, seconds in zip(found["lists"], found["seconds"], strict=True)
    ]


def tuned_peer(predictor, method, python):
    """Its test's recall and NDCG, the seconds of that fit, and those of all."""
    tried = peer_figures(predictor, "valid", method, GRIDS[method], python)
    (final,) = peer_figures(predictor, "test", method, [GRIDS[method][np.argmax([one[1] for one in tried])]], python)
    return [*final, final[2] + sum(one[2] for one in tried)]


def measure(name, work, args):
    (case, k), folder = CASES[name], work / name
    folder.mkdir(exist_ok=True)
    if not (folder / "store").exists():
        import_store(args.data, case, folder)
    return train(folder / "store", folder / "run", *["--top-k", k] * (k != 10))


def rows(name, work, args):
    k, run = CASES[name][1], work / name / "run"
    ours = remembered(work / f"{name}.json", partial(measure, name, work, args))
    metrics, served = (
        (f"recall@{k}", f"ndcg@{k}", "mrr", "auc"),
        remembered(work / f"{name}-served.json", partial(latencies, run, args.requests)),
    )
    figures = " | ".join(f"{ours[f'test_{metric}']:.4f}" for metric in metrics)
    times = f"{ours['seconds']:.0f} | {ours['gib']:.1f} | " + " | ".join(f"{1000 * one:.1f}" for one in served)
    yield f"| {name}, K = {k} | **graphmill** ({ours['model']}) | {figures} | {times} |"
    best = max(ours["baselines"], key=lambda baseline: ours["baselines"][baseline][metrics[1]])
    for baseline in dict.fromkeys([best, "most_popular"]):
        figures = " | ".join(f"{ours['baselines'][baseline][metric]:.4f}" for metric in metrics)
        yield f"| | {baseline} | {figures} | | | | |"
    predictor = LinkPredictor(run)
    for method in GRIDS if args.peers else ():
        if method == "als" or len(predictor.targets.ids) <= MAX_EASE_TARGETS:
            job = partial(tuned_peer, predictor, method, args.peers / "implicit/bin/python")
            recall, ndcg, once, tuning = remembered(work / f"{name}-{method}.json", job)
            yield f"| | {PEER_NAMES[method]} | {recall:.4f} | {ndcg:.4f} | | | {once:.0f}; tuned, {tuning:.0f} | | | |"


def generated(users, folder):
    """Half as many items, in tastes of 200. Each user buys ten, mostly within one taste, and the popular more often."""
    random, count, items = np.random.default_rng(0), 10 * users, users // 2
    buyers = random.integers(users, size=count)
    tastes = np.where(random.random(count) < 0.8, buyers, random.integers(users, size=count)) % (items // 200)
    bought = 200 * tastes + (200 * random.random(count) ** 3).astype(int)
    table = {"user": buyers, "item": bought, "when": np.arange(count)}
    gm.from_pandas(pd.DataFrame(table), bipartite=("user", "item"), time="when").save(folder / "store")
    return train(folder / "store", folder / "run", "--budget", "1m", "--no-repeats")


def growth(work):
    columns = "Users | Items | Links | Peak memory, GiB | Against the first | Whole command, s | Recall@10"
    print(f"| {columns} | Item neighbours' |\n{'|---' * 8}|")
    first = None
    for users in 20_000, 200_000:
        (folder := work / f"shop-{users}").mkdir(exist_ok=True)
        found = remembered(folder / "figures.json", partial(generated, users, folder))
        first, recalls = (
            first or found["gib"],
            (found["test_recall@10"], found["baselines"]["item_neighbors"]["recall@10"]),
        )
        cost = f"{found['gib']:.2f} | {found['gib'] / first:.1f}x | {found['seconds']:.0f}"
        print(
            f"| {users:,} | {users // 2:,} | {10 * users:,} | {cost} | {recalls[0]:.3f} | {recalls[1]:.3f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--requests", type=int, default=1000, help="to the server")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the runs and their figures, from which a later call goes on"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := (args.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        if args.growth:
            growth(work)
            return
        print(
            f"| Data | Method | Recall@K | NDCG@K | MRR | AUC | Seconds | GiB | Server p50, ms | p99 |\n{'|---' * 10}|"
        )
        for name in args.only:
            print(*rows(name, work, args), sep="\n", flush=True)


if __name__ == "__main__":
    main()
