"""Knowledge-graph embeddings on the CPU: graphmill beside DGL-KE, PyTorch-BigGraph and PyKEEN, in one run.

    python benchmarks/kge_cpu.py --data FB15K_237 --peers DIR [--lines complex rotate ranking] [--only dglke pbg]
    python benchmarks/kge_cpu.py --data FB15K_237 --peers DIR --lines quality [--cap 90]

DIR holds the environments `dglke`, `pbg` and `pykeen`; docs/benchmarks.md says how to make them. Training has 400
floats an entity, batches of 1000, 200 negatives, the logistic loss and no regulariser. Each measurement is a process
of its own. After the first round, only graphmill and each line's fastest peer run again; a figure is the median.

`quality` is the training time until ComplEx has a filtered validation MRR of 0.30, each with a recipe of its own.
Reading, validating and saving count for nobody. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from kge_peers.driving import command, command_line, prepare, run_peer, training_flags
from kge_peers.workload import FLOATS

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ComplEx
from graphmill.runtime.run_folder import LOG, RunFolder
from graphmill.settings.kge import KgeSettings
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleQueries, unseen_sample

PEERS = {"dglke": "DGL-KE", "pbg": "PyTorch-BigGraph", "pykeen": "PyKEEN"}
LINES = {  # title, the least ratio wanted
    "complex": ("ComplEx, triples a second", 4),
    "distmult": ("DistMult, triples a second", 4),
    "transe_l2": ("TransE (L2), triples a second", 4),
    "rotate": ("RotatE, triples a second", 80),
    "ranking": ("filtered test ranking, ComplEx, s", 4),
}
OURS = ("graphmill", None)


class Bench:
    def __init__(self, args):
        self.args, self.folder = args, args.work.resolve() / args.data.resolve().name
        self.graph = prepare(args.data, self.folder)

    def scratch(self):
        return tempfile.TemporaryDirectory(dir=self.folder)

    def peer(self, name, scratch, **job):
        job |= {"threads": self.args.threads, "effort": self.args.effort, "cap": self.args.cap}
        return run_peer(
            self.args.peers / name / "bin/python", f"run_{name}.py", self.graph, self.folder, scratch, **job
        )

    def ours(self, run, task, model):
        steps = 1 if task == "rank" else max(1, round(self.args.effort * (300 if model == "rotate" else 1000)))
        threads = "--threads", self.args.threads
        result = command_line(
            "kge", "train", self.folder / "store", "--out", run, *training_flags(model, steps), *threads
        )
        if task == "train":
            return {"triples_per_second": result["triples_per_second"]}
        command_line("kge", "eval", run, "--triples", 10, *threads)  # A first use compiles the kernels.
        return {"seconds": command_line("kge", "eval", run, *threads)["eval_seconds"], "share": 1}

    def measure(self, contender, line):
        (name, variant), job = contender, {"task": "train", "model": line}
        job = {"task": "rank", "model": "complex"} if line == "ranking" else job
        with self.scratch() as scratch:
            result = (
                self.ours(scratch, **job) if contender == OURS else self.peer(name, scratch, variant=variant, **job)
            )
        print(line, name, variant or "", result, file=sys.stderr, flush=True)
        return result


def contenders(line, peers):
    ways = {"pbg": [] if line == "rotate" else [None] if line == "ranking" else ["both ends", "tails"]}
    return [OURS, *((peer, variant) for peer in peers for variant in ways.get(peer, [None]))]


def speed(results):
    """Higher is faster."""
    return statistics.median(result.get("triples_per_second") or 1 / result["seconds"] for result in results)


def time_line(bench, line):
    """Its row of the table."""
    results = {contender: [bench.measure(contender, line)] for contender in contenders(line, bench.args.only)}
    fastest = max(results.keys() - {OURS}, key=lambda contender: speed(results[contender]), default=None)
    for contender in [OURS, *filter(None, [fastest])] * (bench.args.rounds - 1):
        results[contender].append(bench.measure(contender, line))

    def cell(name):
        if not (best := max((results[key] for key in results if key[0] == name), key=speed, default=None)):
            return ""
        if line != "ranking":
            return f"{speed(best):,.0f}"
        return f"{1 / speed(best):.3g}" + (f" (from {best[0]['share']:.1%})" if best[0]["share"] < 1 else "")

    title, wanted = LINES[line]
    peers = [speed(results[key]) for key in results if key != OURS]
    ratio = f"{speed(results[OURS]) / max(peers):.1f}x" if peers else ""
    return f"| {title} | {' | '.join(map(cell, ['graphmill', *PEERS]))} | {ratio} | {wanted}x |"


def our_progress(bench):
    """(training seconds, validation MRR) of each round. The run is stopped once it is good enough, or out of time."""
    args = bench.args
    with bench.scratch() as run:
        words = "kge", "train", bench.folder / "store", "--out", run, "--preset", args.preset, "--model", "complex"
        words += "--valid-triples", len(bench.graph.split("valid"))  # all of them, as for the peers
        log, began = Path(run, LOG), None

        def rounds():
            return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []

        with subprocess.Popen(command(*words, "--threads", args.threads), stdout=subprocess.DEVNULL) as training:
            while training.poll() is None and not any(line["valid_mrr"] >= args.target for line in rounds()):
                began = began or (log.exists() and time.perf_counter())
                if began and time.perf_counter() - began > 2 * args.cap:  # This clock counts validation too.
                    break
                time.sleep(0.5)
            training.terminate()
        if not rounds():
            sys.exit("graphmill's training ended before its first validation.")
        position = RunFolder(Path(run)).read_checkpoint().position
        return [(position.step_seconds * line["step"] / position.step, line["valid_mrr"]) for line in rounds()]


def peer_progress(bench, peer):
    """The same from a peer's snapshots, which graphmill ranks: kge_agreement.py shows that it ranks as others do."""
    model, progress = ComplEx(KgeSettings(model="complex", dim=FLOATS, reciprocal=True)), []
    triples, _ = unseen_sample(
        bench.graph, "valid", max(1, round(len(bench.graph.split("valid")) * bench.args.effort)), 0
    )
    ranking = TripleQueries(bench.graph, triples, True, None, with_test=False)  # the filter of graphmill's log
    with bench.scratch() as scratch:
        for number, seconds in enumerate(bench.peer(peer, scratch, task="quality", model="complex")["seconds"]):
            with np.load(Path(scratch, f"{number}.npz")) as tables:
                progress.append((seconds, rank_metrics(ranking.ranks(Embeddings.of(model, dict(tables))))["mrr"]))
            if progress[-1][1] >= bench.args.target:
                break
    return progress


