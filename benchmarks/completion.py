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
from functools import partial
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

GRAPHS = {  # and their folders
    "fb15k-237": "kg/fb15k-237",
    "wn18rr": "kg/wn18rr",
    "codex-m": "kg/codex-m",
    "umls": "kg/umls",
    "icews14": "temporal/icews14",
    "fb237_v1": "kg/inductive/fb237_v1",
    "wn18rr_v1": "kg/inductive/wn18rr_v1",
}
COLUMNS = "Graph | MRR | Hits@1 | Hits@10 | Kept | Simple method | Whole command, s | CPU, s | PyKEEN's MRR"


def train(store, run):
    """Its results, its seconds, and those of the processor."""
    words = command("train", store, "--out", run, "--force")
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
    run, store, data = work / f"{name}-run", work / name, args.data / GRAPHS[name]
    command_line("import", store, "--from", data, "--force")
    results, seconds, cpu = train(store, run)
    if "inductive" in GRAPHS[name]:
        command_line("import", store := work / f"{name}_ind", "--from", f"{data}_ind", "--force")
        results = command_line("eval", run, "--store", store)
    return results | {"seconds": seconds, "cpu": cpu, "latencies": [*latencies(run, store, args.requests)]}


def remembered(path, find):
    if not path.exists():
        path.write_text(json.dumps(find()))
    return json.loads(path.read_text())


def row(name, work, args):
    folder, peer = GRAPHS[name], ""
    ours = remembered(work / f"{name}.json", partial(measure, name, work, args))
    if args.peers and Path(folder).parent.name == "kg":
        job = partial(pykeen, args.data / folder, work / f"{name}-peer", ours["seconds"], args)
        peer = f"{remembered(work / f'{name}-pykeen.json', job):.3f}"
    simple, best = max(ours["baselines"].items(), key=lambda pair: pair[1]["mrr"])
    quality = f"{ours['mrr']:.3f} | {ours['hits@1']:.3f} | {ours['hits@10']:.3f} | {ours['model']}"
    times = f"{ours['seconds']:.0f} | {ours['cpu']:.0f} | {peer} | " + "{:.1f} | {:.1f}".format(*ours["latencies"])
    return f"| {name} | {quality} | {simple} {best['mrr']:.3f} | {times} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--peers", type=Path, help="the folder of the peers' environments")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of PyKEEN")
    parser.add_argument("--requests", type=int, default=1000, help="to the server")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the runs and their figures, from which a later call goes on"
    )
    args = parser.parse_args()
    print(f"| {COLUMNS} | Server p50, ms | p99 |\n{'|---' * 11}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            print(row(name, args.keep or Path(scratch), args), flush=True)


if __name__ == "__main__":
    main()
