"""`graphmill serve` under load from wrk, on loopback. Linux, with Debian's package `wrk` and the extra `dev`.

    python benchmarks/serve.py lookups RUN    predictions by id, new nodes, and with --index the nearest neighbours
    python benchmarks/serve.py swaps          a stream publishes 100 versions while wrk asks
    python benchmarks/serve.py schemathesis RUN_OR_PUBLISHED...

Make the run with `graphmill generate STORE --like products` and `graphmill gnn train STORE --out RUN`. The peer for
lookups is the floor: the same HTTP stack, answering every request with the same bytes.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path
from signal import SIGINT

import numpy as np

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder

# wrk sends the lines of a file in turn. With a second file, it writes there each different answer and its count.
SCRIPT = """
local requests, at, threads = {}, 0, {}
seen = {}
function setup(thread) table.insert(threads, thread) end
function init(args)
  for body in io.lines(args[1]) do table.insert(requests, wrk.format("POST", nil, nil, body)) end
  if not os.getenv("ANSWERS") then response = nil end
end
function request() at = at % #requests + 1; return requests[at] end
function response(status, headers, body) seen[body] = (seen[body] or 0) + 1 end
function done(summary, latency)
  local e = summary.errors
  io.write(string.format('{"requests": %d, "seconds": %f, "p50": %f, "p99": %f, "failed": %d}\\n',
    summary.requests, summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    e.connect + e.read + e.write + e.status + e.timeout))
  if os.getenv("ANSWERS") then
    local file = io.open(os.getenv("ANSWERS"), "w")
    for body, count in pairs(threads[1]:get("seen")) do file:write(count, " ", body, "\\n") end
    file:close()
  end
end
"""
FLOOR = """
import json, socket, uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
async def answer(request):
    await request.body()
    return Response(b'{"version":"0","predictions":[{"id":1,"prediction":2,"score":0.5}]}')
listener = socket.create_server(("127.0.0.1", 0))
print(json.dumps({"url": "http://127.0.0.1:%d" % listener.getsockname()[1]}), flush=True)
app = Starlette(routes=[Route("/v1/predict", answer, methods=["POST"])])
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""


@contextmanager
def started(*command):
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline() or sys.exit("the server did not start"))
        finally:
            process.terminate()


def serving(path):
    return started("-m", "graphmill", "serve", path, "--port", 0, "--json")


def ask(url, path, body=None):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
    response = connection.getresponse()
    content = response.read()
    connection.close()
    return json.loads(content) if response.status == 200 else sys.exit(f"{path}: {content}")


def start_wrk(folder, url, bodies, connections, seconds, answers=None):
    (folder / "wrk.lua").write_text(SCRIPT)
    (folder / "bodies").write_text("\n".join(map(json.dumps, bodies)))
    command = f"wrk -t1 -c{connections} -d{seconds}s --timeout 30s -s".split()
    command = [*(["env", f"ANSWERS={answers}"] if answers else []), *command, folder / "wrk.lua", url, "--"]
    return subprocess.Popen([*command, folder / "bodies"], stdout=subprocess.PIPE, text=True)


def report(name, wrk):
    figures = json.loads(wrk.communicate()[0].splitlines()[-1])
    rate = figures["requests"] / figures["seconds"]
    print(f"| {name} | {rate:,.0f} | {figures['p50']:.2f} | {figures['p99']:.2f} | {figures['failed']} |", flush=True)
    return figures


HEADER = "| Load | Requests a second | Median, ms | p99, ms | Failed |\n|---|---|---|---|---|"


def lookups(args, folder):
    run = RunFolder(args.run)
    graph, random = run.open_store(run.read_record().store), np.random.default_rng(0)
    ids, edges, count = np.array(graph.ids.tolist()), graph.edges, graph.nodes.count

    def copy_of(node):
        """A new node with a real one's features and neighbours, so the degrees have the graph's own skew."""
        neighbors = ids[edges.sources[edges.offsets[node] : edges.offsets[node + 1]]].tolist()
        return {"features": np.asarray(graph.columns["feat"][node : node + 1])[0].tolist(), "neighbors": neighbors}

    single = [{"ids": [one]} for one in random.choice(ids, 200_000).tolist()]
    batches = [{"ids": some} for some in random.choice(ids, (2000, 100)).tolist()]
    originals = random.integers(count, size=5000)
    new = [{"nodes": [copy_of(node)]} for node in originals]
    degrees = np.diff(edges.offsets)[originals]
    print(f"New nodes have {np.median(degrees):.0f} neighbours at the median, {degrees.mean():.0f} on average.")
    began = time.perf_counter()
    with serving(args.run) as server:
        url, status = server["url"], Path(f"/proc/{server['pid']}/status").read_text()
        now, peak = (int(re.search(rf"{name}:\s*(\d+)", status)[1]) / 2**20 for name in ("VmRSS", "VmHWM"))
        print(f"Ready in {time.perf_counter() - began:.0f} s, with {now:.1f} GiB resident ({peak:.1f} at the peak).")
        copies = ask(url, "/v1/predict", {"nodes": [body["nodes"][0] for body in new[:200]]})["predictions"]
        known = ask(url, "/v1/predict", {"ids": ids[originals[:200]].tolist()})["predictions"]
        gap = max(abs(one["score"] - other["score"]) for one, other in zip(copies, known, strict=True))
        print(f"200 copies of known nodes differ from them by {gap:.1e} in score at most.\n\n{HEADER}")
        for name, bodies, connections in (
            ("One id, 16 connections", single, 16),
            ("100 ids, 4 connections", batches, 4),
            ("A new node, 1 connection", new, 1),
        ):
            report(name, start_wrk(folder, f"{url}/v1/predict", bodies, connections, args.seconds))
        with started("-c", FLOOR) as floor:
            report(
                "The floor, 16 connections", start_wrk(folder, f"{floor['url']}/v1/predict", single, 16, args.seconds)
            )
        if args.index:
            neighbours(url, folder, single, args.seconds)


