"""Categories, gaps and numeric labels in tables of nodes, and tables of edges that are examples."""

import numpy as np
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.recoding import with_encodings
from tests.ingest.helpers import features_of

EDGES = "a,b\nb,c\n"
NODES = "id,age,city,remark\na,10,Oslo,p\nb,,Rome,q\nc,30, Oslo ,r\nd,NA,,s\ne,20,Rome,t\n"
AGES = np.array([-10, 0, 10, 0, 0]) / np.std([10, 30, 20])
FEATURES = np.c_[AGES, [0, 1, 0, 1, 0], np.eye(3)[[1, 2, 1, 0, 2]]]  # age, its gaps, and the cities "", Oslo and Rome


def encoding_of(graph):
    return store_encodings(graph).nodes["node"]


def test_numbers_gaps_and_categories_become_features(imported):
    graph = imported(edges=EDGES, nodes=NODES)
    np.testing.assert_allclose(features_of(graph), FEATURES, atol=1e-6)
    assert imported.summary["missing_values"] == 2
    assert "not taken as features: 'remark'" in imported.notices


def test_parquet_nulls_and_dictionaries_give_the_same(imported):
    city = pa.array(["Oslo", "Rome", "Oslo", None, "Rome"]).dictionary_encode()
    table = {"id": list("abcde"), "age": [10, None, 30, None, 20], "city": city}
    np.testing.assert_allclose(features_of(imported(edges=EDGES, nodes=("n.parquet", table))), FEATURES, atol=1e-6)


def test_plain_numbers_are_stored_as_they_are(imported):
    assert features_of(imported(edges=EDGES, nodes="id,x\na,1\nb,2\nc,9\n")).tolist() == [[1], [2], [9]]


def test_flags_decide_what_is_a_category(imported, refused):
    nodes = "id,zip\na,10\nb,20\nc,10\n"
    assert features_of(imported("--categorical", "zip", edges=EDGES, nodes=nodes)).tolist() == [[1, 0], [0, 1], [1, 0]]
    assert features_of(imported("--categorical", "", edges=EDGES, nodes=NODES)).shape == (5, 2)
    assert "has no column 'town'" in refused("--categorical", "town", edges=EDGES, nodes=NODES)
    message = refused("--categorical", "zip", edges=EDGES, nodes=nodes, features=("x.npy", np.eye(3)))
    assert "--categorical" in message


def test_the_label_by_other_names_is_no_feature(imported):
    rows = "".join(f"{n},{n % 7},{'ab'[n % 2]},{'pq'[n % 2]},{'train' if n % 3 else 'test'}\n" for n in range(20))
    graph = imported(edges="0,1\n", nodes="id,x,label,kind,fold\n" + rows)
    assert [field.name for field in encoding_of(graph).fields] == ["x"]
    assert "is the label by other names" in imported.notices


def test_only_the_commonest_values_get_a_feature(imported, monkeypatch):
    monkeypatch.setattr("graphmill.ingest.table_encoder.NODE_CATEGORIES", 2)
    nodes = "id,kind\n" + "".join(f"{n},{kind}\n" for n, kind in enumerate("zzzyyxzz"))
    assert features_of(imported(edges="0,1\n", nodes=nodes)).tolist()[2:6] == [[0, 1], [1, 0], [1, 0], [0, 0]]


def test_a_word_among_numbers_is_reported(refused):
    assert "line 4, column 'age'" in refused(edges=EDGES, nodes=NODES.replace("30", "thirty"))


LATER = "label,city,id,age\nx,Rome,a,50\ny,Bern,b,20\ny,Rome,c,?\nx,Rome,d,10\n"
LATER_FEATURES = np.c_[np.array([30, 0, 0, -10]) / np.std([10, 30, 20]), [0, 0, 1, 0], [0] * 4, [0] * 4, [1, 0, 1, 1]]


def test_later_rows_are_encoded_as_the_first_were(imported, refused, tmp_path):
    imported(edges=EDGES, nodes=NODES).path.rename(first := tmp_path / "first")
    encoding = encoding_of(gm.open(first))
    fixed = imported("--encoding-from", first, edges=EDGES, nodes=LATER)
    np.testing.assert_allclose(features_of(fixed), LATER_FEATURES, atol=1e-6)
    own = imported(edges=EDGES, nodes=LATER)
    translated = with_encodings(own, store_encodings(fixed)).columns["feat"]
    np.testing.assert_allclose(translated, LATER_FEATURES, atol=1e-6)
    rows = [
        {"age": 50, "city": "Rome"},
        {"age": "20", "city": "Bern"},
        {"city": "Rome"},
        {"age": 10, "city": "Rome "},
    ]
    np.testing.assert_allclose(encoding.encode(rows), LATER_FEATURES, atol=1e-6)
    for row, message in ({"age": "old"}, "'old' is not a finite number"), ({"town": 1}, "'town' is not a feature"):
        with pytest.raises(gm.InputError, match=message):
            encoding.encode([row])
    assert "has no column 'city'" in refused("--encoding-from", first, edges=EDGES, nodes="id,age\na,1\n")


def test_an_accent_is_one_category_however_it_is_composed(imported):
    nodes = NODES.replace("Rome", "K\u00f6ln").replace("K\u00f6ln", "Ko\u0308ln", 1)
    assert encoding_of(imported(edges=EDGES, nodes=nodes)).fields[1].values == ["", "K\u00f6ln", "Oslo"]


def test_measurements_are_labels_for_regression(imported, refused):
    nodes = "id,label\n" + "".join(f"{n},{n * 1.5 if n else ''}\n" for n in range(40))
    labels = imported(edges="0,1\n", nodes=nodes).columns["label"]
    np.testing.assert_array_equal(labels, [np.nan, *(1.5 * np.arange(1, 40))])
    assert len(imported("--label-kind", "classes", edges="0,1\n", nodes=nodes).columns["label"].names) == 39
    for stray in ("#DIV/0!", "(7.5)", "inf"):
        assert "line 7, column 'label'" in refused(edges="0,1\n", nodes=nodes.replace(",7.5\n", f",{stray}\n"))


PAYMENTS = (
    "id,from,to,amount,kind,fraud,split\nt0,b,a,1,x,no,train\nt1,a,b,3,y,yes,test\nt2,b,a,5,x,,\nt3,c,c,3,x,no,valid\n"
)


@pytest.mark.parametrize("flags", [[], ["--undirected"]])
def test_an_edges_label_features_split_and_id_stay_with_it(imported, flags):
    graph = imported("--edge-label", "fraud", *flags, edges=PAYMENTS)
    columns, ids = graph.edges.columns, graph.ids.tolist()
    given = np.flatnonzero(columns["row"] >= 0)
    given = given[np.argsort(columns["row"][given])]
    assert [ids[node] for node in graph.edges.sources[given]] == list("babc")
    assert [columns["id"][edge] for edge in given] == ["t0", "t1", "t2", "t3"]
    assert (columns["label"].codes[given].tolist(), columns["split"][given].tolist()) == ([0, 1, -1, 0], [0, 2, -1, 1])
    assert columns["feat"][given].tolist() == [[0, 1], [2, 0], [4, 1], [2, 1]]  # as the one training row has them


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--edge-label", "fraudd"], "Did you mean 'fraud'"),
        (["--edge-label", "fraud", "--edge-features", "amount,fraud"], "gives it away"),
        (["--edge-label", "fraud", "--duplicates", "merge"], "would mix"),
        (["--edge-split", "kind"], "line 2, column 'kind': 'x' is not a split"),
    ],
)
def test_bad_examples(refused, flags, message):
    assert message in refused(*flags, edges=PAYMENTS)
