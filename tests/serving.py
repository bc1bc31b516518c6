"""A real server on a thread of the test's process, and a client for it."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from graphmill.serve.access import Access
from graphmill.serve.limits import Limits
from graphmill.serve.model_source import open_model_source
from graphmill.serve.server import Server, bound, url_of


class Client:
    def __init__(self, url, source=None):
        self.url, self.source = url, source

    def connect(self):
        return closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120))

    def send(self, method, path, body=None, **headers):
        """The response, with its `content`."""
        with self.connect() as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            response.content = response.read()
        return response

    def get(self, path):
        response = self.send("GET", path)
        assert response.status == 200, response.content
        return json.loads(response.content)

    def ask(self, route, **body):
        response = self.send("POST", f"/v1/{route}", body)
        assert response.status == 200, response.content
        return json.loads(response.content)

    def refusal(self, route, status=422, **body):
        response = self.send("POST", f"/v1/{route}", body)
        assert response.status == status, response.content
        return json.loads(response.content)["error"]

    def vectors(self, **body):
        return [row["embedding"] for row in self.ask("embed", **body)["embeddings"]]


@contextmanager
def serving(path, *, token=None, store=None, score=None, names=None, version=None, **limits):
    with (
        bound("127.0.0.1", 0) as listener,
        closing(open_model_source(Path(path), Limits(**limits), store, score, names=names, version=version)) as source,
    ):
        server = Server(source, Access("127.0.0.1", token), listener)
        client, thread = Client(url_of(listener), source), threading.Thread(target=server.run)
        thread.start()
        try:
            yield client
        finally:
            server.stop()
            thread.join()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def listed(result):
    """The ids and the scores of a result's matches."""
    return [match["id"] for match in result["matches"]], [match["score"] for match in result["matches"]]
