"""Streams of links, labelled edges and triples: what they gain, and how a slice's time grows with the history.

    python benchmarks/stream_tasks.py SHARED/data [--only collegemsg,bitcoin,icews,history] [--work DIR]

Every trainer is the installed command, with its defaults. Each slice is scored before it is learned.
"""

import argparse
import gzip
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import yaml
from kge_peers.driving import command_line

import graphmill as gm

MODELS = {"Stream": {}, "Without refits": {"refit_every": "never"}, "Frozen": {"epochs": 0}}


def replay(folder, out, interval, data, executor, **keys):
    values = {"out": out, "interval": interval, "data": data | {"settle": 0}, "executor": ["evaluate", executor]}
    (path := folder / f"{out}.yaml").write_text(yaml.safe_dump(values | keys))
    return command_line("stream", path)["slices"]


def mean_metric(slices, name):
    scored = [entry["metrics"] for entry in slices if name in entry["metrics"]]
    return np.average([one[name] for one in scored], weights=[one["examples"] for one in scored])


def compare(title, folder, interval, data, executor, metric, baseline, as_published=None):
    """All begin with the same history, and so with the same model. `as_published` scores that with no later rows."""
    data, kept = data | {"history": "earlier"}, {"publish": {"keep_bases": 9}} if as_published else {}
    runs = [
        replay(folder, f"model-{at}", interval, data, executor | own, **kept) for at, own in enumerate(MODELS.values())
    ]
    figures = [*(mean_metric(one, metric) for one in runs), mean_metric(runs[0], f"{baseline}_{metric}")]
    cells = [f"{one:.3f}" for one in figures]
    cells[2] += f" ({mean_metric(as_published(folder / 'model-2'), metric):.3f} as published)" if as_published else ""
    cells = " | ".join(cells)
    print(f"| {title} | {metric} | {cells} (`{baseline}`) | {len(runs[0]) - 1} |", flush=True)


def collegemsg(folder, data):
    source = {"path": str(data / "temporal/collegemsg/CollegeMsg.txt.gz"), "kind": "edges", "time": 3}
    source |= {"start": 20040501}
    compare("CollegeMsg, by day", folder, "1d", source, {"class": "gnn", "task": "link"}, "mrr", "most_recent")


def bitcoin(folder, data):
    rows = pd.read_csv(data / "temporal/bitcoin_alpha/ratings.csv.gz")
    rows.assign(negative=(rows.pop("rating") < 0) * 1).to_csv(folder / "ratings.csv", index=False)
    source = {"path": "ratings.csv", "edge_label": "negative", "start": 201201}
    compare("Bitcoin Alpha, by month", folder, "1mo", source, {"class": "train"}, "auc", "constant")


def icews(folder, data):
    parts = (data / f"temporal/icews14/{name}.tsv.gz" for name in ("train", "valid", "test"))
    (folder / "events.tsv").write_bytes(b"".join(gzip.decompress(path.read_bytes()) for path in parts))
    source, events = {"path": "events.tsv", "start": 20141101}, (folder / "events.tsv").read_bytes().splitlines(True)

    def as_published(stream):
        for day in sorted({line.split()[3] for line in events if line.split()[3] >= b"2014-11"}):
            (path := folder / "day.tsv").write_bytes(b"".join(line for line in events if line.split()[3] == day))
            found = gm.evaluate(stream, version=1, examples=path)
            yield {"metrics": {"mrr": found["test_mrr"], "examples": found["examples"]["test"]}}

    compare("ICEWS14, by day", folder, "1d", source, {"class": "train"}, "mrr", "recurrence", as_published)


