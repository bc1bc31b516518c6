"""What several ranks gain and cost: speed on two, the memory of a rank on four parts, and the bytes that they exchange.

    python benchmarks/distributed.py [--work DIR] [--scale 1] [--steps 20] [--rounds 3] [--only scaling,memory]
                                     [--triples STORE]

GraphSAGE with the `large` preset on `graphmill generate --like products`. Each rank has one thread. Prints one JSON
object. Only `scaling` and `estimate` are times, and need a quiet machine with two cores. Linux only. With
`--triples`, `knowledge` gives the bytes that ranks exchange to train that graph, with and without the cache.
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
from pathlib import Path

import graphmill as gm

# A rank looks at itself when its last step is done, and before it lets go of anything.
MEASURED = """
import json, re, sys
from graphmill.cli.main import main
from graphmill.runtime.loop import Loop

def measured(loop, run=Loop.run):
    outcome = run(loop)
    data = sum(map(int, re.findall(r"\\.npy\\n(?:.*\\n)*?Rss: +(\\d+)", open("/proc/self/smaps").read()))) << 10
    if features := getattr(loop.task.task, "_features", None):
        data += features.own.nbytes + features._cache.nbytes
    peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    print(json.dumps({"peak": peak, "data": data}), file=sys.__stdout__)
    return outcome

Loop.run = measured
sys.exit(main(sys.argv[1:]))
"""
MIB = 1 << 20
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
        fixed = "--preset", "large", "--no-eval", "--max-steps", self.steps, "--force", "--threads", ranks
        return "gnn", "train", data, "--out", self.work / run, *fixed, *flags

    def step_ms(self, data: Path, ranks: int, *flags: object) -> float:
        return finish(start(*self.train(data, ranks, "--procs", ranks, *flags)))["step_ms"]

    def scaling(self, rounds: int) -> dict:
        """`two_unrelated` is the most that the machine allows: two one-rank runs side by side, with no exchange.
        `two_on_twice_the_batch` is weak scaling. Each time is for 1,024 seeds."""
        names = "one", "two", "two_on_parts", "two_on_twice_the_batch", "two_unrelated"
        times: dict[str, list[float]] = {name: [] for name in names}
        for _ in range(rounds):
            times["one"].append(self.step_ms(self.store, 1))
            times["two"].append(self.step_ms(self.store, 2))
            times["two_on_parts"].append(self.step_ms(self.parts(self.store, 2), 2))
            times["two_on_twice_the_batch"].append(self.step_ms(self.store, 2, "--batch-size", 2048) / 2)
            both = [start(*self.train(self.store, 1, run=run)) for run in ("run", "beside")]
            times["two_unrelated"].append(statistics.mean(finish(one)["step_ms"] for one in both) / 2)
        ratios = {
            name: [one / other for one, other in zip(times["one"], own, strict=True)] for name, own in times.items()
        }
        return {
            name: {
                "step_ms": statistics.median(times[name]),
                "speedup": statistics.median(ratios[name]),
                "rounds": ratios[name],
            }
            for name in times
        }

    def largest_rank(self, data: Path, ranks: int, *flags: object) -> dict[str, int]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        started = [
            start(*self.train(data, 1, *flags), program=("-c", MEASURED), RANK=str(rank), **meeting)
            for rank in range(ranks)
        ]
        found = [finish(process) for process in started]
        return {key: max(rank[key] for rank in found) for key in ("peak", "data")}

    def memory(self) -> dict:
        """`data` is what is resident of the graph, cache included. `peak` is the whole process at its largest, and
        `peak_less_program` is that without the peak of the same job on a graph of 2,449 nodes with a tiny model."""
        found = {}
        for name, ranks in ("whole", 1), ("a_rank_of_four", 4):
            store, tiny = (self.parts(one, ranks) if ranks > 1 else one for one in (self.store, self.tiny))
            program = self.largest_rank(tiny, ranks, "--fanout", "1,1", "--hidden", 8)["peak"]
            sizes = self.largest_rank(store, ranks)
            found[name] = {
                key: size / MIB for key, size in (sizes | {"peak_less_program": sizes["peak"] - program}).items()
            }
        shares = {key: found["a_rank_of_four"][key] / whole for key, whole in found["whole"].items()}
        return {"store_mib": finish(start("info", self.store))["bytes"] / MIB, "mib": found, "share": shares}

    def traffic(self) -> dict:
        parts, found = self.parts(self.store, 4), {}
        for name, flags in ("no_cache", ["--cache", 0]), ("default_cache", []):
            result = finish(start(*self.train(parts, 4, "--procs", 4, *flags)))
            found[name] = {"mib_a_step": result["fetched_bytes_per_step"] / MIB, "hit_rate": result["cache_hit_rate"]}
        return found | {"edges_crossing": finish(start("info", parts))["remote_share"]}

    def knowledge(self, store: Path) -> dict:
        """ComplEx with 256 floats an entity. Each rank has a chunk of 256 examples, or on 2 ranks two."""
        flags = "--dim", 256, "--batch-size", 1024, "--chunk-size", 256, "--negatives", 256, "--max-steps", 500
        parts, found = self.work / f"{store.name}-in-4", {}
        finish(start("partition", store, "--parts", 4, "--out", parts, "--force"))
        for name, data, ranks in ("store_2", store, 2), ("store_4", store, 4), ("parts_4", parts, 4):
            for cache, more in ("no_cache", ["--cache", 0]), ("default_cache", []), ("every_row", ["--cache", "1T"]):
                run = "--out", self.work / "kge", "--force", "--no-eval", "--procs", ranks, "--threads", ranks
                result = finish(start("kge", "train", data, "--model", "complex", *run, *flags, *more))
                found[f"{name}_{cache}"] = {
                    "mib_a_step": result["exchanged_bytes_per_step"] / MIB,
                    **{key: result[key] for key in ("overlapped_share", "cache_hit_rate", "loss")},
                }
        return found

    def estimate(self) -> dict:
        """An epoch of papers100M, not measured: docs/distributed.md has the assumptions."""
        graph = gm.open(self.store)
        batches = gm.batches(graph.splits["train"], SEEDS_A_RANK, shuffle=True).sample_neighbors(graph, [10, 10, 10])
        rows = next(iter(batches)).blocks[0].num_src
        wider = PAPERS["features"] / graph.columns["feat"].shape[1]
        step = self.step_ms(self.parts(self.store, 2), 2, "--batch-size", 2 * SEEDS_A_RANK) / 1e3
        found = {"measured_step_ms": 1e3 * step, "measured_rows_a_rank": rows}
        for ranks in 8, 64:
            steps = math.ceil(PAPERS["training nodes"] / (SEEDS_A_RANK * ranks))
            sent = (ranks - 1) / ranks * (rows * (4 + 4 * PAPERS["features"]) + 2 * GRADIENT_BYTES)
            compute, wire = steps * step * wider, steps * sent / BYTES_A_SECOND
            found[f"{ranks}_ranks"] = {
                "steps": steps,
                "compute_s": compute,
                "network_s": wire,
                "epoch_s": compute + wire,
            }
        return found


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
        finish(start(*bench.train(bench.parts(bench.tiny, 2), 2, "--procs", 2)))  # Compiles the kernels.
        parts = {
            "scaling": lambda: bench.scaling(args.rounds),
            "memory": bench.memory,
            "traffic": bench.traffic,
            "estimate": bench.estimate,
            "knowledge": lambda: args.triples and bench.knowledge(args.triples),
        }
        print(json.dumps({name: parts[name]() for name in args.only.split(",")}, indent=1))


if __name__ == "__main__":
    main()
