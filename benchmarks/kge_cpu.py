"""Knowledge-graph embeddings on the CPU: graphmill beside DGL-KE, PyTorch-BigGraph and PyKEEN, in one run.

    python benchmarks/kge_cpu.py --data FB15K_237 --peers DIR [--lines complex rotate ranking] [--only dglke pbg]
    python benchmarks/kge_cpu.py --data FB15K_237 --peers DIR --lines quality [--cap 45]

DIR holds the environments `dglke`, `pbg` and `pykeen`; docs/benchmarks.md says how to make them. Training has 400
floats an entity, batches of 1000, 200 negatives, the logistic loss and no regulariser. Each measurement is a process
of its own. After the first round, only graphmill and each line's fastest peer run again; a figure is the median.
graphmill runs in its default precision and in float32.

`quality` is the wall-clock time from files to a filtered validation MRR, on the sample that `kge train` validates on.
graphmill runs `import` and then `kge train` with no settings, from a full kernel cache; its trial runs and validation
count. A peer's clock starts at its launch. It is given numbered triples and a recipe, and is validated afterwards, for
free. Linux only.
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

from graphmill.kernels.cpu.strips import INSTRUCTION_SET
from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.run_folder import LOG
from graphmill.settings.kge import KgeSettings
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleQueries, unseen_sample

PEERS = {"dglke": "DGL-KE", "pbg": "PyTorch-BigGraph", "pykeen": "PyKEEN"}
LINES = {
    "complex": "ComplEx, triples a second",
    "distmult": "DistMult, triples a second",
    "transe_l2": "TransE (L2), triples a second",
    "rotate": "RotatE, triples a second",
    "ranking": "filtered test ranking, ComplEx, s",
}
OURS = [("graphmill", None), ("graphmill", "fp32")]
FLAGS = {"graphmill, with no settings": [], "graphmill, `--epochs 20`, so without trial runs": ["--epochs", 20]}
VALID_TRIPLES = 5000  # as `kge train` takes by default


class Bench:
    def __init__(self, args):
        self.args, self.folder = args, args.work.resolve() / args.data.resolve().name
        self.graph = prepare(args.data, self.folder)
        self.ranked = {}  # by precision, a folder with a run to rank

    def scratch(self):
        return tempfile.TemporaryDirectory(dir=self.folder)

    def peer(self, name, scratch, **job):
        job |= {"threads": self.args.threads, "effort": self.args.effort, "cap": self.args.cap}
        return run_peer(
            self.args.peers / name / "bin/python", f"run_{name}.py", self.graph, self.folder, scratch, **job
        )

    def train(self, run, model, steps, precision):
        flags = *training_flags(model, steps), *(["--precision", precision] if precision else [])
        return command_line("kge", "train", self.folder / "store", "--out", run, *flags, "--threads", self.args.threads)

    def ours(self, run, task, model, precision):
        if task == "train":
            steps = max(1, round(self.args.effort * (300 if model == "rotate" else 800)))
            return {"triples_per_second": self.train(run, model, steps, precision)["triples_per_second"]}
        if first := precision not in self.ranked:
            self.ranked[precision] = self.scratch()
        words = "kge", "eval", self.ranked[precision].name, "--threads", self.args.threads
        if first:
            self.train(self.ranked[precision].name, model, 1, precision)
            command_line(*words, "--triples", 2000)  # A first use compiles the kernels.
        return {"seconds": command_line(*words)["eval_seconds"], "share": 1}

    def measure(self, contender, line):
        (name, variant), job = contender, {"task": "train", "model": line}
        job = {"task": "rank", "model": "complex"} if line == "ranking" else job
        with self.scratch() as scratch:
            if contender in OURS:
                result = self.ours(scratch, precision=variant, **job)
            else:
                result = self.peer(name, scratch, variant=variant, **job)
        print(line, name, variant or "", result, file=sys.stderr, flush=True)
        return result


def contenders(line, peers):
    ways = {"pbg": [] if line == "rotate" else [None] if line == "ranking" else ["both ends", "tails"]}
    return [*OURS, *((peer, variant) for peer in peers for variant in ways.get(peer, [None]))]


def speed(results):
    """Higher is faster."""
    return statistics.median(result.get("triples_per_second") or 1 / result["seconds"] for result in results)


def time_line(bench, line):
    """Its row of the table."""
    results = {contender: [bench.measure(contender, line)] for contender in contenders(line, bench.args.only)}
    fastest = max(results.keys() - {*OURS}, key=lambda contender: speed(results[contender]), default=None)
    for contender in [*OURS, *filter(None, [fastest])] * (bench.args.rounds - 1):
        results[contender].append(bench.measure(contender, line))

    def cell(column):
        if not (best := max((results[key] for key in results if column in (key, key[0])), key=speed, default=None)):
            return ""
        if line != "ranking":
            return f"{speed(best):,.0f}"
        return f"{1 / speed(best):.3g}" + (f" (from {best[0]['share']:.1%})" if best[0]["share"] < 1 else "")

    peers = [speed(results[key]) for key in results if key not in OURS]
    ratios = [f"{speed(results[one]) / max(peers):.1f}x" if peers else "" for one in OURS]
    return f"| {' | '.join([LINES[line], *map(cell, [*OURS, *PEERS]), *ratios])} |"


def our_progress(bench, *flags):
    """(seconds, validation MRR) of each round. The run is stopped once it is good enough, or out of time."""
    args, progress = bench.args, []
    with bench.scratch() as scratch:
        store, run, threads = Path(scratch, "store"), Path(scratch, "run"), ("--threads", args.threads)
        warm = "--out", Path(scratch, "warm"), "--max-steps", 60
        command_line("kge", "train", bench.folder / "store", *warm, *threads)  # It fills the kernel cache.
        started, log = time.perf_counter(), run / LOG
        command_line("import", store, "--from", args.data)
        words = command("kge", "train", store, "--out", run, *flags, *threads)
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None and not (progress and time.perf_counter() - started > args.cap):
                time.sleep(0.05)
                whole = log.read_text().split("\n")[len(progress) : -1] if log.exists() else []
                progress += [(time.perf_counter() - started, json.loads(line)["valid_mrr"]) for line in whole]
                if any(mrr >= max(args.targets) for _, mrr in progress):
                    break
            job.terminate()
    return "complex", progress or sys.exit("graphmill's training ended before its first validation.")


def peer_progress(bench, peer, **job):
    """The same from a peer's snapshots, which graphmill ranks: kge_agreement.py shows that it ranks as others do."""
    triples, _ = unseen_sample(bench.graph, "valid", max(1, round(VALID_TRIPLES * bench.args.effort)), 0)
    ranking, progress = TripleQueries(bench.graph, triples, True, None, with_test=False), []  # as for graphmill's log
    with bench.scratch() as scratch:
        result = bench.peer(peer, scratch, task="quality", model="complex", **job)
        for number, seconds in enumerate(result["seconds"]):
            with np.load(Path(scratch, f"{number}.npz")) as file:
                tables = dict(file)
            model = built_in(KgeSettings(model=result["model"], dim=tables["entities"].shape[1], reciprocal=True))
            progress.append((seconds, rank_metrics(ranking.ranks(Embeddings.of(model, tables)))["mrr"]))
            if progress[-1][1] >= max(bench.args.targets):
                break
    return result["model"], progress


