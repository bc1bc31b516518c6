"""Bad requests, limits, access, overload, the OpenAPI document and the command."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from graphmill.serve.services.base import Service
from tests.serving import Client, eventually, serving

TOKEN = "a-token-of-24-characters"
NODE = {"features": [0] * 12}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("predict", b"", 400, "not JSON"),
        ("predict", b"ids=1", 400, "not JSON"),
        ("predict", b'{"ids": ["\xff"]}', 400, "UTF-8"),
        ("predict", b'{"ids": ["\\ud800"]}', 400, "not JSON"),
        ("predict", b'{"nodes": [{"features": [NaN]}]}', 400, "not JSON"),
        ("predict", b'{"ids": ' + b"[" * 100_000, 422, "$.ids[0]"),
        ("predict", b'{"ids": [' + b"9" * 5000 + b"]}", 422, "$.ids[0]"),
        ("predict", {"id": ["n7"]}, 422, "Did you mean 'ids'?"),
        ("predict", {"ids": "n7"}, 422, "Expected `array"),
        ("predict", {"ids": [1.5]}, 422, "$.ids[0]"),
        ("predict", {}, 422, "has no query"),
        ("predict", {"ids": [], "nodes": []}, 422, "has ids and nodes"),
        ("predict", {"ids": ["n7"] * 1001}, 422, "1,001 ids are over the limit of 1,000"),
        ("predict", {"ids": ["n7", 7, "x"]}, 404, "no node has the id '7', nor 1 more"),
        ("predict", {"edges": []}, 422, "not for edges"),
        ("predict", {"nodes": [NODE, {"features": [1]}]}, 422, "nodes[1]: has 1 features. Give a list of 12"),
        ("predict", {"nodes": [{"features": [1e39] * 12}]}, 422, "too large"),
        ("predict", {"nodes": [{"active": [12]}]}, 422, "counted from 0"),
        ("predict", {"nodes": [NODE | {"neighbors": ["x"]}]}, 404, "no node has the id 'x'"),
        ("predict", {"nodes": [NODE | {"neighbors": ["n7"] * 100_001}]}, 422, "limit of 100,000"),
        ("similar", {"ids": ["n7"], "k": 0}, 422, "$.k"),
        ("similar", {"ids": ["n7"], "k": 10**30}, 422, "k is over the limit of 1,000"),
        ("similar", {"ids": ["n7"] * 101, "k": 1000}, 422, "101,000 matches"),
        ("complete", {"triples": []}, 422, "It answers /v1/predict, /v1/explain, /v1/embed, /v1/similar"),
        ("predicts", {}, 404, "Did you mean '/v1/predict'?"),
        ("model", {}, 405, "GET"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(nodes, route, body, status, message):
    response = nodes.send("POST", f"/v1/{route}", body)
    assert (response.status, response.headers["content-type"]) == (status, "application/json")
    assert message in json.loads(response.content)["error"]


def test_unknown_ids_are_listed_or_passed_over(nodes):
    assert json.loads(nodes.send("POST", "/v1/embed", {"ids": ["x", "n7", 3]}).content)["unknown"] == ["x", 3]
    answer = nodes.ask("predict", ids=["x", "n7", "x"], skip_unknown=True)
    assert (answer["unknown"], answer["predictions"]) == (["x"], nodes.ask("predict", ids=["n7"])["predictions"])
    lonely = nodes.ask("predict", nodes=[NODE | {"neighbors": ["x"]}], skip_unknown=True)
    assert lonely["predictions"] == nodes.ask("predict", nodes=[NODE])["predictions"]
    assert nodes.ask("similar", ids=["x"], skip_unknown=True)["results"] == []
    assert nodes.ask("similar", ids=["n7"], candidates=[])["results"] == [{"id": "n7", "matches": []}]
    assert nodes.send("POST", "/v1/predict", b'\xef\xbb\xbf{"ids": ["n7"]}').status == 200


def test_a_large_or_slow_body_and_a_long_search_are_refused(node_run, monkeypatch):
    monkeypatch.setattr("graphmill.serve.limits.BODY_SECONDS", 0.3)
    monkeypatch.setattr("graphmill.serve.services.base.MAX_PRODUCTS", 3 * 300 * 16)
    with serving(node_run, max_body=100) as client:
        assert "limit of 100 B" in client.refusal("predict", 413, ids=["n7"] * 30)
        assert client.send("POST", "/v1/predict", iter([b" " * 60] * 2)).status == 413  # in chunks, of no stated length
        assert client.send("POST", "/v1/predict", iter([b'{"ids":', b'["n7"]}'])).status == 200
        assert client.send("POST", "/v1/predict", b"{", **{"Content-Length": "50"}).status == 408
        assert "takes 3 queries at a time" in client.refusal("similar", ids=["n7"] * 4)


def test_overload_is_shed_while_lookups_go_on(node_run, monkeypatch):
    monkeypatch.setattr("graphmill.serve.workers.thread_count", lambda: 2)
    monkeypatch.setattr("graphmill.serve.limits.WAIT_SECONDS", 60)
    with serving(node_run, max_queue=1) as client, ThreadPoolExecutor(3) as clients:
        release, entered, similar = threading.Event(), [], Service.similar
        monkeypatch.setattr(Service, "similar", lambda *args: entered.append(1) or (release.wait() and similar(*args)))
        try:
            sent = [clients.submit(client.send, "POST", "/v1/similar", {"ids": ["n7"]}) for _ in range(2)]
            eventually(lambda: len(entered) == 2)
            monkeypatch.setattr("graphmill.serve.limits.WAIT_SECONDS", 0)  # The next one waits too long.
            sent.append(clients.submit(client.send, "POST", "/v1/similar", {"ids": ["n7"]}))
            eventually(lambda: b"graphmill_serve_pending 3.0" in client.send("GET", "/metrics").content)
            shed = client.send("POST", "/v1/similar", {"ids": ["n7"]})
            assert (shed.status, shed.headers["retry-after"]) == (503, "1")
            assert client.ask("predict", ids=["n7"])["predictions"] and client.get("/healthz")
        finally:
            release.set()
        assert [one.result().status for one in sent] == [200, 200, 503]
        families = {
            one.name: one for one in text_string_to_metric_families(client.send("GET", "/metrics").content.decode())
        }
    counts = {tuple(one.labels.values()): one.value for one in families["graphmill_serve_requests"].samples}
    assert (counts["/v1/similar", "200"], counts["/v1/similar", "503"]) == (2, 2)
    assert families["graphmill_serve_pending"].samples[0].value == 0


def test_a_token_guards_all_that_tells_of_the_data(node_run):
    with serving(node_run, token=TOKEN) as client:
        for method, path in ("POST", "/v1/predict"), ("GET", "/v1/model"), ("GET", "/metrics"):
            for wrong in "", TOKEN, f"Bearer {TOKEN}x", "Bearer \xe9", f"Basic {TOKEN}":
                response = client.send(method, path, {"ids": []}, Authorization=wrong)
                assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
            assert (
                client.send(method, path, {"ids": []}, Authorization=f"bearer {TOKEN}", Host="models.example").status
                == 200
            )
        assert client.get("/healthz") and client.send("GET", "/").status == 200
        assert '"007"' not in json.dumps(client.get("/openapi.json"))


def test_without_a_token_only_loopback_names_are_answered(nodes):
    names = "localhost:1", "[::1]:80", "127.0.0.1", "shop.example", "localhost.shop.example:80"
    assert [nodes.send("GET", "/v1/model", Host=name).status for name in names] == [200, 200, 200, 403, 403]


def test_the_command_refuses_before_it_loads(cli, node_run, tmp_path, monkeypatch):
    monkeypatch.delenv("GRAPHMILL_TOKEN", raising=False)
    assert "needs a token" in cli("serve", tmp_path, "--host", "0.0.0.0").error
    (tmp_path / "token").write_text("short\n")
    assert f"{tmp_path / 'token'}: a token is" in cli("serve", node_run, "--token-file", tmp_path / "token").error
    assert "but a store" in cli("serve", node_run.parent / "store", "--port", 0).error
    assert "--score: does not apply" in cli("serve", node_run, "--port", 0, "--score", "a.py:b").error
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in cli("serve", node_run, "--port", taken.getsockname()[1]).error
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Install graphmill with its extra `serve`" in cli("serve", node_run).error


def test_a_run_without_times_is_not_served_as_of_one(cli, node_run, triple_run):
    for run in node_run, triple_run:
        assert "--as-of" in cli("serve", run, "--port", 0, "--as-of", 5).error


def test_the_command_serves_until_it_is_stopped(spawn, triples, triple_run, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n", "utf-16")  # as PowerShell writes it
    process = spawn("serve", triple_run, "--port", 0, "--json", "--token-file", tmp_path / "token")
    ready = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
    client = Client(ready["url"])
    assert client.url.startswith("http://127.0.0.1:") and client.send("GET", "/v1/model").status == 401
    assert client.send("GET", "/v1/model", Authorization=f"Bearer {TOKEN}").status == 200
    assert client.get("/healthz")["version"] == ready["version"] == triples.get("/healthz")["version"]
    process.send_signal(signal.SIGTERM)
    assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)


def test_schemathesis_finds_no_fault_and_no_undocumented_answer(nodes, tmp_path):
    """benchmarks/serve.py runs it for longer, on every kind of model."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = f"--checks {checks} --phases examples,fuzzing --max-examples 15 --generation-deterministic"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{nodes.url}/openapi.json", *flags.split()]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0 and "Tested: 10" in finished.stdout, finished.stdout + finished.stderr
