"""Knowledge-graph runs answer as `kge predict` does, and large tables by an index of measured recall."""

import shutil
import threading

import numpy as np
import pytest

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.serve.index import MOST_SCANNED, Index
from tests.serving import eventually, listed, serving

ANN, HOME = "Person::p1", "lives in"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exclude_known": True},
        {"candidate_type": "Town"},
        {"candidates": ["Town::1", "Town::2"], "exclude_known": True},
    ],
)
def test_completions_are_those_of_predict(triples, triple_run, options):
    asked = {"tail": {"head": ANN, "relation": HOME}, "head": {"relation": "knows", "tail": ANN}}
    results = triples.ask("complete", triples=list(asked.values()), k=5, **options)["results"]
    for (part, triple), result in zip(asked.items(), results, strict=True):
        table = gm.kge.load(triple_run).predict(**triple, k=5, **options)
        assert listed(result) == (table[part].to_pylist(), pytest.approx(table["score"].to_pylist(), abs=1e-5))
        assert result[part] is None and triple.items() <= result.items()


def test_relations_scores_predictions_and_neighbours(triples, triple_run):
    model, whole = gm.kge.load(triple_run), {"head": ANN, "relation": HOME, "tail": "Town::1"}
    scored, found = triples.ask("complete", triples=[whole, {"head": ANN, "tail": "Town::1"}], exclude_known=True)[
        "results"
    ]
    assert scored["score"] == pytest.approx(model.score(**whole)[0])
    assert listed(found)[0] == model.predict(head=ANN, tail="Town::1", exclude_known=True)["relation"].to_pylist()
    assert HOME not in listed(found)[0]
    best = max(model.predict(head=ANN, relation=model.relations, k=1).to_pylist(), key=lambda row: row["score"])
    wanted = {"id": ANN, "prediction": best["tail"], "score": best["score"], "relation": best["relation"]}
    assert triples.ask("predict", ids=[ANN])["predictions"] == [pytest.approx(wanted)]
    assert listed(triples.ask("similar", ids=[ANN])["results"][0])[0] == model.similar(ANN)["similar"].to_pylist()
    np.testing.assert_array_equal(triples.vectors(ids=model.relations, type="relation"), model.relation_embeddings)
    assert "lacks more than one part" in triples.refusal("complete", triples=[{"head": ANN}])
    assert "no relation has the id 'eats'" in triples.refusal("complete", 404, triples=[whole | {"relation": "eats"}])
    skipped = triples.ask("complete", triples=[whole | {"head": "x"}, whole], skip_unknown=True)
    assert (skipped["unknown"], skipped["results"]) == (["x"], [scored])


def test_only_exclude_known_needs_the_store(family, tmp_path):
    shutil.copytree(family, tmp_path / "store")
    gm.kge.train(tmp_path / "store", tmp_path / "run", dim=16, max_steps=1, evaluate=False)
    shutil.rmtree(tmp_path / "store")
    query = {"triples": [{"head": ANN, "relation": HOME}]}
    with serving(tmp_path / "run") as client:
        assert client.ask("complete", **query)["results"][0]["matches"]
        assert "--store" in client.refusal("complete", **query, exclude_known=True)


def with_rows(folder, rows):
    """A DistMult run whose entities have these rows."""
    heads = np.arange(len(rows))
    gm.from_triples(np.stack([heads, 0 * heads, np.roll(heads, 1)], 1)).save(folder / "store")
    settings = {"model": "distmult", "dim": rows.shape[1], "reciprocal": False, "max_steps": 1, "evaluate": False}
    gm.kge.train(folder / "store", folder / "run", **settings)
    RunFolder(folder / "run").write_model(
        {"entities": rows.astype(np.float32), "relations": np.ones((1, rows.shape[1]), np.float32)}
    )
    return folder / "run"


def settled(client, count):
    indexes = client.get("/v1/model")["indexes"]
    return len(indexes) == count and all(index["state"] != "building" for index in indexes) and indexes


def test_an_index_finds_what_it_says_and_keeps_exact_scores(tmp_path):
    random = np.random.default_rng(0)
    rows = random.standard_normal((60, 16))[random.integers(60, size=4000)] + 0.4 * random.standard_normal((4000, 16))
    ids = list(range(100, 200))
    queries = {
        "similar": {"ids": ids},
        "complete": {"triples": [{"head": one, "relation": 0} for one in ids], "exclude_known": True},
    }
    with serving(with_rows(tmp_path, rows), index_from=1000) as client:
        exact = {route: client.ask(route, **query) for route, query in queries.items()}  # They start the building.
        for index, (route, query) in zip(eventually(lambda: settled(client, 2)), queries.items(), strict=True):
            answer, hits = client.ask(route, **query), 0
            assert (index["state"], exact[route]["exact"], answer["exact"]) == ("ready", True, False)
            for ours, truth in zip(answer["results"], exact[route]["results"], strict=True):
                ours, truth = (dict(zip(*listed(one), strict=True)) for one in (ours, truth))
                assert len(ours) == 10 and all(
                    ours[one] == pytest.approx(truth[one]) for one in ours.keys() & truth.keys()
                )
                hits += len(ours.keys() & truth.keys())
            assert (
                hits / 1000 == pytest.approx(index["recall"], abs=0.03) and hits > 930 and index["scanned_share"] < 0.2
            )
            assert client.ask(route, **query, exact=True) == exact[route]
        assert len(client.ask("similar", ids=[5], k=1000)["results"][0]["matches"]) == 1000
        assert b'index_recall{index="completions"}' in client.send("GET", "/metrics").content


def test_an_index_reports_the_rows_that_it_scans_when_its_lists_are_uneven():
    faiss = pytest.importorskip("faiss")
    random = np.random.default_rng(0)
    rows = random.standard_normal((4000, 32)).astype(np.float32)
    rows[:1600] *= 0.001  # A crowd that lands in a few lists.
    rows[:800] = 0
    index, queries = Index(rows, None, "l2", threading.Event()), rows[::20]
    index.tune(rows, queries)
    faiss.cvar.indexIVF_stats.reset()
    list(index.shortlists(queries, 1, np.zeros(len(queries), np.int64), None))
    assert index.scanned_share == pytest.approx(faiss.cvar.indexIVF_stats.ndis / (len(queries) * len(rows)), rel=0.02)
    assert 1.5 * index.probes / index.lists < index.scanned_share <= MOST_SCANNED


def test_an_index_of_poor_recall_is_not_used(tmp_path):
    with serving(with_rows(tmp_path, np.random.default_rng(0).standard_normal((1000, 128))), index_from=1000) as client:
        client.ask("similar", ids=[0])
        (index,) = eventually(lambda: settled(client, 1))
        assert index["state"] == "unused" and index["recall"] < 0.9 and client.ask("similar", ids=[0])["exact"]
