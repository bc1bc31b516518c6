"""What each page takes for granted: small files in the current folder, and Python variables."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import graphmill as gm
from tests import forks
from tests.docs.parsing import parse
from tests.shop import write_rows, write_shop
from tests.streams import put_days
from tests.streams_of_tables import payments

PEOPLE = ["ann", "bob", *(f"p{number}" for number in range(2, 90))]
RANDOM = np.random.default_rng(0)
LABELS = np.arange(len(PEOPLE)) % 2
FEATURES = (LABELS[:, None] + RANDOM.normal(size=(len(PEOPLE), 4))).astype(np.float32)
SOURCES, TARGETS = 2 * RANDOM.integers(len(PEOPLE) // 2, size=(2, 400)) + np.arange(400) % 2
DRUGS = ["Aspirin", "aspirin", "China", *(f"drug{number}" for number in range(3, 20))]
FACTS = [
    (drug, verb, f"ill{(at + len(verb) + shift) % 12}")
    for at, drug in enumerate(DRUGS)
    for verb in ("treats", "cures")
    for shift in (0, 4)
]
TRAIN, VALID, TEST = [fact for at, fact in enumerate(FACTS) if at % 7], FACTS[::14], FACTS[7::14]
BRIEFLY = "--model sage --epochs 2"


def write_people(label="label"):
    write_rows(Path("edges.csv"), ["src", "dst"], np.take(PEOPLE, [SOURCES, TARGETS]).T)
    rows = [(name, 20 + 20 * (at % 2) + at % 17, ("NO", "DE", "FR")[at % 3], at % 2) for at, name in enumerate(PEOPLE)]
    write_rows(Path("nodes.csv"), ["id", "age", "country", label], rows)


def write_triples(name, facts, order=(0, 1, 2)):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join("\t".join(fact[at] for at in order) + "\n" for fact in facts))


def write_splits(pattern="{}.tsv", **options):
    for name, facts in ("train", TRAIN), ("valid", VALID), ("test", TEST):
        write_triples(pattern.format(name), facts, **options)


def write_purchases(name, header=("user", "item")):
    write_rows(
        Path(name),
        header,
        [(a // 2, b // 4, day)[: len(header)] for day, (a, b) in enumerate(zip(SOURCES, TARGETS, strict=True))],
    )


def stores(reader, *names):
    write_people()
    for name in names:
        reader.type(f"graphmill import {name} --edges edges.csv --nodes nodes.csv --undirected")


def runs(reader, *names):
    stores(reader, "store")
    for name in names:
        reader.type(f"graphmill gnn train store --out {name} {BRIEFLY}")


def usual(reader):
    stores(reader, "store", "STORE")


def database(reader):
    """A search gets a few seconds, whatever its budget."""
    reader.type("graphmill generate shop --like shop --scale 0.05")
    reader.monkeypatch.setattr("graphmill.training.auto.preparing.budget_seconds", lambda text: 2.0)


def whole_graphs(reader):
    reader.monkeypatch.setattr("graphmill.training.graphs.train.budget_seconds", lambda text: 1.0)


def python(reader):
    usual(reader)
    database(reader)


def exporting(reader):
    runs(reader, "run")
    reader.monkeypatch.setattr(sys, "path", [*sys.path])


def readme(reader):
    database(reader)
    write_people("churned")
    write_purchases("purchases.csv")
    briefly_recommending(reader)
    write_triples("triples.tsv", FACTS)


def importing(reader):
    write_people()
    write_shop(Path())
    write_splits()
    write_splits("{}.txt", order=(0, 2, 1))
    write_splits("FB15K237/{}.txt")
    write_rows(Path("facts.csv"), ["head", "relation", "tail"], FACTS)
    write_rows(Path("target.csv"), ["id", "ml_target"], zip(PEOPLE, LABELS, strict=True))
    Path("features.json").write_text(json.dumps(dict(zip(PEOPLE, FEATURES.tolist(), strict=True))))
    for name in "edges.csv", "target.csv", "features.json":
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    np.savez("tolokers.npz", edges=np.stack([SOURCES, TARGETS], 1), node_features=FEATURES, node_labels=LABELS)
    frame = pd.DataFrame(FACTS, columns=["drug", "effect", "gene"]).assign(trust=0.5)
    reader.names |= {"src": SOURCES, "dst": TARGETS, "x": FEATURES, "y": LABELS, "frame": frame}
    reader.names |= {"train": np.arange(60), "valid": np.arange(60, 90)}


def typed(reader):
    write_shop(Path())
    Path("schema.yaml").unlink()  # The page has its own.
    write_purchases("ratings.csv", ("userId", "movieId", "timestamp"))


def links(reader):
    write_purchases("buys.csv", ("user", "item", "when"))
    write_rows(Path("follows.csv"), ["src", "dst"], zip(SOURCES[:100], TARGETS[:100], strict=True))
    payments = [(a, b, day, day % 9, int(day % 9 > 6)) for day, (a, b) in enumerate(zip(SOURCES, TARGETS, strict=True))]
    write_rows(Path("payments.csv"), ["payer", "payee", "when", "amount", "fraud"], payments)


def recommend(reader):
    write_shop(Path())
    write_rows(Path("titles.csv"), ["item_id", "title"], [(3, "Dune")])
    write_rows(Path("clicks.csv"), ["user", "item"], [("cy", 3), ("cy", 7)])
    briefly_recommending(reader)


def briefly_recommending(reader):
    reader.monkeypatch.setattr("graphmill.training.links.train.budget_seconds", lambda text: 1.0)


def times(reader):
    day = np.datetime64("2025-01-01")
    rows = [(name, day + at, day + at + 200, at % 7, at % 2) for at, name in enumerate(PEOPLE)]
    write_rows(Path("accounts.csv"), ["id", "date", "reviewed", "visits", "label"], rows)
    contacts = [(PEOPLE[a], PEOPLE[b], day + 90 + at) for at, (a, b) in enumerate(zip(SOURCES, TARGETS, strict=True))]
    write_rows(Path("contacts.csv"), ["src", "dst", "date"], contacts)


def knowledge(reader):
    write_splits()
    write_rows(Path("types.csv"), ["entity", "type"], [(name, "Disease") for name in {fact[2] for fact in FACTS}])
    write_rows(Path("queries.csv"), ["head", "relation"], [fact[:2] for fact in TEST])
    reader.names |= {"train": TRAIN, "valid": VALID, "test": TEST}


def completion(reader):
    knowledge(reader)
    write_rows(Path("names.csv"), ["id", "name"], [("ill3", "Headache")])
    write_triples("other.tsv", [(f"new {head}", *rest) for head, *rest in TRAIN])
    write_triples("other-test.tsv", [(f"new {head}", *rest) for head, *rest in TEST])
    dated = [(*fact, str(np.datetime64("2025-01-01") + at)) for at, fact in enumerate(FACTS)]
    write_triples("events.tsv", dated, order=range(4))
    reader.monkeypatch.setattr("graphmill.training.completion.planning.budget_seconds", lambda text: 2.0)


def dglke(reader):
    write_splits("data/{}.tsv")
    Path("head.list").write_text("aspirin\n")
    Path("rel.list").write_text("treats\n")


def on_disk(reader):
    write_people()
    np.save("features.npy", FEATURES)


def sampling(reader):
    edges = pd.DataFrame({"src": SOURCES, "dst": TARGETS, "when": np.arange(400)})
    nodes = pd.DataFrame(FEATURES, columns=list("abcd")).assign(id=range(len(PEOPLE)), label=LABELS)
    graph = gm.from_pandas(edges, nodes, time="when")
    shop = gm.from_pandas({("user", "buys", "item"): edges}, {"user": nodes, "item": nodes.drop(columns="label")})
    reader.names |= {"gm": gm, "graph": graph, "model": gm.nn.GraphSAGE(4, 8, 8, layers=2)}
    reader.names |= {"shop": shop, "typed_model": gm.nn.TypedGraphSAGE(shop, 4, 8, 2, layers=2), "users": np.arange(9)}
    reader.names |= {"seeds": np.arange(9), "when": np.full(9, 200), "sources": SOURCES, "targets": TARGETS}


def interoperation(reader):
    from torch_geometric.nn import SAGEConv

    pairs = pd.DataFrame({"user": SOURCES, "item": TARGETS, "when": np.arange(400)})
    nodes = pd.DataFrame({"id": range(len(PEOPLE)), "size": FEATURES[:, 0]})
    graph = gm.from_arrays(SOURCES, TARGETS, features=FEATURES)
    batch = next(iter(gm.batches([0, 1], 2).sample_neighbors(graph, [3, 3]).fetch("feat")))
    reader.names |= {"gm": gm, "ratings": pairs, "purchases": pairs, "users": nodes, "items": nodes}
    reader.names |= {"convs": [SAGEConv(4, 4), SAGEConv(4, 2)], "batch": batch, "x": batch["feat"]}


def control_variates(reader):
    stores(reader, "STORE")
    reader.names |= {"gm": gm, "torch": torch, "F": torch.nn.functional, "graph": gm.open("STORE")}


def sharing(reader):
    """The page's Python is that of four workers."""

    def run_workers(source, page):
        workers = [forks.Popen([sys.executable, "-c", source]) for _ in range(4)]
        assert [worker.wait() for worker in workers] == [0] * 4

    stores(reader, "STORE")
    Path("memory").mkdir()
    reader.monkeypatch.setenv("GRAPHMILL_SHM_DIR", str(Path("memory").resolve()))
    reader.run_python = run_workers


