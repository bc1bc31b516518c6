"""`graphmill train` on public knowledge graphs, with no flag: its filtered test MRR, its time, and its server's
latency.

    python benchmarks/completion.py DATA [--only fb15k-237 icews14 ...] [--peers PEERS] [--keep DIR]

On GraIL's graphs it trains on one store, and `graphmill eval --store` ranks the other, whose entities are all new. The
simple method is the best of the run's own baselines. With --peers, PyKEEN trains ComplEx on each graph without times or
new entities for as long as graphmill's whole command took, and graphmill ranks the snapshot that validates best.
The server is asked for the top ten of test queries, one at a time over one connection.
"""

import argparse
import http.client
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from kge_peers.driving import command, command_line, prepare, run_peer

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.ranks import Ranks
from graphmill.settings.kge import KgeSettings
from graphmill.sources.triples import open_graph
from graphmill.sources.vocabularies import Vocabularies
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate

GRAPHS = {  # the folder, and the MRR that is wanted
    "fb15k-237": ("kg/fb15k-237", 0.37),
    "wn18rr": ("kg/wn18rr", 0.51),
    "codex-m": ("kg/codex-m", 0.35),
    "umls": ("kg/umls", None),
    "icews14": ("temporal/icews14", 0.42),
    "fb237_v1": ("kg/inductive/fb237_v1", 0.37),
    "wn18rr_v1": ("kg/inductive/wn18rr_v1", 0.69),
}
COLUMNS = "Graph | MRR | Wanted | Hits@1 | Hits@10 | Kept | Simple method | Whole command, s | CPU, s | PyKEEN's MRR"
WITHOUT_DEADLINE = """
import sys
from graphmill.cli.main import main
from graphmill.training.completion import search
search._TRYING = search._REFITTING = float("inf")
sys.exit(main())
"""


def train(store, run, args):
    """Its results, its seconds, and those of the processor."""
    words = command("train", store, "--out", run, "--force")
    words[1:3] = ["-c", WITHOUT_DEADLINE] if args.no_deadline else words[1:3]
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    results = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return results, time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def latencies(run, store, count):
    """The median and the 99th percentile, in ms."""
    graph = open_graph(store, Ranks())
    names, test = Vocabularies.of(graph), graph.split("test")
    test = test[np.random.default_rng(0).integers(len(test), size=count)]
    columns = names.entities.take(test.heads), names.relations.take(test.relations), names.entities.take(test.tails)
    triples = zip(*(column.to_pylist() for column in columns), strict=True)
    seconds = []
    with subprocess.Popen(command("serve", run, "--store", store, "--port", 0), stdout=subprocess.PIPE) as server:
        try:
            address = json.loads(server.stdout.readline())["url"].removeprefix("http://")
            with closing(http.client.HTTPConnection(address)) as connection:
                for at, (head, relation, tail) in enumerate(triples):
                    query = {"relation": relation} | ({"head": head} if at % 2 else {"tail": tail})
                    started = time.perf_counter()
                    connection.request(
                        "POST", "/v1/complete", json.dumps({"triples": [query], "exclude_known": True}).encode()
                    )
                    if not json.loads(connection.getresponse().read()).get("results"):
                        sys.exit(f"the server did not answer {query}")
                    seconds.append(time.perf_counter() - started)
        finally:
            server.terminate()
    return np.percentile(seconds, [50, 99]) * 1000


def pykeen(data, folder, seconds, args):
    graph, python = prepare(data, folder), args.peers / "pykeen" / "bin" / "python"
    job = {"task": "quality", "model": "complex", "threads": args.threads, "cap": seconds}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        count = len(run_peer(python, "run_pykeen.py", graph, folder, Path(scratch), **job)["seconds"])

        def mrr(number, options):
            with np.load(Path(scratch, f"{number}.npz")) as file:
                tables = dict(file)
            model = built_in(KgeSettings(model="complex", dim=tables["entities"].shape[1], reciprocal=True))
            return evaluate(Embeddings.of(model, tables), graph, options)["mrr"]

        return mrr(max(range(count), key=lambda number: mrr(number, EvalOptions("valid", triples=2000))), EvalOptions())


def measure(name, work, args):
    (folder, wanted), run = GRAPHS[name], work / f"{name}-run"
    data, store = args.data / folder, work / name
    command_line("import", store, "--from", data, "--force")
    results, seconds, cpu = train(store, run, args)
    if "inductive" in folder:
        command_line("import", store := work / f"{name}_ind", "--from", f"{data}_ind", "--force")
        results = command_line("eval", run, "--store", store)
    simple, best = max(results["baselines"].items(), key=lambda pair: pair[1]["mrr"])
    cells = [
        name,
        f"{results['mrr']:.3f}",
        f"{wanted or ''}",
        *(f"{results[key]:.3f}" for key in ("hits@1", "hits@10")),
    ]
    cells += [results["model"], f"{simple} {best['mrr']:.3f}", f"{seconds:.0f}", f"{cpu:.0f}"]
    has_peer = args.peers and folder.count("/") == 1 and folder.startswith("kg")
    cells.append(f"{pykeen(data, work / f'{name}-peer', seconds, args):.3f}" if has_peer else "")
    return [*cells, *(f"{ms:.1f}" for ms in latencies(run, store, args.requests))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of PyKEEN")
    parser.add_argument("--requests", type=int, default=1000, help="to the server")
    parser.add_argument("--no-deadline", action="store_true", help="on a busy machine: cut no plan short")
    parser.add_argument("--keep", type=Path, help="a folder for the stores and the runs")
    args = parser.parse_args()
    print(f"| {COLUMNS} | Server p50, ms | p99 |\n{'|---' * 12}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            print(f"| {' | '.join(measure(name, args.keep or Path(scratch), args))} |", flush=True)


if __name__ == "__main__":
    main()
