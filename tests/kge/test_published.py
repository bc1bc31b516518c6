"""A stream's latest version is asked as a run is."""

import subprocess
import sys

import numpy as np
import pytest

import graphmill as gm
from graphmill.prediction.kge.trained_model import open_triples
from tests.streams import KGE, configure, day, put_days, triples

KNOWN = {row for at in range(3) for row in triples(at)}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    put_days(folder := tmp_path_factory.mktemp("stream"), 3)
    gm.stream.run(configure(folder, executor=[KGE | {"reciprocal": True}]), until=day(2))
    return folder / "published"


def plain_scores(published, anchor, table, relation):
    """DistMult's, by entity."""
    model = gm.stream.Subscriber(published).model
    scores = model.rows("entities") @ (model.lookup("entities", [anchor]) * model.lookup(table, [relation]))[0]
    return dict(sorted(zip(model.ids("entities"), scores.tolist(), strict=True), key=lambda item: -item[1]))


@pytest.mark.parametrize(("given", "asked", "table"), [(0, "tail", "relations"), (2, "head", "relations.inverse")])
def test_predict_follows_the_published_rows_and_the_store(cli, published, given, asked, table):
    triple = min(KNOWN)
    query = "kge", "predict", published, "--tail" if given else "--head", triple[given], "--relation", triple[1]
    rows = cli(*query, "-k", 100, "--json").json["predictions"]
    plain = plain_scores(published, triple[given], table, triple[1])
    assert [(row[asked], row["score"]) for row in rows] == [(one, pytest.approx(plain[one], abs=1e-4)) for one in plain]
    unknown = cli(*query, "-k", 100, "--exclude-known", "--json").json["predictions"]
    assert [row[asked] for row in unknown] == [name for name in plain if name != triple[2 - given]]


def test_similar_export_and_python(cli, published, tmp_path):
    version, model = gm.stream.Subscriber(published).model, gm.kge.load(published)
    rows = version.rows("entities") / np.linalg.norm(version.rows("entities"), axis=1, keepdims=True)
    nearest = version.ids("entities")[np.argsort(-rows @ rows[version.find("entities", "e7")[0]])[1:6]]
    similar = cli("kge", "similar", published, "--entity", "e7", "-k", 5, "--json").json["similar"]
    assert [row["similar"] for row in similar] == nearest.tolist() and model.similar("e7", k=5).to_pylist() == similar
    assert cli("kge", "export", published, "--out", tmp_path, "--json").json["entities"] == 60
    np.testing.assert_array_equal(np.load(tmp_path / "entities.npy"), version.lookup("entities", model.entities))
    head, relation, tail = min(KNOWN)
    assert model.predict(head, None, tail, exclude_known=True)["relation"].to_pylist() == [*{"r0", "r1"} - {relation}]
    with pytest.raises(gm.InputError, match="a stream holds out no triples"):
        model.evaluate()


def test_an_entitys_prediction_is_its_likeliest_triple(published):
    predictor = open_triples(published, None, None)
    best = max(
        (score, name, tail)
        for name in ("r0", "r1")
        for tail, score in plain_scores(published, "e7", "relations", name).items()
    )
    wanted = {"id": "e7", "prediction": best[2], "score": pytest.approx(best[0]), "relation": best[1]}
    assert (predictor.version, predictor.predictions(["e3", "e7"]).to_pylist()[1]) == (3, wanted)


def test_what_a_stream_cannot_answer(cli, published, tmp_path):
    ask = "kge", "similar", "--entity", "e7"
    assert "--store: does not apply" in cli(*ask, published, "--store", published / "store").error
    assert "Did you mean 'e17'" in cli("kge", "similar", published, "--entity", "E17").error
    assert "but a stream's folder" in cli("kge", "eval", published).error
    put_days(tmp_path, 1)
    gm.stream.run(configure(tmp_path, executor=[KGE | {"epochs": 0}]), until=day(0))
    assert "no trained model" in cli(*ask, tmp_path / "published").error


def test_training_and_asking_load_no_torch(family, published, tmp_path):
    program = f"""
import sys, graphmill as gm
gm.kge.train({str(family)!r}, {str(tmp_path)!r}, dim=4, max_steps=2, mode="cpu-cpu")
gm.kge.load({str(tmp_path)!r}).predict("Town::1", "lies in", exclude_known=True)
gm.kge.load({str(published)!r}).predict("e7", "r0", exclude_known=True)
print("torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