def payments(days, rows, growing):
    """Users keep to a few shops, and some shops are bad. The same ones come every day, or new ones keep coming."""
    random, count = np.random.default_rng(0), days * rows
    day = np.arange(count) // rows - days
    users = random.integers(10_000, size=count) + growing * 500 * (day + days)
    shops = (users // 20 + random.geometric(0.2, count)) % 1_000_000
    when = pd.Timestamp("2026-01-01") + pd.to_timedelta((day + np.sort(random.random((days, rows))).ravel()), unit="D")
    fraud = random.random(count) < 0.03 + 0.4 * (shops % 17 == 0)
    amounts = random.lognormal(3 + fraud / 2).round(2)
    return pd.DataFrame({"user": users, "shop": shops, "time": when.floor("s"), "amount": amounts, "fraud": fraud * 1})


def facts(days, rows, growing):
    """Each triple is new, and a user keeps to some fifty shops, in four relations."""
    random, drawn = np.random.default_rng(0), payments(days, 2 * rows, growing)
    shops = drawn.user // 20 + random.geometric(0.03, len(drawn))
    parts = {"head": ("u", drawn.user), "relation": ("r", random.integers(4, size=len(drawn)) + 0 * shops)}
    named = pd.DataFrame(
        {name: kind + one.astype(str) for name, (kind, one) in (parts | {"tail": ("s", shops)}).items()}
    )
    return named.drop_duplicates().assign(time=drawn.time).groupby(drawn.time.dt.date).head(rows)


def triples_after(folder, days, growing, timed):
    """Only a run can be without times. That one has rules alone, since a slow machine would cut its embeddings."""
    (folder := folder / f"triples-{days}-{growing}-{timed}").mkdir()
    (rows := facts(days + 15, 2000, growing)).to_csv(folder / "all.csv", index=False)
    data, own = {"path": "all.csv", "start": 20251217}, {"class": "train", "refit_every": "never"}
    if timed:
        own |= {"budget": "20s", "model": ["rules", "complex"]}
        return replay(folder, "published", "1d", data | {"history": "earlier"}, own)
    rows[rows.time < "2025-12-17"].drop(columns="time").to_csv(folder / "earlier.csv", index=False)
    command_line("import", folder / "store", "--triples", folder / "earlier.csv")
    command_line("train", folder / "store", "--out", folder / "run", "--budget", "20s", "--model", "rules")
    return replay(folder, "published", "1d", data, own | {"warm_start": "run"})


def show_growth(task, growing, streams):
    seconds = [median(entry["seconds"]["total"] for entry in slices[1:]) for slices in streams]
    users, ratio = "New ones keep coming" if growing else "The same 10,000", seconds[1] / seconds[0]
    print(f"| {task} | {users} | {1000 * seconds[0]:.0f} | {1000 * seconds[1]:.0f} | {ratio:.2f} |", flush=True)


def history(folder, _):
    """The median of the last 15 slices of 2,000 rows, after a history of 20 such slices or of 200."""
    print("\n| Task | Users | After 40,000 rows, ms | After 400,000, ms | Ratio |\n|---|---|---|---|---|")
    tasks = {"Links": ({}, {"task": "link"}), "Labelled edges": ({"edge_label": "fraud"}, {})}
    one_type = {"edge_label": "fraud", "two_sided": False, "one_sided": True, "src": "user", "dst": "shop"}
    tasks["Labelled edges of one type of node"] = one_type, {}
    tasks["Labelled edges, by a network"] = {"edge_label": "fraud"}, {"model": "sage"}
    for growing in True, False:
        for days in 20, 200:
            payments(days + 15, 2000, growing).to_parquet(folder / f"{growing}-{days}.parquet")
        for task, (keys, executor) in tasks.items():
            streams = []
            for days in 20, 200:
                data = {"path": f"{growing}-{days}.parquet", "two_sided": True, "start": 20251217, "history": "earlier"}
                own = {"class": "train", "budget": "20s", "refit_every": "never"} | executor
                streams.append(replay(folder, f"{task}-{growing}-{days}", "1d", data | keys, own))
            show_growth(task, growing, streams)
        for task, timed in ("Triples", True), ("Triples without times", False):
            show_growth(task, growing, [triples_after(folder, days, growing, timed) for days in (20, 200)])


def main():
    cases = {case.__name__: case for case in (collegemsg, bitcoin, icews, history)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default=",".join(cases))
    parser.add_argument("--work", type=Path, help="keep the streams there")
    args = parser.parse_args()
    if args.only != "history":
        print(f"| Data | Metric | {' | '.join(MODELS)} | Baseline | Slices |\n|{'---|' * 7}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only.split(","):
            (folder := (args.work or Path(scratch)) / name).mkdir(parents=True)
            cases[name](folder, args.data.resolve())


if __name__ == "__main__":
    main()
