"""Following a stream."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import graphmill as gm
from graphmill.models.gnn.stream_model import StreamModel
from graphmill.runtime.ranks import Ranks
from graphmill.sources.segment_reader import SegmentReader
from graphmill.store.records import hash_ids, strings
from graphmill.stream.ledger import read_ledger
from tests.serving import eventually, listed, serving
from tests.stream.test_nodes import EDGES, GNN, put_communities
from tests.streams import KGE, configure, day, put, put_days, triples

IDS = [f"e{number}" for number in range(0, 60, 3)]


def catch_up(client, folder):
    latest = read_ledger(folder).versions[-1].number
    eventually(lambda: client.source.version == latest)
    return latest


def test_every_answer_is_of_the_one_version_that_it_names(tmp_path):
    put_days(tmp_path, 12, rows=300)
    config, out = (
        configure(tmp_path, executor=[KGE], publish={"base_every": "5d", "keep_bases": 9}),
        tmp_path / "published",
    )
    gm.stream.run(config, until=day(0))
    done = threading.Event()
    with serving(out) as client, ThreadPoolExecutor(2) as clients:

        def keep_asking(ids):
            answers = []
            while not done.wait(0.005):
                answers.append(client.ask("embed", ids=ids))
            return [*answers, client.ask("embed", ids=ids)]

        asking = [clients.submit(keep_asking, ids) for ids in (IDS, IDS * 2)]  # on the event loop, and on a thread
        try:
            for number in range(1, 12):
                gm.stream.run(config, until=day(number))
                catch_up(client, out)
            gm.stream.rollback(out, version=3)
            last = catch_up(client, out)
        finally:
            done.set()
        seen = [one.result() for one in asking]
    rows = {
        number: gm.stream.Subscriber(out, version=number).model.lookup("entities", IDS) for number in range(1, last + 1)
    }
    for answers in seen:
        versions = [answer["version"] for answer in answers]
        assert versions == sorted(versions) and len(set(versions)) > 6 and versions[-1] == last
        for answer in answers:
            np.testing.assert_array_equal(
                [row["embedding"] for row in answer["embeddings"][:20]], rows[answer["version"]]
            )


def test_a_request_under_way_keeps_its_version(tmp_path):
    put_days(tmp_path, 4)
    config, out = configure(tmp_path, executor=[KGE]), tmp_path / "published"
    gm.stream.run(config, until=day(0))
    with serving(out) as client:
        with client.source.hold() as service:
            before = service.id_table(None).rows.copy()
            gm.stream.run(config, until=day(1))
            catch_up(client, out)
            gm.stream.run(config, until=day(3))
            threading.Event().wait(0.3)
            np.testing.assert_array_equal(service.id_table(None).rows, before)
        assert catch_up(client, out) == 4


def test_it_waits_for_a_model_and_outlives_damage_and_a_new_stream(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("graphmill.serve.model_source.RETRY_SECONDS", 0.05)
    put_days(tmp_path, 3, rows=400)
    out = tmp_path / "published"
    gm.stream.run(configure(tmp_path, executor=[KGE | {"epochs": 0}]), until=day(0))
    with serving(out) as client:
        assert client.send("GET", "/healthz").status == 503
        assert "no trained model yet" in client.refusal("embed", 503, ids=IDS)
        gm.stream.run(configure(tmp_path, executor=[KGE]), until=day(1))
        good = catch_up(client, out)
        shutil.copytree(out, tmp_path / "next")
        gm.stream.run(configure(tmp_path, executor=[KGE], out="next"), until=day(2))
        for file in (tmp_path / "next").glob("*/*.safetensors"):
            if not (copy := out / file.relative_to(tmp_path / "next")).exists():
                shutil.copy(file, copy)
        delta = read_ledger(tmp_path / "next").versions[-1].delta.name
        (out / delta).write_bytes((out / delta).read_bytes()[:-4] + b"oops")
        shutil.copy(tmp_path / "next/stream.json", out / "new.json").replace(out / "stream.json")
        eventually(lambda: client.source.failures > 1)
        assert (
            client.ask("embed", ids=IDS)["version"] == good
            and caplog.text.count(f"version {good} is still served") == 1
        )
        shutil.copy(tmp_path / "next" / delta, out / "mended").replace(out / delta)
        assert catch_up(client, out) == good + 1
        shutil.rmtree(out)
        assert len(client.vectors(ids=["e3"])[0]) == 16
        gm.stream.run(configure(tmp_path, executor=[KGE | {"dim": 8}]), until=day(0))
        eventually(lambda: len(client.vectors(ids=["e3"])[0]) == 8)


@pytest.mark.parametrize("reciprocal", [False, True])
def test_completions_follow_the_published_rows_and_the_store(tmp_path, reciprocal):
    put_days(tmp_path, 3)
    gm.stream.run(configure(tmp_path, executor=[KGE | {"reciprocal": reciprocal}]), until=day(2))
    model, known = gm.stream.Subscriber(tmp_path / "published").model, {row for at in range(3) for row in triples(at)}
    head, relation, tail = min(known)
    names, rows = model.ids("entities"), model.rows("entities")
    with serving(tmp_path / "published") as client:
        for triple, given, table, answer in (
            ({"head": head}, head, "relations", tail),
            ({"tail": tail}, tail, "relations.inverse" if reciprocal else "relations", head),
        ):
            scores = rows @ (model.lookup("entities", [given]) * model.lookup(table, [relation]))[0]
            query = {"triples": [triple | {"relation": relation}], "k": 100}
            best = names[np.argsort(-scores)].tolist()
            assert listed(client.ask("complete", **query)["results"][0]) == (
                best,
                pytest.approx(np.sort(scores)[::-1], abs=1e-4),
            )
            assert listed(client.ask("complete", **query, exclude_known=True)["results"][0])[0] == [
                n for n in best if n != answer
            ]


def test_an_index_of_an_earlier_version_gives_this_ones_ids_and_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("graphmill.serve.index.LEAST_RECALL", 0)
    monkeypatch.setattr("graphmill.serve.index.REBUILD_PAUSE", 1e9)
    put_days(tmp_path, 5, rows=400, drift=1)
    config, out = configure(tmp_path, executor=[KGE], embedding={"max_age": 1}), tmp_path / "published"
    gm.stream.run(config, until=day(1))
    with serving(out, index_from=10) as client:
        eventually(lambda: not client.ask("similar", ids=["e45"], k=2)["exact"])
        before = listed(client.ask("similar", ids=["e45"], k=1000, exact=True)["results"][0])[0]
        gm.stream.run(config, until=day(4))
        catch_up(client, out)
        answer = client.ask("similar", ids=["e45"], k=2, similarity="cosine")
        found, scores = listed(answer["results"][0])
        assert listed(client.ask("similar", ids=["e45"], candidates=found)["results"][0]) == (
            found,
            pytest.approx(scores),
        )
        assert not answer["exact"] and client.refusal("embed", 404, ids=["e1"])
        new = client.ask("similar", ids=["e45"], k=10, exact=True)["results"][0]["matches"]
        new = [match["id"] for match in new if match["id"] not in before]
        for name in new[:3]:  # Ids that came after the index are found too.
            assert name in listed(client.ask("similar", ids=["e45"], k=10)["results"][0])[0]
        assert new


@pytest.mark.parametrize(
    ("features", "options"), [(True, {"scaling": "standard"}), (False, {"dim": 8, "model": "gcn"})]
)
def test_a_node_classifier_answers_as_the_stream_evaluates(tmp_path, features, options):
    put_communities(tmp_path, 3, features)
    config, out = (
        configure(tmp_path, EDGES | {"undirected": False}, [GNN | options | {"fanout": [-1, -1]}]),
        tmp_path / "published",
    )
    gm.stream.run(config, until=day(1))
    with serving(out) as client:
        assert client.ask("predict", ids=["n3"])["predictions"][0]["prediction"] in "ab"
        client.refusal("predict", 404, ids=["n100"])
        gm.stream.run(config, until=day(2))
        catch_up(client, out)
        ids, model = ["n100", "n3", "n50", "n3"], gm.stream.Subscriber(out).model
        served = client.ask("predict", ids=ids)["predictions"]
        assert len(client.ask("similar", ids=["n3"], k=500)["results"][0]["matches"]) == 119
        node = {"neighbors": ["n3", "n100"], **({"features": [1, 1, 1]} if features else {})}
        served += client.ask("predict", nodes=[node])["predictions"]
    # The stream takes the new node in, and learns nothing more.
    put(tmp_path, day(3), [("src", "dst"), ("n3", "new"), ("n100", "new")], "edges.tsv")
    if features:
        put(tmp_path, day(3), [("id", "f0", "f1", "f2"), ("new", 1, 1, 1)], "nodes.tsv")
    gm.stream.run(config, until=day(3))
    history, ids = SegmentReader(out / "store"), strings([*ids, "new"])
    history.show(read_ledger(out).store)
    network = StreamModel(model.notes, model.weights, history, partial(model.lookup, "nodes"))
    logits = network.logits(network.source(ids, hash_ids(ids), None, Ranks(), 0))
    assert [row["prediction"] for row in served] == [model.notes["classes"][at] for at in logits.argmax(1)]
    assert [row["score"] for row in served] == pytest.approx(np.exp(logits).max(1) / np.exp(logits).sum(1), abs=1e-4)


def test_a_search_of_a_large_graph_is_computed_over_several_requests(tmp_path, monkeypatch):
    put_communities(tmp_path, 3)
    gm.stream.run(configure(tmp_path, EDGES, [GNN | {"epochs": 1, "first_epochs": 1}]), until=day(2))
    with serving(tmp_path / "published") as client:
        expected = listed(client.ask("similar", ids=["n3"], k=5)["results"][0])
        by_name, in_order = ({"features": one} for one in ({"f0": 1, "f1": 1, "f2": 1}, [1, 1, 1]))
        assert client.vectors(nodes=[by_name]) == client.vectors(nodes=[in_order])
    monkeypatch.setattr("graphmill.serve.limits.FILL_SECONDS", 0)
    monkeypatch.setattr("graphmill.prediction.gnn.published._BATCH", 50)
    with serving(tmp_path / "published", index_from=10) as client:
        for done in 50, 100:
            assert f"{done} of this version's 120 nodes" in client.refusal("similar", 503, ids=["n3"])
        answer = client.ask("similar", ids=["n3"], k=5)
    assert answer["exact"] and listed(answer["results"][0]) == (expected[0], pytest.approx(expected[1], abs=1e-5))
