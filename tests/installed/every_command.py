"""Run each command of the graphmill that this Python has installed, on small tables, and check its result.

    python every_command.py [JOB ...]

It goes on after a job has failed, so that one run shows all that an environment breaks.
"""

import argparse
import http.client
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow.parquet as pq

from graphmill.cli.main import build_parser

PROGRAM = Path(sys.executable).with_name("graphmill")
ran = []


def start(command, **options):
    print("graphmill", command, flush=True)
    ran.append(command)
    return subprocess.Popen([PROGRAM, *shlex.split(command), "--json"], stdout=subprocess.PIPE, text=True, **options)


def run(command):
    with start(command, stderr=subprocess.PIPE) as process:
        printed, notices = process.communicate()
    assert process.returncode == 0 and "Warning:" not in notices, notices
    return json.loads(printed)


@contextmanager
def running(command):
    with start(command) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()
    assert process.returncode == 0 or os.name == "nt"  # There it is a kill.


def ask(server, path, body=None):
    with closing(http.client.HTTPConnection(server["url"].removeprefix("http://"))) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        content = response.read()
    assert response.status == 200, content
    return json.loads(content) if content.startswith(b"{") else content


def write(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def write_tables():
    """Nodes keep to their own of three groups, and an entity's tail follows from its relation."""
    draw = random.Random(0)
    nodes = [(f"n{node}", "abc"[node % 3], node % 3 + draw.gauss(0, 0.5), draw.choice("xy")) for node in range(300)]
    write("nodes.tsv", [("id", "label", "size", "kind"), *nodes])
    edges = [(f"n{n % 300}", f"n{n % 3 + 3 * draw.randrange(100)}", f"2026-01-{1 + n // 100:02}") for n in range(1500)]
    write("edges.tsv", [("src", "dst", "when"), *edges])
    triples = [
        (f"e{head}", f"r{r}", f"e{(head % 5 + r) % 5 + 5 * k}") for head in range(20) for r in (1, 2) for k in range(4)
    ]
    for name in "triples.tsv", "slices/20260101/part.tsv", "slices/20260102/part.tsv":
        write(name, triples)


def nodes():
    assert run("generate generated --scale 0.001")["nodes"] == 2449
    run("import store --edges edges.tsv --nodes nodes.tsv --undirected")
    assert run("info store --verify")["nodes"] == 300
    assert run("gnn train store --out run --model sage --epochs 40 --profile")["test_accuracy"] > 0.8
    run("gnn predict run --out predictions.parquet --embeddings")
    assert pq.read_table("predictions.parquet").num_rows == 300
    assert run("export run --out exported")["embeddings"]["node"]["rows"] == 300
    assert subprocess.run([sys.executable, "-c", "import network; network.load()"], cwd="exported").returncode == 0
    assert run("profile -d run")["per_rank"][0]["compute_us"] > 0
    run("report run --tensorboard boards")
    assert Path("run/report.html").exists() and list(Path("boards").rglob("events.*"))
    with running("serve run --port 0 --index-from 100") as server:
        new = {"features": {"size": 2, "kind": "x"}, "neighbors": ["n2", "n5"]}
        assert ask(server, "/v1/predict", {"nodes": [new]})["predictions"][0]["prediction"] == "c"
        assert len(ask(server, "/v1/similar", {"ids": ["n1"]})["results"][0]["matches"]) == 10
        while (indexes := ask(server, "/v1/model")["indexes"]) and indexes[0]["state"] == "building":
            time.sleep(0.1)
        assert (indexes[0]["recall"] is not None) == (sys.platform == "linux")
        assert all(ask(server, path) for path in ("/", "/healthz", "/metrics", "/openapi.json"))


def database():
    run("generate shop --like shop --scale 0.2")
    run("import db --from shop")
    question = "--for customers --target 'count(*) = 0' --over orders --window 30d --active 90d"
    trained = run(f"train db --out best {question} --budget 1m")
    assert run("eval best")["test_auc"] == trained["test_auc"] > 0.7
    assert run("predict best --out churn.csv")["rows"] > 100
    assert run("explain best")["columns"][0]["column"].startswith("orders")
    assert "count(orders, 30d)" in run("features best --out features.parquet")["columns"]


def graphs():
    run("generate tables --like molecules --scale 0.2")
    tables = "--edges tables/bonds.csv --nodes tables/atoms.csv --graphs tables/molecules.csv"
    run(f"import molecules {tables} --graph-id molecule --label active --undirected")
    assert run("train molecules --out activity --budget 20s")["test_auc"] > 0.85
    assert run("predict activity --out activity.csv")["rows"] > 100


def ranks():
    run("import whole --edges edges.tsv --nodes nodes.tsv --undirected")
    with running(f"share whole --name installed-{os.getpid()}") as shared:
        alone = run(f"gnn train --graph-name {shared['name']} --out alone --model sage --epochs 3")
    run("partition whole --parts 2 --out parts --method metis")
    together = run("gnn train parts --out together --model sage --epochs 3 --procs 2")
    assert abs(together["loss"] - alone["loss"]) < 1e-3


def links():
    run("import timed --edges edges.tsv --time when")
    assert run("gnn train timed --out linker --task link --epochs 10")["test_auc"] > 0.6
    assert run("train timed --out recommender --task link --model trees --budget 20s")["test_auc"] > 0.6
    assert "reason" in run("predict recommender --out top.csv")["columns"]
    assert run("gnn predict linker --out links.csv --top-k 2")["rows"] == 600


def knowledge():
    run("import kg --triples triples.tsv")
    trained = run("kge train kg --out kg-run --dim 16 --epochs 100")
    assert run("kge eval kg-run")["mrr"] == trained["mrr"] > 0.5
    run("kge predict kg-run --head e1 --relation r1 -k 1 --out tails.parquet")
    assert int(pq.read_table("tails.parquet")["tail"][0].as_py()[1:]) % 5 == 2
    run("kge similar kg-run --entity e1")
    assert run("train kg --out kg-best --budget 20s")["mrr"] == run("eval kg-best")["mrr"] > 0.5
    assert run("explain kg-best --head e1 --relation r1")["rank"] == 1
    run("kge export kg-run --out entities.parquet")
    assert pq.read_table("entities.parquet").num_rows == 20


def dglke():
    data = "--format raw_udd_hrt --data_path . --data_files triples.tsv triples.tsv triples.tsv"
    model = "--model_path ckpts/ComplEx_mine_0"
    write("heads.list", [[1]])
    run(f"dglke train --model_name ComplEx --dataset mine {data} --hidden_dim 16 --neg_sample_size 8 --max_step 100")
    run(f"dglke eval --model_name ComplEx --dataset mine {data} {model}")
    run(f"dglke predict {model} --format 'h_*_*' --data_files heads.list --output predicted.tsv")
    run("dglke emb_sim --emb_file ckpts/ComplEx_mine_0/mine_ComplEx_entity.npy --format '*' --output similar.tsv")
    run(f"dglke to_run {model} {data} --out converted")
    assert all(len(Path(name).read_text().splitlines()) == 11 for name in ("predicted.tsv", "similar.tsv"))


def stream():
    config = {"out": "published", "data": {"path": "slices", "settle": 0}, "interval": "1d"}
    Path("config.yaml").write_text(json.dumps(config | {"executor": ["evaluate", {"class": "kge", "dim": 16}]}))
    assert [one["examples"] for one in run("stream config.yaml --until 20260102")["slices"]] == [160, 160]
    version = run("rollback published")["version"]
    with running("serve published --port 0") as server:
        assert ask(server, "/v1/complete", {"triples": [{"head": "e1", "relation": "r1"}]})["version"] == version


def commands(parser):
    below = [
        one
        for action in parser._actions
        if isinstance(action, argparse._SubParsersAction)
        for one in action.choices.values()
    ]
    return [name for one in below for name in commands(one)] or [parser.prog.removeprefix("graphmill ")]


def main():
    jobs, failed = {job.__name__: job for job in (nodes, database, graphs, ranks, links, knowledge, dglke, stream)}, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        write_tables()
        for name in sys.argv[1:] or jobs:
            try:
                jobs[name]()
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"These jobs failed: {', '.join(failed)}")
    missed = [name for name in commands(build_parser()) if not any(one.startswith(f"{name} ") for one in ran)]
    if missed and not sys.argv[1:]:
        sys.exit(f"No job runs these commands: {', '.join(missed)}")
    print(f"All {len(ran)} commands passed on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
