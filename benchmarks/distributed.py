"""What several ranks gain and cost: speed on two, the memory of a rank on four parts, and the bytes that they exchange.

    python benchmarks/distributed.py [--work DIR] [--scale 1] [--steps 20] [--rounds 3] [--only scaling,memory]
                                     [--triples STORE]

GraphSAGE with the `large` preset on `graphmill generate --like products`. Each rank has one thread. Prints
Markdown. Only `scaling`, `estimate` and `link_scaling` are times, and need a quiet machine with two cores. Linux only.
With `--triples`, `knowledge` gives the bytes that ranks exchange to train that graph, with and without the cache.
`link_scaling` and `link_memory` train `--task link` on the same graph, and run only when they are named.
"""

import argparse
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import graphmill as gm
from graphmill.store.summary import store_bytes

# A rank looks at itself when its last step is done, and before it lets go of anything.
MEASURED = """
import json, re, sys
from graphmill.cli.main import main
from graphmill.kernels.buffers import release_idle
from graphmill.runtime.loop import Loop
from graphmill.support.memory import trim_heap

def measured(loop, run=Loop.run):
    outcome = run(loop)
    data = sum(map(int, re.findall(r"\\.npy\\n(?:.*\\n)*?Rss: +(\\d+)", open("/proc/self/smaps").read()))) << 10
    if features := getattr(loop.trainer.strategy, "_features", None):
        data += features.own.nbytes + features._cache.nbytes
    release_idle(), trim_heap()
    peak, held = (int(size) << 10 for size in re.findall(r"Vm(?:HWM|RSS):\\s+(\\d+)", open("/proc/self/status").read()))
    print(json.dumps({"peak": peak, "data": data, "held": held}), file=sys.__stdout__)
    return outcome

Loop.run = measured
sys.exit(main(sys.argv[1:]))
"""
MIB = 1 << 20
LINKS = "--task", "link"
PAPERS = {"training nodes": 1_207_179, "features": 128}
SEEDS_A_RANK, GRADIENT_BYTES, BYTES_A_SECOND = 256, 4 * 2 * 256 * (128 + 256 + 172), 1e10 / 8


def start(*words: object, program: tuple[str, ...] = ("-m", "graphmill"), **environment: str) -> subprocess.Popen[str]:
    command = [sys.executable, *program, *map(str, words), "--json"]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def finish(process: subprocess.Popen[str]) -> dict:
    """The first JSON object that it printed."""
    printed, notices = process.communicate()
    if process.returncode:
        sys.exit(notices)
    return json.loads(printed.splitlines()[0])


def read_through(folder: Path) -> None:
    """Into the page cache, or a short run would time the disk."""
    for path in folder.rglob("*.npy"):
        with path.open("rb", buffering=0) as file:
            while file.read(MIB):
                pass


