"""Typed, weighted, temporal and LABOR sampling, the GAT and link steps, and the PyG loader, beside GraphBolt and PyG.

    python benchmarks/sampling_cpu.py --peers DIR [--work DIR] [--graph CSC_FOLDER] [--scale 1] [--lines typed gat]

DIR holds the environments `graphbolt` and `pyg`; docs/benchmarks.md says how to make them. Each measurement is a
process of its own. The contenders take turns, and each line is the median of the rounds. Linux only.
"""

import argparse
import os
import statistics
import sysconfig
from pathlib import Path

import numpy as np
from gnn_cpu import ARITHMETIC, FP32, HERE, PEERS, interpreters, measure, prepare

from graphmill.kernels.cpu.adjacency import build_adjacency
from graphmill.kernels.cpu.neighbors.indexes import order_by_time

LINES = {  # title, and the other contenders
    "typed": ("Typed sampling", PEERS),
    "weighted": ("Weighted sampling", PEERS),
    "temporal": ("Temporal sampling, uniform", PEERS),
    "recent": ("Temporal sampling, most recent", ("pyg",)),
    "labor": ("LABOR sampling", ("graphbolt",)),
    "gat": ("GAT step", (FP32, *PEERS)),
    "gatv2": ("GATv2 step", (FP32, *PEERS)),
    "link": ("Link step", (FP32, *PEERS)),
}


def add_columns_and_types(folder):
    """Random weights and times; the edges by time, which PyG needs; and the graph with even and odd nodes as types."""
    if (folder / "typed_indices.npy").exists():
        return
    offsets, sources = (np.load(folder / f"{name}.npy") for name in ("indptr", "indices"))
    random, count, degrees = np.random.default_rng(0), len(offsets) - 1, np.diff(offsets)
    np.save(folder / "weights.npy", 1 - random.random(len(sources), np.float32))
    np.save(folder / "times.npy", times := random.integers(10**9, size=len(sources)))
    by_time = order_by_time(offsets, times)
    np.save(folder / "times_by_time.npy", by_time.times)
    np.save(folder / "indices_by_time.npy", sources[np.repeat(offsets[:-1], degrees) + by_time.order])
    del times, by_time
    even = (count + 1) // 2
    renumbered = (np.arange(count) // 2 + np.arange(count) % 2 * even).astype(np.int32)
    offsets, sources, _ = build_adjacency([(renumbered[sources], np.repeat(renumbered, degrees))], count, count)
    for target, rows in ("a", offsets[: even + 1]), ("b", offsets[even:]):
        into = sources[rows[0] : rows[-1]]
        for source, chosen, first in ("a", into < even, 0), ("b", into >= even, even):
            np.save(folder / f"indptr_{source}{target}.npy", np.append(0, np.cumsum(chosen))[rows - rows[0]])
            np.save(folder / f"indices_{source}{target}.npy", into[chosen] - np.int32(first))
    np.save(folder / "typed_indptr.npy", offsets)
    np.save(folder / "typed_indices.npy", sources)


def report(results, lines):
    print(
        "| ms a batch (thousands of edges) | graphmill | In fp32 | GraphBolt | PyG "
        "| Against the faster peer | In fp32 |"
    )
    print("|---" * 7 + "|")
    for line in filter(LINES.__contains__, lines):
        title, peers = LINES[line]
        ms, edges = (
            {name: statistics.median(one[figure] for one in results[name, line]) for name in ("graphmill", *peers)}
            for figure in ("ms", "edges")
        )
        cells = [f"{ms[n]:,.0f} ({edges[n] / 1e3:,.0f})" if n in ms else "has none" for n in ("graphmill", *PEERS)]
        cells.insert(1, f"{ms[FP32]:,.0f}" if FP32 in ms else "")
        best = min(ms[peer] for peer in PEERS if peer in ms)
        cells += [f"{best / ms[name]:.1f}x" if name in ms else "" for name in ("graphmill", FP32)]
        print(f"| {title} | {' | '.join(cells)} |")
    runs = [one["lines"] for one in results.get(("pyg", "loader"), ())]
    for title in runs[0] if runs else ():
        ours, theirs, won = (statistics.median(run[title][key] for run in runs) for key in ("ours", "theirs", "won"))
        ratio = f"{theirs / ours:.2f}x, and ahead in {won:.0%} of the turns"
        print(f"| NeighborLoader: {title} | {ours:,.0f} | | | {theirs:,.0f} | {ratio} | |")
    print(f"\n{ARITHMETIC}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=HERE / "scratch")
    parser.add_argument("--graph", type=Path, help="a folder of CSC arrays, instead of `graphmill generate`")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lines", nargs="*", choices=[*LINES, "loader"], default=[*LINES, "loader"])
    args = parser.parse_args()
    folder = args.work / (args.graph.name if args.graph else f"products-{args.scale:g}")
    prepare(folder, args.graph, args.scale)
    if set(args.lines) - {"gat", "gatv2", "link"}:
        add_columns_and_types(folder)
    # Both loaders run in PyG's environment, on the same torch. It finds graphmill and Numba here, after its own.
    os.environ["GRAPHMILL_SITE"] = sysconfig.get_path("purelib")
    pythons, results = interpreters(args.peers), {}
    for line in args.lines * args.rounds:
        for name in ("pyg",) if line == "loader" else ("graphmill", *LINES[line][1]):
            result = measure(pythons[name], f"{name}_samplers", line, folder, args.threads)
            results.setdefault((name, line), []).append(result)
    report(results, args.lines)


if __name__ == "__main__":
    main()
