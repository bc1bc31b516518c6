"""Serving a run of `graphmill train`."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.serve import limits
from graphmill.serve.limits import Limits
from graphmill.serve.messages import Predict
from graphmill.serve.model_source import open_model_source
from tests.browser import check_layout
from tests.searches import CUT, churn, searched  # noqa: F401
from tests.serving import listed, serving

# ruff: noqa: F811


def same(rows, table):
    wanted = table.drop_columns([name for name in table.column_names if name == "time"]).to_pylist()
    assert [{name: row[name] for name in wanted[0]} for row in rows] == [*map(pytest.approx, wanted)]


def test_answers_are_those_of_predict_from_many_threads_and_whatever_comes_later(churn, monkeypatch):
    monkeypatch.setattr(limits, "AHEAD_SECONDS", 0)  # The threads then compute the usual answers too.
    run, times = churn / "run", [None, "2025-03-01", CUT]
    ids = gm.predict(run, at=CUT)["id"].to_pylist()[::-1]
    wanted = {at: gm.predict(run, ids=ids, at=at) for at in times}
    assert len({tuple(table["probability"].to_pylist()) for table in wanted.values()}) == 3
    with serving(run) as client, ThreadPoolExecutor(6) as pool:
        asked = [(at, start) for start in range(0, 24, 4) for at in times]
        answers = pool.map(lambda one: client.ask("predict", ids=ids[one[1] : one[1] + 6], at=one[0]), asked)
        for (at, start), answer in zip(asked, answers, strict=True):
            same(answer["predictions"], wanted[at].slice(start, 6))
            assert answer["predictions"][0].get("time") == at
        later = client.ask("predict", ids=ids, at=CUT)
    with serving(run, store=churn / "early") as client:
        early = client.ask("predict", ids=ids, at=CUT)
    assert early["predictions"] == later["predictions"] and early["version"] != later["version"]
    with open_model_source(run, Limits(), None, None, CUT).hold() as service:  # --as-of
        same(service.predict(Predict(ids=ids)).predictions, wanted[CUT])


def test_an_id_is_explained_and_what_the_run_cannot_answer_is_refused(churn, nodes, page):
    with serving(churn / "run") as client:
        examples = client.get("/v1/model")["examples"]
        assert list(examples) == ["predict", "explain"] and "/v1/explain" in client.get("/openapi.json")["paths"]
        assert client.ask("predict", **examples["predict"][1])["predictions"]
        (found,) = client.ask("explain", ids=[3], at=CUT, k=4)["explanations"]
        assert found | {"run": str(churn / "run")} == gm.explain(churn / "run", 3, at=CUT, top=4) and found["features"]
        assert "tried no network" in client.refusal("embed", ids=[3])
        assert "at 7: is not a time" in client.refusal("predict", ids=[3], at=7)
        assert "no customers has the id 'x'" in client.refusal("explain", 404, ids=["x"])
        assert "limit of 20" in client.refusal("explain", ids=[3] * 21)
        assert "only for the rows of its store" in client.refusal("predict", nodes=[{}])
        assert b'route="/v1/explain"' in client.send("GET", "/metrics").content
        page.goto(client.url)
        page.fill("[name=ids]", "3")
        page.fill("[name=at]", CUT)
        page.click("#send")
        expect(page.locator(".why h3")).to_contain_text(f"3 at {CUT}")
        expect(page.locator(".why")).to_contain_text(found["features"][0]["feature"])
        expect(page.locator(".picture .node").first).to_have_text("{table} {id}".format(**found["rows"][0]))
        check_layout(page, "churn")
    assert "--as-of" in nodes.refusal("predict", ids=["007"], at=CUT)


def test_embeddings_and_new_nodes_come_from_the_best_network_and_never_from_a_replaced_run(searched, tmp_path):
    run, ids = shutil.copytree(searched, tmp_path / "run"), [5, 0, 199]
    rows = np.stack(gm.predict(run, embeddings=True)["embedding"].to_numpy(zero_copy_only=False))
    with serving(run) as client, serving(run) as other:
        same(client.ask("predict", ids=ids)["predictions"], gm.predict(run, ids=ids))
        assert "without times" in client.refusal("predict", ids=ids, at=CUT)
        np.testing.assert_allclose(client.vectors(ids=ids), rows[ids], atol=1e-4)
        unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        near = client.ask("similar", ids=[5], k=3)
        np.testing.assert_allclose(listed(near["results"][0])[1], np.sort(unit @ unit[5])[::-1][1:4], atol=1e-4)
        assert near["version"] == client.get("/healthz")["version"]
        (new,) = client.ask("predict", nodes=[{"features": [0.5] * 12, "neighbors": [1, 2]}])["predictions"]
        assert new["model"].startswith("gcn_ns")
        record = RunFolder(run).read_record()
        record.settings["seed"] = 1
        RunFolder(run).write_record(record)
        assert "replaced" in other.refusal("embed", 503, ids=ids)


def test_edges_are_asked_by_their_own_ids_at_their_own_times(shop):
    run = shop.run("fraud", model=["trees"], budget="3s")["run"]
    wanted = gm.predict(run).take([1100, 3, 700])
    with serving(run) as client:
        same(client.ask("predict", ids=wanted["id"].to_pylist())["predictions"], wanted)
        assert "its own time" in client.refusal("predict", ids=["t3"], at=CUT)
        assert client.ask("explain", ids=["t3"])["explanations"][0]["source"] == wanted["source"][1].as_py()
        example = client.get("/v1/model")["examples"]["predict"][-1]
        assert client.ask("predict", **example)["predictions"][0]["source"] == example["edges"][0]["source"]