def stream_tasks(reader):
    pd.concat([payments(number) for number in range(3)]).to_csv("payments.csv", index=False)


def stream(reader):
    """The page's loop over versions has no end, so here it gets the first alone."""
    follow = gm.stream.Subscriber.follow
    reader.monkeypatch.setattr(gm.stream.Subscriber, "follow", lambda self: [next(follow(self))])
    put_days(Path(), 30, rows=20)
    reader.names["gm"] = gm


def profile(reader):
    stores(reader, "STORE")
    reader.type(f"graphmill gnn train STORE --out earlier --profile {BRIEFLY}")
    for name in "TRACES", "OLD_TRACES":
        shutil.copytree("earlier/profile", name)


def tutorial(reader):
    """Its commands take minutes, so here they are parsed. `make test-installed` runs them as they are written."""
    reader.type = parse


def slow_cluster(reader):
    for name, case in ("traces", "loader-on-all"), ("fixed", "healthy-workers"):
        shutil.copytree(Path(__file__).parents[1] / "profile/recorded" / case, name)


SCENES = {
    "README.md": readme,
    "docs/completion.md": completion,
    "docs/control-variates.md": control_variates,
    "docs/dglke.md": dglke,
    "docs/export.md": exporting,
    "docs/import.md": importing,
    "docs/interoperation.md": interoperation,
    "docs/kge.md": knowledge,
    "docs/larger-than-memory.md": on_disk,
    "docs/links.md": links,
    "docs/time.md": times,
    "docs/profile.md": profile,
    "docs/python.md": python,
    "docs/recommend.md": recommend,
    "docs/report.md": lambda reader: runs(reader, "run", "run-a", "run-b"),
    "docs/sampling.md": sampling,
    "docs/serve.md": lambda reader: runs(reader, "run"),
    "docs/sharing.md": sharing,
    "docs/stream.md": stream,
    "docs/stream-tasks.md": stream_tasks,
    "docs/train.md": database,
    "docs/tutorials/database.md": tutorial,
    "docs/tutorials/knowledge-graph.md": tutorial,
    "docs/tutorials/recommender.md": tutorial,
    "docs/tutorials/slow-cluster.md": slow_cluster,
    "docs/tutorials/stream.md": tutorial,
    "docs/typed.md": typed,
    "docs/whole-graphs.md": whole_graphs,
}
