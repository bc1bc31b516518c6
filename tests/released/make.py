"""Store small files of every format as this release writes them, for all later releases to open.

    python -m tests.released.make [--out FOLDER] [JOB ...]

Run it once for a release, and commit the folder. A job that is there already is never written again.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import graphmill as gm
from graphmill.support.documents import _checksum
from tests.databases import shop
from tests.released.replay import REPLAY, answer
from tests.shop import write_rows, write_shop
from tests.streams import configure, day, put, put_days, triples
from tests.streams_of_tables import LABELS, LINKS, payments, put_table

STORE, RUN, RANKS = "nodes edges digest", "status task", "mrr hits@10"
TINY = "--hidden 4 --batch-size 32 --epochs 2 --lr 0.02"
KGE = "--dim 8 --batch-size 64 --chunk-size 32 --negatives 16 --deterministic --epochs 2"


def network(run, store, predict="--split test"):
    """The commands to replay on a graph network's run, each with the keys of its answer that are kept."""
    return [
        (f"info {run} --verify", RUN),
        (f"gnn predict {run} --out before.csv --force {predict}", "table"),
        (f"gnn train {store} --out {run} --resume --epochs 3", "steps loss"),
        (f"gnn predict {run} --out after.csv --force {predict}", "table"),
    ]


def embeddings(run, store):
    return [
        (f"info {run} --verify", RUN),
        (f"kge predict {run} --head e7 --relation r1 -k 3 --exclude-known --out tails.csv --force", "table"),
        (f"kge eval {run}", RANKS),
        (f"kge train {store} --out {run} --resume --epochs 3", f"steps loss {RANKS}"),
    ]


def write_nodes():
    random = np.random.default_rng(0)
    rows = [(f"n{node}", "abc"[node % 3], *(np.eye(3)[node % 3] + random.normal(size=3))) for node in range(60)]
    write_rows(Path("nodes.csv"), ["id", "label", "x", "y", "z"], rows)
    write_rows(Path("edges.csv"), ["src", "dst"], [(f"n{a}", f"n{b}") for a, b in random.integers(60, size=(150, 2))])


def write_triples():
    Path("triples.tsv").write_text("".join("\t".join(row) + "\n" for row in sorted(set(triples(0, 400)))))


def write_small_shop():
    buys = write_shop(Path()) / "buys.csv"
    buys.write_text("".join(buys.read_text().splitlines(keepends=True)[:301]))


def nodes():
    write_nodes()
    answer("import store --edges edges.csv --nodes nodes.csv --undirected")
    answer("import narrow --edges edges.csv --nodes nodes.csv --feature-type int8")
    answer(f"gnn train narrow --out attention --model gat --heads 2 --fanout 3,3 {TINY}")
    answer(f"gnn train store --out history --model gcn_cv --num-neighbors 1 {TINY}")
    stores = [("info store --verify", STORE), ("info narrow --verify", STORE)]
    return [*stores, *network("attention", "narrow"), *network("history", "store")]


def ranks():
    """Runs of two ranks on partitions."""
    write_nodes()
    write_triples()
    answer("import store --edges edges.csv --nodes nodes.csv --undirected")
    answer("partition store --parts 2 --out parts")
    answer(f"gnn train parts --out run --procs 2 --model sage --fanout 3,3 {TINY}")
    answer("import kg --triples triples.tsv")
    answer("partition kg --parts 2 --out kg-parts")
    answer(f"kge train kg-parts --out kg-run --procs 2 {KGE}")
    shutil.rmtree("store")
    shutil.rmtree("kg")
    opened = [(f"info {parts} --verify", "nodes edges") for parts in ("parts", "kg-parts")]
    on_triples = [
        ("kge predict kg-run --head e7 --relation r1 -k 3 --out tails.csv", "table"),
        ("kge eval kg-run", RANKS),
        ("kge train kg-parts --out kg-run --resume --epochs 3", "steps"),
    ]
    return [*opened, *network("run", "parts"), *on_triples]


def knowledge():
    write_triples()
    answer("import kg --triples triples.tsv")
    answer(f"kge train kg --out run --model complex {KGE}")
    return [("info kg --verify", f"{STORE} relations"), *embeddings("run", "kg")]


def typed():
    write_small_shop()
    answer("import shop --from schema.yaml")
    answer(f"gnn train shop --out tastes --model rgcn --fanout 3,3 --embedding-dim 4 {TINY}")
    return [("info shop --verify", STORE), *network("tastes", "shop")]


def links():
    write_small_shop()
    answer("import buys --edges buys.csv --two-sided --time when --edge-label fraud")
    answer(f"gnn train buys --out recommender --task link --embedding-dim 4 {TINY}")
    answer(f"gnn train buys --out detector --task edge --embedding-dim 4 {TINY}")
    write_rows(Path("asked.txt"), ["user_id"], [(7,), (9,)])
    recommendations = network("recommender", "buys", "--ids asked.txt --top-k 3")
    return [("info buys --verify", STORE), *recommendations, *network("detector", "buys")]


def stream(question):
    """Bases, deltas, both kinds of checkpoint and a segmented store, and two slices that it has yet to learn."""
    answer(f"stream config.yaml --until {day(3)}")
    return [
        ("info published --verify", "version"),
        ("info published/store --verify", STORE),
        question,
        (f"stream config.yaml --until {day(5)}", "version"),
        question,
        ("rollback published --version 4", "version"),
        question,
    ]