def report_quality(bench):
    target, rows = bench.args.target, []
    for name in "graphmill", *bench.args.only:
        progress = our_progress(bench) if name == "graphmill" else peer_progress(bench, name)
        print("quality", name, [(round(at, 1), round(mrr, 4)) for at, mrr in progress], file=sys.stderr, flush=True)
        reached = next((f"{at:.1f}" for at, mrr in progress if mrr >= target), f"not in {progress[-1][0]:.0f}")
        at, mrr = max(progress, key=lambda point: point[1])
        rows.append(f"| {PEERS.get(name, name)} | {reached} | {mrr:.3f}, after {at:.0f} s |")
    print(f"\n| ComplEx | Training to a validation MRR of {target:.2f}, s | Best MRR |\n|---|---|---|", *rows, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of training, validation and test triples")
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    parser.add_argument("--lines", nargs="+", choices=[*LINES, "quality"], default=list(LINES))
    parser.add_argument("--only", nargs="*", choices=PEERS, default=list(PEERS), help="the peers to run")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--effort", type=float, default=1.0, help="scales the timed windows and the ranked shares")
    parser.add_argument("--cap", type=float, default=90, help="for quality: the seconds that a peer trains")
    parser.add_argument("--target", type=float, default=0.30, help="for quality: the MRR")
    parser.add_argument("--preset", default="fb15k-237", help="for quality: graphmill's")
    bench = Bench(parser.parse_args())
    if lines := [line for line in bench.args.lines if line in LINES]:
        print(f"| | graphmill | {' | '.join(PEERS.values())} | Against the fastest peer | Wanted |\n{'|---' * 7}|")
    for line in lines:
        print(time_line(bench, line), flush=True)
    if "quality" in bench.args.lines:
        report_quality(bench)


if __name__ == "__main__":
    main()
