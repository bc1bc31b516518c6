"""Continuous training: what it gains, and that its costs follow the slice and not the graph. Linux only.

    python benchmarks/stream.py [--data SHARED/data] [--only icews,pubmed,scale,memory,latency] [--work DIR]

Every trainer is the installed command, in a process of its own. `icews` and `pubmed` need --data.
"""

import argparse
import gzip
import json
import shutil
import subprocess
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path
from statistics import median

import numpy as np
import yaml
from kge_peers.driving import command, command_line

import graphmill as gm

KGE = {"class": "kge", "model": "distmult", "dim": 200}


def label(number):
    return f"{datetime(2026, 1, 1) + timedelta(hours=number):%Y%m%d/%H%M}"


def configure(folder, data, executor, **keys):
    values = {"out": "published", "interval": "1h", "data": {"path": "slices", "settle": 0} | data}
    (folder / "slices").mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(values | {"executor": ["evaluate", executor]} | keys))
    return folder / "config.yaml"


def put(folder, number, columns, name="part.tsv"):
    path = folder / "slices" / label(number) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in zip(*columns, strict=True)))
    return path.parent


def random_triples(rng, rows, first, stop):
    return rng.integers(first, stop, rows), rng.integers(0, 50, rows), rng.integers(first, stop, rows)


def mean_metric(slices, name):
    scored = [entry for entry in slices if name in entry["metrics"]]
    return np.average([entry["metrics"][name] for entry in scored], weights=[entry["examples"] for entry in scored])


def icews(folder, args):
    """Both models learn January to October as their first slice. One then learns each day after it has ranked it."""
    parts = (args.data / f"temporal/icews14/{name}.tsv.gz" for name in ("train", "valid", "test"))
    (folder / "events.tsv").write_bytes(b"".join(gzip.decompress(path.read_bytes()) for path in parts))
    data, days = {"path": "events.tsv", "start": 20141101, "history": "earlier"}, {}
    for out, changes in ("frozen", {"first_epochs": 10, "epochs": 0}), ("stream", {}):
        days[out] = command_line("stream", configure(folder, data, KGE | changes, out=out, interval="1d"))["slices"][1:]
    print("| ICEWS14, raw MRR | Frozen | Stream | Gain |\n|---|---|---|---|")
    for name, prefix in ("November", "201411"), ("December", "201412"), ("Both", "2014"):
        frozen, stream = (
            mean_metric([d for d in own if d["label"].startswith(prefix)], "mrr") for own in days.values()
        )
        print(f"| {name} | {frozen:.3f} | {stream:.3f} | {stream / frozen - 1:.1%} |")


def pubmed(folder, args):
    graph = args.data / "graphs/pubmed"
    data = {"path": str(args.data / "temporal/pubmed/edges.csv.gz"), "kind": "edges", "undirected": True}
    data |= {"nodes": str(graph / "nodes.csv.gz"), "features": str(graph / "features.npz")}
    years = command_line("stream", configure(folder, data, "gnn", interval="1y"))["slices"]
    print(
        f"Pubmed, {years[0]['label']} to {years[-1]['label']}: accuracy {mean_metric(years, 'accuracy'):.3f} on each"
        f" year's papers before they are learned; {gm.open(folder / 'published/store').num_nodes:,} nodes at the end."
    )


def scale(folder, args):
    """The same number of rows in a slice, with ids from all over a graph that the stream has as its history."""
    print("| Task | Nodes | Edges | A slice, ms | Its delta, KiB |\n|---|---|---|---|---|")
    for like, sizes in ("freebase", (0.02, 0.2)), ("products", (0.01, 0.1)):
        figures = []
        for size in sizes:
            own, rng = folder / f"{like}-{size}", np.random.default_rng(0)
            own.mkdir()
            graph = command_line("generate", own / "graph", "--like", like, "--scale", size)
            for number in range(24):
                heads, relations, tails = random_triples(rng, 2000, 0, graph["nodes"])
                put(own, number, (heads, relations, tails) if like == "freebase" else (heads[:500], tails[:500]))
            data = {"history": "graph"} | ({} if like == "freebase" else {"kind": "edges", "undirected": True})
            learner = KGE | {"dim": 64} if like == "freebase" else {"class": "gnn"}
            config = configure(own, data, learner | {"first_epochs": 0.01}, publish={"base_every": "10y"})
            slices = command_line("stream", config, "--until", label(23))["slices"][4:]
            seconds = median(entry["seconds"]["total"] for entry in slices)
            figures.append((seconds, median(entry["delta_bytes"] for entry in slices)))
            counts = f"{graph['nodes']:,} | {graph['edges']:,}"
            print(
                f"| {learner['class']} | {counts} | {1000 * seconds:.0f} | {figures[-1][1] / 1024:,.0f} |", flush=True
            )
            shutil.rmtree(own)
        print("| | | ratio | {:.2f} | {:.2f} |".format(*np.divide(*figures[::-1])))


def memory(folder, args):
    """Ids drift, so the stream meets a hundred times as many as it keeps."""
    rng, count, resident = np.random.default_rng(0), 1000, {}
    for number in range(count):
        put(folder, number, random_triples(rng, 500, 200 * number, 200 * number + 1000))
    limits = {"embedding": {"admit_after": 2, "max_age": 5}, "store": {"expire_after": 48}}
    config = configure(folder, {}, KGE | {"dim": 64, "epochs": 1}, **limits)
    words = command("stream", config, "--until", label(count - 1))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as trainer:
        while trainer.poll() is None:
            if (status := folder / "published/status.json").exists():
                pages = int(Path(f"/proc/{trainer.pid}/statm").read_text().split()[1])
                resident.setdefault(json.loads(status.read_text())["totals"].get("slices", 0), pages / 256)
            time.sleep(0.05)
    assert trainer.returncode == 0
    marks = {end: median(size for at, size in resident.items() if end - 100 <= at < end) for end in (200, 500, count)}
    print("Resident MiB, median of the 100 slices before", *(f"slice {at}: {size:.0f};" for at, size in marks.items()))


def latency(folder, args):
    """From the marker's creation until a subscriber in another process holds the new version."""
    rng, delays = np.random.default_rng(0), []
    words = command("stream", configure(folder, {"ready_marker": "_SUCCESS"}, KGE), "--until", label(20))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as trainer:
        while not (folder / "published/status.json").exists():
            assert trainer.poll() is None
            time.sleep(0.05)
        subscriber = gm.stream.Subscriber(folder / "published")
        for number in range(21):
            marker = put(folder, number, random_triples(rng, 1000, 0, 7000)) / "_SUCCESS"
            time.sleep(rng.uniform(0.1, 0.3))
            started = time.perf_counter()
            marker.touch()
            while not subscriber.refresh():
                assert not trainer.poll()
                time.sleep(0.005)
            delays.append(time.perf_counter() - started)
    print(
        f"Marker to subscriber, 1,000 triples: median {median(delays[1:]):.2f} s, worst {max(delays[1:]):.2f} s"
        f"; {delays[0]:.2f} s for a process's first slice, which loads the kernels and takes more epochs."
    )


def main():
    parts = {part.__name__: part for part in (icews, pubmed, scale, memory, latency)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", type=lambda text: text.split(","))
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.only or list(parts)[0 if args.data else 2 :]:
        with tempfile.TemporaryDirectory(dir=args.work) as folder:
            parts[name](Path(folder), args)
        print(flush=True)


if __name__ == "__main__":
    main()