def report_quality(bench):
    targets, rows = bench.args.targets, []
    for name in *FLAGS, *bench.args.only:
        model, progress = our_progress(bench, *FLAGS[name]) if name in FLAGS else peer_progress(bench, name)
        print("quality", name, [(round(at, 1), round(mrr, 4)) for at, mrr in progress], file=sys.stderr, flush=True)
        never = f"not in {progress[-1][0]:.0f}"
        reached = [next((f"{at:.0f}" for at, mrr in progress if mrr >= target), never) for target in targets]
        at, mrr = max(progress, key=lambda point: point[1])
        model = LINES[model][0].partition(",")[0]
        rows.append([PEERS.get(name, name), model, *reached, f"{mrr:.3f}, after {at:.0f} s"])
    header = ["From files", "Model", *(f"To a validation MRR of {target:.2f}, s" for target in targets), "Best MRR"]
    print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n")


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
    parser.add_argument("--cap", type=float, default=45, help="for quality: the seconds that each one has")
    parser.add_argument("--targets", type=float, nargs="+", default=[0.2, 0.25, 0.3], help="for quality: the MRRs")
    bench = Bench(parser.parse_args())
    if lines := [line for line in bench.args.lines if line in LINES]:
        ours = f"graphmill ({INSTRUCTION_SET}) | In fp32"
        print(f"| | {ours} | {' | '.join(PEERS.values())} | Against the fastest peer | In fp32 |")
        print(f"{'|---' * 8}|")
    for line in lines:
        print(time_line(bench, line), flush=True)
    if "quality" in bench.args.lines:
        report_quality(bench)


if __name__ == "__main__":
    main()
