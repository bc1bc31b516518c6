"""Time and peak memory of `graphmill import` from text, at ten times the rows and at ten times the columns.

    python benchmarks/import_scaling.py [--work DIR] [--scales 0.1,1] [--ids integers,text] [--memory 512M]
        [--columns 143,1433]

Scale 1 is ogbn-products' size: a shuffled CSV edge list that gives each undirected edge once, a CSV of nodes with
labels and splits, and the features as .npy. The wide input is a CSV of 20,000 nodes with their features as columns.
Each import is a process of its own, with warm kernels and its input in the page cache. Memory is its peak resident
size, mapped pages included.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import graphmill as gm

# The peak is read from inside: the one that `wait4` reports includes the memory of the process that forked it.
MEASURED = """
import sys
from graphmill.cli.main import main
status = main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""
ROWS, WIDE_NODES = 1 << 22, 20_000


def graphmill(*words: object) -> tuple[dict[str, object], float, float]:
    """The command's JSON, its seconds and its peak MiB."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", MEASURED, *map(str, words), "--json"], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    summary, peak = done.stdout.splitlines()
    return json.loads(summary), seconds, int(peak) / 1024


def write_inputs(folder: Path, scale: float, id_kinds: list[str]) -> None:
    if all((folder / f"nodes-{kind}.csv").exists() for kind in id_kinds):
        return
    folder.mkdir(parents=True, exist_ok=True)
    graphmill("generate", folder / "source", "--scale", scale, "--force")
    graph = gm.open(folder / "source")
    np.save(folder / "features.npy", graph.columns["feat"])
    targets = np.repeat(np.arange(graph.num_nodes, dtype=np.int32), np.diff(graph.edges.offsets))
    once = graph.edges.sources < targets
    pairs = np.stack([graph.edges.sources[once], targets[once]], axis=1)
    np.random.default_rng(0).shuffle(pairs.view(np.int64)[:, 0])
    split = np.zeros(graph.num_nodes, np.int8)
    split[graph.splits["valid"]], split[graph.splits["test"]] = 1, 2
    unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
    for kind in id_kinds:
        ids = pa.array(np.arange(graph.num_nodes)).cast(pa.string())
        if kind == "text":
            ids = pc.binary_join_element_wise("item", pc.utf8_lpad(ids, 8, "0"), "-")
        schema = pa.schema({"src": pa.string(), "dst": pa.string()})
        with pyarrow.csv.CSVWriter(folder / f"edges-{kind}.csv", schema, write_options=unquoted) as writer:
            for start in range(0, len(pairs), ROWS):
                writer.write(pa.table([ids.take(end) for end in pairs[start : start + ROWS].T], schema=schema))
        names = pa.array(["train", "valid", "test"]).take(split)
        nodes = pa.table({"id": ids, "label": graph.columns["label"].codes, "split": names})
        pyarrow.csv.write_csv(nodes, folder / f"nodes-{kind}.csv", unquoted)
    shutil.rmtree(folder / "source")


def measure(folder: Path, kind: str, memory: str | None) -> tuple[object, str]:
    """The store's digest, and a cell of the table."""
    edges = folder / f"edges-{kind}.csv"
    files = "--edges", edges, "--nodes", folder / f"nodes-{kind}.csv", "--features", folder / "features.npy"
    limit = ("--memory", memory) if memory else ()
    summary, seconds, peak = graphmill("import", folder / "store", *files, "--undirected", "--force", *limit)
    shutil.rmtree(folder / "store")
    return summary["digest"], f"{seconds:.1f} s, {peak:,.0f} MiB"


def measure_wide(folder: Path, columns: int, memory: str | None) -> str:
    nodes, edges = folder / f"nodes-{columns}.csv", folder / "edges.csv"
    if not nodes.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        np.savetxt(edges, rng.integers(WIDE_NODES, size=(5 * WIDE_NODES, 2)), "%d", ",")
        cells = {f"x{column}": rng.normal(size=WIDE_NODES).round(3) for column in range(columns)}
        table = pa.table({"id": np.arange(WIDE_NODES), "label": rng.integers(7, size=WIDE_NODES), **cells})
        pyarrow.csv.write_csv(table, nodes)
    limit = ("--memory", memory) if memory else ()
    _, seconds, peak = graphmill("import", folder / "store", "--edges", edges, "--nodes", nodes, "--force", *limit)
    shutil.rmtree(folder / "store")
    return f"{seconds:.1f} s, {peak:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, help="keeps the inputs for later runs (default: a temporary folder)")
    parser.add_argument("--scales", default="0.1,1")
    parser.add_argument("--ids", default="integers,text")
    parser.add_argument("--memory", default="512M")
    parser.add_argument("--columns", default="143,1433")
    args = parser.parse_args()
    scales, id_kinds = sorted(map(float, args.scales.split(","))), args.ids.split(",")
    print(f"| Ids | Largest edge file | `--memory` | {' | '.join(f'Scale {scale:g}' for scale in scales)} |")
    print("|---" * (3 + len(scales)) + "|")
    with tempfile.TemporaryDirectory() as temporary:
        work = args.work or Path(temporary)
        for scale in (0.001, *scales):
            write_inputs(work / str(scale), scale, id_kinds)
        for kind in id_kinds:
            measure(work / "0.001", kind, None)  # compiles the kernels
            digests, size = set(), (work / str(scales[-1]) / f"edges-{kind}.csv").stat().st_size >> 20
            for memory in (None, args.memory):
                stores, cells = zip(*(measure(work / str(scale), kind, memory) for scale in scales), strict=True)
                digests.add(stores)
                print(f"| {kind} | {size:,} MiB | {memory or 'default'} | {' | '.join(cells)} |", flush=True)
            if len(digests) != 1:
                sys.exit("--memory changed the store")
        widths = sorted(map(int, args.columns.split(",")))
        print(f"\n| Nodes | `--memory` | {' | '.join(f'{width:,} columns' for width in widths)} |")
        print("|---" * (2 + len(widths)) + "|")
        for memory in (None, args.memory):
            cells = [measure_wide(work / "wide", width, memory) for width in widths]
            print(f"| {WIDE_NODES:,} | {memory or 'default'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
