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
from itertools import pairwise, product
from pathlib import Path

import numpy as np

import graphmill as gm
from graphmill.kernels.cpu.simd import NARROW_PAYS
from graphmill.kernels.cpu.strips import INSTRUCTION_SET

HERE = Path(__file__).parent
PEERS, FP32 = ("graphbolt", "pyg"), "graphmill in fp32"
ARITHMETIC = f"The default precision here is {'int16' if NARROW_PAYS else 'fp32'}, on {INSTRUCTION_SET}."
LINES = [  # title, task, figure
    ("sampling with relabelling, ms", "sample", "ms"),
    ("training step, ms", "train", "ms"),
    ("peak memory in training, GiB", "train", "peak_gib"),
    ("full inference, s", "infer", "seconds"),
    ("peak memory in inference, GiB", "infer", "peak_gib"),
    ("edge arrays to adjacency, s", "build", "seconds"),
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
    environment |= {"BENCHMARK_PRECISION": "fp32"} if FP32 in contender else {}
    script = HERE / "gnn_peers" / f"run_{contender.replace(FP32, 'graphmill')}.py"
    command = [python, "-W", "ignore", script, task, folder, str(threads)]
    result = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    print(contender, task, {key: value for key, value in result.items() if key != "some_logits"}, file=sys.stderr)
    return result


def interpreters(peers):
    return dict.fromkeys(("graphmill", FP32), sys.executable) | {peer: peers / peer / "bin/python" for peer in PEERS}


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

    print(f"| | graphmill | In fp32 | GraphBolt | PyG | Against the faster peer | In fp32 |\n{'|---' * 7}|")
    for title, task, figure in LINES:
        if ("graphmill", task) not in results:
            continue
        figures = {name: median(name, task, figure) for name in ("graphmill", FP32, *PEERS) if (name, task) in results}
        faster = min(PEERS, key=lambda peer: median(peer, task, "ms" if task in ("sample", "train") else "seconds"))
        shown = {name: f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for name, value in figures.items()}
        cells = [shown.get(name, "") for name in ("graphmill", FP32, *PEERS)]
        cells += [f"{figures[faster] / figures[name]:.1f}x" if name in figures else "" for name in ("graphmill", FP32)]
        print(f"| {title} | {' | '.join(cells)} |")

    print(f"\n{ARITHMETIC}")
    if ("graphmill", "train") in results:
        report_floor(results, median, features)
    if ("graphmill", "infer") in results:
        report_inference(results, median)


def report_floor(results, median, features):
    gflops, gflop = peak_gflops(), step_gflop(results["graphmill", "sample"][0]["rows"], features)
    floor = 1e3 * gflop / gflops
    print(
        f"\nThe floor of a step's dense products in float32: {gflop:.1f} GFLOP at {gflops:.0f} GFLOP/s, {floor:.0f} ms."
    )
    for contender in "graphmill", FP32, *PEERS:
        step, edges = median(contender, "train", "ms"), median(contender.replace(FP32, "graphmill"), "sample", "edges")
        print(f"- {contender}: {step:,.0f} ms, {step / floor:.2f} times the floor, on {edges:,.0f} edges a batch")


def report_inference(results, median):
    seconds, peak = (median("graphmill", "infer_in_1g", figure) for figure in ("seconds", "peak_gib"))
    print(f"\nInference with memory='1G': {seconds:.1f} s, at a peak of {peak:.2f} GiB.")

    logits = {key: np.array(runs[0]["some_logits"]) for key, runs in results.items() if key[1].startswith("infer")}
    exact, ours = logits[FP32, "infer"], logits["graphmill", "infer"]
    peers = max(np.abs(exact - logits[peer, "infer"]).max() for peer in PEERS)
    narrow = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    print(f"In fp32 the logits are within {peers:.1e} of the peers'. The default's relative error is {narrow:.1e}.")
    if not (peers < 1e-3 and narrow < 5e-3 and np.array_equal(ours, logits["graphmill", "infer_in_1g"])):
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
    for name, task in product(("graphmill", FP32), ("train", "infer")):
        measure(sys.executable, name, task, args.work / "warm-up", args.threads)

    pythons = interpreters(args.peers)
    turns = [(name, task) for task in ("sample", "train", "build") for _ in range(args.rounds) for name in pythons]
    turns = [(name, task) for name, task in turns if name != FP32 or task == "train"]
    turns += [(name, "infer") for _ in range(args.inference_rounds) for name in pythons]
    turns += [("graphmill", "infer_in_1g")] if args.inference_rounds else []
    results = {}
    for name, task in turns:
        results.setdefault((name, task), []).append(measure(pythons[name], name, task, folder, args.threads))
    report(results, gm.open(folder / "store").columns["feat"].shape[1])


if __name__ == "__main__":
    main()
