"""GraphSAGE on the CPU: graphmill beside DGL GraphBolt and PyG, on one products-shaped graph, in one run.

    python benchmarks/gnn_cpu.py --peers DIR [--work DIR] [--graph CSC_FOLDER] [--scale 1] [--threads 2] [--rounds 3]

DIR holds the environments `graphbolt` and `pyg`; docs/benchmarks.md says how to make them. Each measurement is a
process of its own. The contenders take turns, and each line is the median of the rounds. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

import graphmill as gm

HERE = Path(__file__).parent
PEERS = ("graphbolt", "pyg")
LINES = [  # title, task, figure, the least ratio wanted
    ("sampling with relabelling, ms", "sample", "ms", 6),
    ("training step, ms", "train", "ms", 3),
    ("peak memory in training, GiB", "train", "peak_gib", None),
    ("full inference, s", "infer", "seconds", 2),
    ("peak memory in inference, GiB", "infer", "peak_gib", 3),
    ("edge arrays to adjacency, s", "build", "seconds", 1),
]


def command_line(*words):
    finished = subprocess.run(
        [sys.executable, "-m", "graphmill", *map(str, words), "--json"], stdout=subprocess.PIPE, check=True
    )
    return json.loads(finished.stdout)


def prepare(folder, csc, scale):
    """The store, the same arrays as plain files for the peers, and the edges in a random order."""
    if (folder / "shuffled_dst.npy").exists():
        return
    source = ["import", "--from", csc] if csc else ["generate", "--like", "products", "--scale", scale]
    command_line(*source, folder / "store", "--force")
    graph = gm.open(folder / "store")
    edges, order = graph.edges, np.random.default_rng(0).permutation(graph.num_edges)
    targets = np.repeat(np.arange(graph.num_nodes, dtype=np.int32), np.diff(edges.offsets))
    arrays = {"indptr": edges.offsets, "indices": edges.sources, "features": graph.columns["feat"]}
    arrays |= {"labels": graph.columns["label"].codes.astype(np.int64), "train": graph.splits["train"]}
    for name, array in (arrays | {"shuffled_src": edges.sources[order], "shuffled_dst": targets[order]}).items():
        np.save(folder / f"{name}.npy", array)


def measure(python, contender, task, folder, threads):
    environment = os.environ | {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": str(threads)}
    command = [python, "-W", "ignore", HERE / "gnn_peers" / f"run_{contender}.py", task, folder, str(threads)]
    result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    print(contender, task, {key: value for key, value in result.items() if key != "some_logits"}, file=sys.stderr)
    return result


def peak_gflops():
    """The best that NumPy's BLAS does here, on a product large enough to suit it."""
    a, out = np.ones((3072, 3072), np.float32), np.empty((3072, 3072), np.float32)
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        np.matmul(a, a, out=out)
        seconds.append(time.perf_counter() - started)
    return 2e-9 * len(a) ** 3 / min(seconds)


def step_gflop(rows, features):
    """Dense products: forward, the weight's gradient, and for all layers but the first the input's gradient."""
    layers = zip(rows, pairwise([features, 256, 256, 47]), [2, 3, 3], strict=True)
    return sum(2e-9 * count * 2 * inputs * outputs * passes for count, (inputs, outputs), passes in layers)


def report(results, features):
    def median(contender, task, figure):
        return statistics.median(result[figure] for result in results[contender, task])

    print("| | graphmill | GraphBolt | PyG | Against the faster peer | Wanted |\n|---|---|---|---|---|---|")
    for title, task, figure, wanted in LINES:
        if ("graphmill", task) not in results:
            continue
        figures = [median(contender, task, figure) for contender in ("graphmill", *PEERS)]
        faster = min(PEERS, key=lambda peer: median(peer, task, "ms" if task in ("sample", "train") else "seconds"))
        cells = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in figures]
        ratio = median(faster, task, figure) / figures[0]
        print(f"| {title} | {' | '.join(cells)} | {ratio:.1f}x | {f'{wanted}x' if wanted else ''} |")

    if ("graphmill", "train") in results:
        report_floor(results, median, features)
    if ("graphmill", "infer") in results:
        report_inference(results, median)


def report_floor(results, median, features):
    gflops, gflop = peak_gflops(), step_gflop(results["graphmill", "sample"][0]["rows"], features)
    floor = 1e3 * gflop / gflops
    print(f"\nThe floor of a step's dense products: {gflop:.1f} GFLOP at {gflops:.0f} GFLOP/s, {floor:.0f} ms.")
    for contender in "graphmill", *PEERS:
        step, edges = median(contender, "train", "ms"), median(contender, "sample", "edges")
        print(f"- {contender}: {step:,.0f} ms, {step / floor:.2f} times the floor, on {edges:,.0f} edges a batch")


def report_inference(results, median):
    seconds, peak = (median("graphmill", "infer_in_1g", figure) for figure in ("seconds", "peak_gib"))
    print(f"\nInference with memory='1G': {seconds:.1f} s, at a peak of {peak:.2f} GiB.")

    ours = np.array(results["graphmill", "infer"][0]["some_logits"])
    for other in *((peer, "infer") for peer in PEERS), ("graphmill", "infer_in_1g"):
        difference = np.abs(ours - results[other][0]["some_logits"]).max()
        print(f"Largest difference from the logits of {' '.join(other)}: {difference:.1e}.")
        if not difference < 1e-3:
            sys.exit("The outputs differ, so the times do not compare.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=HERE / "scratch")
    parser.add_argument("--graph", type=Path, help="a folder of CSC arrays, instead of `graphmill generate`")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inference-rounds", type=int, default=1, help="a round takes minutes; either may be 0")
    args = parser.parse_args()
    folder = args.work / (args.graph.name if args.graph else f"products-{args.scale:g}")
    prepare(folder, args.graph, args.scale)
    # A first use compiles the kernels, once for an installation.
    prepare(args.work / "warm-up", None, 0.02)
    for task in "train", "infer":
        measure(sys.executable, "graphmill", task, args.work / "warm-up", args.threads)

    pythons = {"graphmill": sys.executable} | {peer: args.peers / peer / "bin/python" for peer in PEERS}
    turns = [(name, task) for task in ("sample", "train", "build") for _ in range(args.rounds) for name in pythons]
    turns += [(name, "infer") for _ in range(args.inference_rounds) for name in pythons]
    turns += [("graphmill", "infer_in_1g")] if args.inference_rounds else []
    results = {}
    for name, task in turns:
        results.setdefault((name, task), []).append(measure(pythons[name], name, task, folder, args.threads))
    report(results, gm.open(folder / "store").columns["feat"].shape[1])


if __name__ == "__main__":
    main()