def stream_of_triples():
    put_days(Path(), 6, rows=60)
    configure(Path(), executor=["evaluate", {"class": "kge", "model": "distmult", "dim": 4}], publish={"base_every": 3})
    versions = [(f"subscribe published {version} entities e1 e30", "label ids rows") for version in (2, 4)]
    return versions + stream(("""ask published embed '{"ids": ["e1", "e30"]}'""", "version embeddings"))


def stream_of_nodes():
    random = np.random.default_rng(0)
    for number in range(6):
        new = range(15 * number, 15 * number + 15)
        edges = [(f"n{node}", f"n{random.integers(new.stop)}") for node in (*new, *new)]
        put(Path(), day(number), [("src", "dst"), *edges], "edges.tsv")
        rows = [(f"n{node}", "ab"[node % 2], round(node % 2 + random.normal(), 2)) for node in new]
        put(Path(), day(number), [("id", "label", "x"), *rows], "nodes.tsv")
    executors = ["evaluate", {"class": "gnn", "hidden": 4}]
    configure(Path(), {"kind": "edges", "undirected": True}, executors, publish={"base_every": 3})
    return stream(("""ask published predict '{"ids": ["n1", "n30"]}'""", "version predictions"))


def search(run, predict=""):
    """The commands to replay on a run of `graphmill train`."""
    return [(f"info {run} --verify", RUN), (f"predict {run} --out answers.csv --force {predict}", "table")]


def database():
    Path("shop").mkdir()
    for name, rows in shop(customers=30, days=240).items():
        rows.to_csv(f"shop/{name}.csv", index=False)
    answer("import db --from shop")
    question = "--for customers --target 'count(*) = 0' --over orders --window 30d"
    answer(f"train db --out churn {question} --model trees --budget 1s --no-refit")
    shutil.rmtree("shop")
    return [("info db --verify", STORE), *search("churn"), ("eval churn", "test_loss")]


def searches():
    """Of links, and of triples."""
    payments(0, 200).to_csv("payments.csv", index=False)
    answer("import payments --edges payments.csv --src user --dst shop --two-sided --time time")
    answer("train payments --out lists --task link --model trees --budget 1s")
    write_triples()
    answer("import kg --triples triples.tsv")
    answer("train kg --out facts --model rules --budget 1s")
    return [*search("lists", "--top-k 1"), *search("facts", "--head e7 --relation r1 --top-k 1 --keep-known")]


def whole_graphs():
    answer("generate tables --like molecules --scale 0.01")
    tables = "--edges tables/bonds.csv --nodes tables/atoms.csv --graphs tables/molecules.csv"
    answer(f"import molecules {tables} --graph-id molecule --label active --undirected")
    answer("train molecules --out activity --model trees --budget 1s --no-refit")
    shutil.rmtree("tables")
    return [("info molecules --verify", STORE), *search("activity")]


def typed_parts():
    write_small_shop()
    answer("import buys --edges buys.csv --two-sided --time when --edge-label fraud")
    answer("partition buys --parts 2 --out parts")
    answer(f"gnn train parts --out detector --procs 2 --task edge --embedding-dim 4 {TINY}")
    shutil.rmtree("buys")
    return [("info parts --verify", "nodes edges"), *network("detector", "parts")]


def stream_of_rows(data, executor, columns, question):
    for number in range(6):
        put_table(Path(), number, payments(number, 30)[columns])
    configure(Path(), {"two_sided": True} | data, ["evaluate", executor | {"budget": "1s", "refit_every": "never"}])
    return stream(question)


def stream_of_links():
    question = """ask published links '{"ids": [3], "k": 1}'""", "version results"
    return stream_of_rows({}, LINKS, ["user", "shop", "time"], question)


def stream_of_labels():
    question = """ask published predict '{"ids": ["p1-3", "p3-3"]}'""", "version predictions"
    return stream_of_rows({"edge_label": "fraud", "label_delay": 1}, LABELS, slice(None), question)


JOBS = {
    job.__name__: job
    for job in (
        *(nodes, typed, links, knowledge, ranks, typed_parts, database, searches, whole_graphs),
        *(stream_of_triples, stream_of_nodes, stream_of_links, stream_of_labels),
    )
}


def forget_this_machine(folder):
    """A run records where its store was. It also finds it at the same place relative to itself."""
    for path in folder.rglob("run.json"):
        fields = json.loads(path.read_text())
        del fields["checksum"]
        fields["store"]["path"] = Path(fields["store"]["path"]).name
        path.write_text(json.dumps(fields | {"checksum": _checksum(fields)}, indent=1))
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.name.endswith(".lock") or (path.parent == folder and path.name.endswith((".csv", ".tsv", "a.yaml"))):
            path.unlink()
        else:
            assert bytes(folder) not in path.read_bytes(), f"{path} names a folder of this machine"


def store_job(job, out):
    with tempfile.TemporaryDirectory() as scratch:
        (made := Path(scratch, "made").resolve()).mkdir()
        os.chdir(made)
        commands = job()
        forget_this_machine(made)
        os.chdir(shutil.copytree(made, made.with_name("replayed")))
        answers = [(command, keys.split(), answer(command)) for command, keys in commands]
        lines = [json.dumps([command, {key: found[key] for key in keys}]) for command, keys, found in answers]
        (made / REPLAY).write_text("[\n" + ",\n".join(lines) + "\n]\n")
        os.chdir(shutil.copytree(made, out))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name(gm.__version__))
    args = parser.parse_args()
    out = args.out.resolve()
    for name in args.jobs:
        if not (out / name).exists():
            store_job(JOBS[name], out / name)


if __name__ == "__main__":
    main()