class Bench:
    def __init__(self, work: Path, scale: float, steps: int) -> None:
        self.work, self.steps = work, steps
        self.store, self.tiny = self.generated(scale), self.generated(0.001)

    def generated(self, scale: float) -> Path:
        if not (store := self.work / f"products-{scale:g}").exists():
            finish(start("generate", store, "--scale", scale))
        return store

    def parts(self, store: Path, count: int) -> Path:
        if not (out := store.with_name(f"{store.name}-in-{count}")).exists():
            finish(start("partition", store, "--parts", count, "--out", out))
        return out

    def train(self, data: Path, ranks: int, *flags: object, run: str = "run") -> tuple[object, ...]:
        fixed = "--no-eval", "--max-steps", self.steps, "--force", "--threads", ranks
        preset = () if "--task" in flags else ("--preset", "large")
        return "gnn", "train", data, "--out", self.work / run, *preset, *fixed, *flags

    def step_ms(self, data: Path, ranks: int, *flags: object, gloo: str = "") -> float:
        """With an interface for `gloo`, the ranks exchange as those of several machines do."""
        read_through(data)
        return finish(start(*self.train(data, ranks, "--procs", ranks, *flags), GLOO_SOCKET_IFNAME=gloo))["step_ms"]

    def scaling(self, rounds: int) -> None:
        """Two unrelated runs side by side, with no exchange, are the most that the machine allows."""
        ways: dict[str, Callable[[], float]] = {
            "One rank": lambda: self.step_ms(self.store, 1),
            "Two ranks": lambda: self.step_ms(self.store, 2),
            "Two ranks that each hold a part": lambda: self.step_ms(self.parts(self.store, 2), 2),
            "Two ranks on twice the batch": lambda: self.step_ms(self.store, 2, "--batch-size", 2048) / 2,
            "Two unrelated runs": self.unrelated_ms,
        }
        times = [[measure() for measure in ways.values()] for _ in range(rounds)]
        rows = []
        for at, name in enumerate(ways):
            ratios = sorted(one[0] / one[at] for one in times)
            step, spread = statistics.median(one[at] for one in times), ", ".join(f"{r:.2f}" for r in ratios)
            rows.append(
                [name, f"{step:.0f}", f"{statistics.median(ratios):.2f}x", spread]
                if at
                else [name, f"{step:.0f}", "", ""]
            )
        table(["One thread a rank", "ms for 1,024 seeds", "Against one rank", "In each round"], rows)

    def link_scaling(self, rounds: int) -> None:
        networks = {
            "`--preset large`: three layers of 256": ("--preset", "large"),
            "The default for links: two layers of 128": ("--max-steps", 5 * self.steps),
        }
        parts, rows = self.parts(self.store, 2), []
        ways = (self.store, 1, ""), (self.store, 2, ""), (parts, 2, ""), (parts, 2, "lo")
        for name, flags in networks.items():
            times = [[self.step_ms(*way, *LINKS, *flags, gloo=gloo) for *way, gloo in ways] for _ in range(rounds)]
            gains = [statistics.median(one[0] / one[at] for one in times) for at in (1, 2, 3)]
            rows.append(
                [name, f"{statistics.median(one[0] for one in times):.0f}", *(f"{gain:.2f}x" for gain in gains)]
            )
        on_parts = "Two ranks that each hold a part", "The same through Gloo"
        table(["The network", "One rank, ms for 1,024 links", "Two ranks", *on_parts], rows)

    def unrelated_ms(self) -> float:
        read_through(self.store)
        both = [start(*self.train(self.store, 1, run=run)) for run in ("run", "beside")]
        return statistics.mean(finish(one)["step_ms"] for one in both) / 2

    def largest_rank(self, data: Path, ranks: int, *flags: object) -> dict[str, int]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        started = [
            start(*self.train(data, 1, *flags), program=("-c", MEASURED), RANK=str(rank), **meeting)
            for rank in range(ranks)
        ]
        found = [finish(process) for process in started]
        return {key: max(rank[key] for rank in found) for key in found[0]}

    def memory(self, *task: object) -> None:
        """The program's size is that of the same job on a graph of 2,449 nodes with a tiny model."""
        found = []
        for ranks in 1, 4:
            store, tiny = (self.parts(one, ranks) if ranks > 1 else one for one in (self.store, self.tiny))
            program = self.largest_rank(tiny, ranks, *task, "--fanout", "1,1", "--hidden", 8)
            sizes = self.largest_rank(store, ranks, *task)
            data = sizes["held"] - program["held"] if task else sizes["data"]  # Links make much of the edges anew.
            found.append([data, sizes["peak"] - program["peak"], sizes["peak"]])
        names = (
            "Held after the last step, less the program's" if task else "What is resident of the graph, with the cache",
            "Peak, less the program's",
            "Peak, with Python and PyTorch",
        )
        size = store_bytes(self.store)
        shares = "Of one process's", f"Of the store's {size / MIB:,.0f}"
        table(
            ["MiB", "One process", "The largest of 4 ranks on parts", *shares],
            [
                [name, f"{whole / MIB:,.0f}", f"{part / MIB:,.0f}", f"{part / whole:.0%}", f"{part / size:.0%}"]
                for name, whole, part in zip(names, *found, strict=True)
            ],
        )

    def traffic(self) -> None:
        parts, rows = self.parts(self.store, 4), []
        for name, flags in ("`--cache 0`", ["--cache", 0]), ("The default cache", []):
            result = finish(start(*self.train(parts, 4, "--procs", 4, *flags)))
            rows.append([name, f"{result['fetched_bytes_per_step'] / MIB:.0f}", f"{result['cache_hit_rate'] or 0:.0%}"])
        crossing = finish(start("info", parts))["remote_share"]
        table(
            [
                f"4 ranks on parts, with {crossing:.0%} of the edges crossing",
                "MiB fetched in a step, by all",
                "Found in the cache",
            ],
            rows,
        )

    def knowledge(self, store: Path) -> None:
        """ComplEx with 256 floats an entity. Each rank has a chunk of 256 examples, or on 2 ranks two."""
        flags = "--dim", 256, "--batch-size", 1024, "--chunk-size", 256, "--negatives", 256, "--max-steps", 500
        parts, rows = self.work / f"{store.name}-in-4", []
        finish(start("partition", store, "--parts", 4, "--out", parts, "--force"))
        for name, data, ranks in ("2 ranks", store, 2), ("4 ranks", store, 4), ("4 ranks on parts", parts, 4):
            for cache, more in ("none", ["--cache", 0]), ("default", []):
                run = "--out", self.work / "kge", "--force", "--no-eval", "--procs", ranks, "--threads", ranks
                result = finish(start("kge", "train", data, "--model", "complex", *run, *flags, *more))
                shares = (f"{result[key] or 0:.0%}" for key in ("cache_hit_rate", "overlapped_share"))
                rows.append([name, cache, f"{result['exchanged_bytes_per_step'] / MIB:.2f}", *shares])
        table(["ComplEx", "Cache", "MiB exchanged in a step", "Found in the cache", "Sent while computing"], rows)

    def estimate(self) -> None:
        """An epoch of papers100M, not measured: docs/benchmarks.md has the assumptions."""
        graph = gm.open(self.store)
        batches = gm.batches(graph.splits["train"], SEEDS_A_RANK, shuffle=True).sample_neighbors(graph, [10, 10, 10])
        rows = next(iter(batches)).blocks[0].num_src
        wider = PAPERS["features"] / graph.columns["feat"].shape[1]
        step = self.step_ms(self.parts(self.store, 2), 2, "--batch-size", 2 * SEEDS_A_RANK, gloo="lo") / 1e3
        lines = []
        for ranks in 8, 64:
            steps = math.ceil(PAPERS["training nodes"] / (SEEDS_A_RANK * ranks))
            sent = (ranks - 1) / ranks * (rows * (4 + 4 * PAPERS["features"]) + 2 * GRADIENT_BYTES)
            compute, wire = steps * step * wider, steps * sent / BYTES_A_SECOND
            lines.append(
                [ranks, steps, f"{sent / 1e6:.0f}", *(f"{part:.0f}" for part in (compute, wire, compute + wire))]
            )
        print(f"An estimate for papers100M, from a measured step of {1e3 * step:.0f} ms and {rows:,} rows a rank:\n")
        table(["Ranks", "Steps", "MB to a rank in a step", "Computing, s", "Network, s", "An epoch, s"], lines)


def table(header: list[str], rows: list[list]) -> None:
    for cells in header, ["---"] * len(header), *rows:
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, help="keeps the graph and its parts for the next time")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="scaling,memory,traffic,estimate,knowledge")
    parser.add_argument("--triples", type=Path, metavar="STORE", help="a knowledge graph, such as FB15k-237")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := args.work or Path(scratch)).mkdir(parents=True, exist_ok=True)
        bench = Bench(work, args.scale, args.steps)
        task = LINKS * ("link" in args.only)
        finish(start(*bench.train(bench.parts(bench.tiny, 2), 2, *task, "--procs", 2)))  # Compiles the kernels.
        parts = {
            "scaling": lambda: bench.scaling(args.rounds),
            "memory": bench.memory,
            "traffic": bench.traffic,
            "estimate": bench.estimate,
            "link_scaling": lambda: bench.link_scaling(args.rounds),
            "link_memory": lambda: bench.memory(*LINKS),
            "knowledge": lambda: args.triples and bench.knowledge(args.triples),
        }
        for name in args.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
