"""Downloads, from a server on loopback."""

import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from graphmill.ingest import download


def archive(*extra, edges="0,1\n1,2\n"):
    files = {"raw/edge": edges, "raw/num-node-list": "3\n", "raw/node-label": "0\n1\n0\n", "split/s/train": "0\n1\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, text in files.items():
            zipped.writestr(f"set/{name}.csv.gz", gzip.compress(text.encode()))
        for member in extra:
            zipped.writestr(member, "x")
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        step = server.plan.pop(0) if server.plan else server.otherwise
        if isinstance(step, str):
            return self.send_error(int(step))
        tag = f'"{hashlib.sha256(server.content).hexdigest()}"'
        resumes = server.ranges and self.headers["Range"] and self.headers["If-Range"] == tag
        start, size = int(self.headers["Range"][6:-1]) if resumes else 0, len(server.content)
        self.send_response(206 if resumes else 200)
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.send_header("Content-Length", str(size - start))
        self.send_header("ETag", tag)
        self.end_headers()
        return self.wfile.write(server.content[start:][:step])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """`plan` lists what each request gets: so many bytes, an error status as text, or None for everything."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.plan, server.otherwise, server.requests, server.ranges = archive(), [], None, [], True
        monkeypatch.setenv("GRAPHMILL_MIRROR", f"http://127.0.0.1:{server.server_port}/ogb/")
        monkeypatch.setenv("GRAPHMILL_DATASETS", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "_PAUSES", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


PRODUCTS = "--dataset", "ogbn-products"


def test_downloads_once_and_records_the_digest(imported, server, tmp_path):
    assert imported(*PRODUCTS).num_edges == imported(*PRODUCTS).num_edges == 4
    assert server.requests == [("/ogb/nodeproppred/products.zip", None)]
    assert imported.summary["report"]["dataset"]["sha256"] == hashlib.sha256(server.content).hexdigest()
    (tmp_path / "cache/ogbn-products/products.zip").write_bytes(archive(edges="0,1\n"))
    assert imported(*PRODUCTS).num_edges == 4
    assert "downloaded again" in imported.notices


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_transfer_goes_on(imported, server, ranges):
    server.plan, server.ranges = [100, "503", 150], ranges
    assert imported(*PRODUCTS).num_edges == 4
    assert [header for _, header in server.requests] == [None, *["bytes=100-"] * 2, f"bytes={250 if ranges else 150}-"]


@pytest.mark.parametrize(("edges", "expected"), [("0,1\n1,2\n", 4), ("2,0\n", 2)])
def test_a_later_run_goes_on_unless_the_file_has_changed(imported, refused, server, edges, expected):
    server.plan, server.otherwise = [100], "503"
    assert "go on from byte 100" in refused(*PRODUCTS)
    server.otherwise = None
    if expected == 2:
        server.content = archive(edges=edges)
    assert imported(*PRODUCTS).num_edges == expected
    assert server.requests[-1][1] == "bytes=100-"


def test_a_known_digest_is_enforced(imported, refused, server, tmp_path):
    assert "should be 49f85c80" in refused("--dataset", "ogbn-arxiv")
    assert not list(tmp_path.glob("cache/*/arxiv*"))
    assert imported("--dataset", "ogbn-arxiv", "--sha256", hashlib.sha256(server.content).hexdigest()).num_edges == 2


def test_without_a_digest_the_archive_is_checked_against_itself(refused, server):
    server.content = server.content[:60] + b"?" + server.content[61:]
    assert "fails its checksum" in refused(*PRODUCTS)
    server.content = b"<html>Please log in</html>"
    assert "not a whole zip archive" in refused(*PRODUCTS)


@pytest.mark.parametrize("member", ["set/raw/../../../../../escaped", "{}/escaped", "link"])
def test_an_archive_that_leads_out_is_refused(refused, server, tmp_path, member):
    info = zipfile.ZipInfo(member.format(tmp_path))
    info.external_attr = (0o120777 if member == "link" else 0o100644) << 16
    server.content = archive(info)
    assert "a link or a path outside" in refused(*PRODUCTS)
    assert not list(tmp_path.rglob("escaped"))


def test_wrong_names_and_addresses(refused, server):
    assert "Did you mean 'ogbn-products'" in refused("--dataset", "ogbn-product")
    assert "not a web address" in refused(*PRODUCTS, "--mirror", "some/folder")
    server.otherwise = "404"
    assert "404" in refused(*PRODUCTS)
    assert len(server.requests) == 1


def test_a_set_of_triples(imported, refused, server):
    files = {
        "entities.dict": "0\tb\n1\ta\n",
        "relations.dict": "0\tr\n",
        "train.txt": "a\tr\tb\n",
        "test.txt": "b\tr\tb\n",
    }
    assert "has no train.txt, so it is not wn18" in refused("--dataset", "wn18")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, text in files.items():
            zipped.writestr(f"FB15k-237/{name}", text)
    server.content = buffer.getvalue()
    graph = imported("--dataset", "fb15k237")
    assert (graph.ids.tolist(), graph.num_edges, imported.summary["held_out"]) == (["b", "a"], 1, {"test": 1})
    assert server.requests[-1] == ("/ogb/FB15k-237.zip", None)
    assert imported.summary["report"]["dataset"]["name"] == "FB15k-237"