def neighbours(url, folder, single, seconds):
    report(
        "Ten nearest, exact",
        start_wrk(folder, f"{url}/v1/similar", [one | {"exact": True} for one in single], 1, seconds),
    )
    ask(url, "/v1/similar", single[0])
    while (indexes := ask(url, "/v1/model")["indexes"]) and indexes[0]["state"] == "building":
        time.sleep(0.5)
    report("Ten nearest, by index", start_wrk(folder, f"{url}/v1/similar", single, 1, seconds))
    hits = 0
    for start in range(0, 200, 100):
        query = {"ids": [one["ids"][0] for one in single[start : start + 100]]}
        found, exact = (ask(url, "/v1/similar", query | {"exact": flag})["results"] for flag in (False, True))
        for ours, truth in zip(found, exact, strict=True):
            hits += len({match["id"] for match in ours["matches"]} & {match["id"] for match in truth["matches"]})
    (index,) = indexes
    print(f"\nThe index took {index['build_seconds']:.0f} s to build, and is {index['state']}.")
    print(f"A query scans {index['scanned_share']:.1%} of the rows.")
    print(f"On 200 queries over HTTP, it found {hits / 2000:.1%} of the exact ten best.")


def swaps(args, folder):
    """Every row that is asked for changes in every version, so an answer from two would match neither."""
    random, entities, asked = np.random.default_rng(0), 20_000, [f"e{number}" for number in range(48)]
    executor = [{"class": "kge", "model": "distmult", "dim": 32, "epochs": 1}]
    config = {"out": "out", "data": {"path": "slices", "settle": 0}, "interval": "1d", "train_thread_num": 1}
    config |= {"executor": executor, "publish": {"base_every": "10d", "keep_bases": args.versions}}
    (folder / "config.yaml").write_text(json.dumps(config))

    def publish(number):
        label = f"{date(2020, 1, 1) + timedelta(number):%Y%m%d}"
        heads = [*range(len(asked)), *random.integers(entities, size=2000 if number else 2 * entities)]
        (folder / "slices" / label).mkdir(parents=True)
        rows = (f"e{head}\tr{head % 5}\te{random.integers(entities)}\n" for head in heads)
        (folder / "slices" / label / "part.tsv").write_text("".join(rows))
        return gm.stream.run(folder / "config.yaml", until=label)["version"]

    first = publish(0)
    with serving(folder / "out") as server:
        bodies = [{"ids": asked[:8]}, {"ids": asked}]  # One is answered on the event loop, and one on a thread.
        wrk, lags = start_wrk(folder, f"{server['url']}/v1/embed", bodies, 16, 3600, folder / "answers"), []
        try:
            for number in range(1, args.versions + 1):
                version, published = publish(number), time.perf_counter()
                while ask(server["url"], "/healthz")["version"] != version:
                    time.sleep(0.005)
                lags.append(time.perf_counter() - published)
            time.sleep(0.2)
        finally:
            wrk.send_signal(SIGINT)
        print(HEADER)
        figures = report("8 or 48 embeddings, 16 connections, beside the trainer", wrk)
    subscriber, truth = gm.stream.Subscriber(folder / "out", version=first), {}
    for number in range(first, version + 1):
        subscriber.refresh(number)
        truth[number] = subscriber.model.lookup("entities", asked)
    assert all((truth[number] != truth[number - 1]).any(1).all() for number in range(first + 1, version + 1))
    checked, mixed, versions = 0, 0, set()
    for line in (folder / "answers").read_text().splitlines():
        count, body = line.split(" ", 1)
        answer = json.loads(body)
        if "error" not in answer:
            rows = np.array([one["embedding"] for one in answer["embeddings"]], np.float32)
            mixed += int(count) * (not np.array_equal(rows, truth[answer["version"]][: len(rows)]))
            checked += int(count)
            versions.add(answer["version"])
    print(f"\n{checked:,} answers from {len(versions)} versions were compared bit for bit, and {mixed} differed.")
    print(f"A version was served {1e3 * np.median(lags):.0f} ms after the trainer returned, at the median.")
    sys.exit(bool(mixed or figures["failed"] or len(versions) <= args.versions))


def schemathesis(args, folder):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    statuses = []
    for path in args.paths:
        with serving(path) as server:
            flags = ["--checks", checks, "--max-examples", str(args.examples), "--seed", "0"]
            command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server['url']}/openapi.json", *flags]
            finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        summary = re.search(r"\d+ generated.*", finished.stdout)
        print(f"{path}: {finished.stdout if finished.returncode or not summary else summary[0]}", flush=True)
        statuses.append(finished.returncode)
    sys.exit(max(statuses))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {job: commands.add_parser(job.__name__) for job in (lookups, swaps, schemathesis)}
    for job, own in parsers.items():
        own.set_defaults(job=job)
    parsers[lookups].add_argument("run", type=Path)
    parsers[lookups].add_argument("--seconds", type=int, default=10)
    parsers[lookups].add_argument("--index", action="store_true")
    parsers[swaps].add_argument("--versions", type=int, default=100)
    parsers[schemathesis].add_argument("paths", nargs="+")
    parsers[schemathesis].add_argument("--examples", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.job(args, Path(folder))


if __name__ == "__main__":
    main()
