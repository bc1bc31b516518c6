"""`graphmill.from_triples`"""

import numpy as np
import pyarrow as pa
import pytest
import torch

import graphmill as gm
from tests.ingest.helpers import relations_of, triples_of, tsv, types_of

TRAIN, TEST = [("b", "p", "007"), ("nan", "q", "b"), ("b", "q", "007")], [("007", "p", "new")]
NUMBERS = [(4, 1, 0), (0, 2, 2), (2, 1, 4)]


def as_columns(rows):
    heads, relations, tails = map(list, zip(*rows, strict=True))
    return {"tail": tails, "head": heads, "relation": relations}


@pytest.mark.parametrize(
    "convert",
    [list, iter, np.array, lambda rows: np.array(rows, object), as_columns, lambda rows: pa.table(as_columns(rows))],
)
def test_it_gives_the_store_of_the_same_files(imported, tmp_path, convert):
    gm.from_triples(convert(TRAIN), test=convert(TEST)).save(tmp_path / "saved")
    assert gm.open(tmp_path / "saved").digest == imported(triples=tsv(TRAIN), test=tsv(TEST)).digest


@pytest.mark.parametrize("convert", [list, torch.tensor, lambda rows: np.array(rows, np.uint8)])
def test_integers_are_the_numbers(convert):
    graph = gm.from_triples(convert(NUMBERS))
    assert (graph.num_nodes, graph.nodes.ids, relations_of(graph)) == (5, None, [0, 1, 2])
    assert (triples_of(graph), graph.edges.held_out) == (sorted(NUMBERS), {})


def test_integers_that_cannot_be_numbers_are_ids():
    assert gm.from_triples([(10**12, 0, -5)]).ids.tolist() == [10**12, -5]
    assert gm.from_triples([(10**20, 0, 7), ("7", 0, "x")]).ids.tolist() == [str(10**20), "7", "x"]


def test_names_weights_types_and_order():
    graph = gm.from_triples(
        [(head, tail, relation) for head, relation, tail in NUMBERS],
        [(1, 5, 0)],
        columns="htr",
        weights=[1, 2, 0.5],
        entity_names=list("abcdef"),
        relation_names=list("pqr"),
        entity_types=["x", None, "y", "x", "x", "y"],
    )
    assert triples_of(graph, "train", "weight") == [("a", "r", "c", 2), ("c", "q", "e", 0.5), ("e", "q", "a", 1)]
    assert triples_of(graph, "valid", "weight") == [("b", "p", "f", 1)]
    assert list(types_of(graph).values()) == ["x", None, "y", "x", "x", "y"]
    graph = gm.from_triples(
        as_columns(TRAIN) | {"trust": [3, 4, 5]}, weights="trust", entity_types={"b": "T", "z": "U"}
    )
    assert (types_of(graph), sorted(graph.edges.columns["weight"])) == ({"b": "T", "007": None, "nan": None}, [3, 4, 5])


def test_types_indexed_by_entity_are_not_taken_in_order():
    class Series:  # As pandas', it has keys and is no Mapping.
        types = (("nan", "x"), ("007", "y"), ("b", "z"))

        def keys(self):
            return [key for key, _ in self.types]

        def items(self):
            return self.types

    assert types_of(gm.from_triples(TRAIN, entity_types=Series())) == dict(Series.types)


def test_a_split_on_request():
    graph = gm.from_triples([(head, 0, tail) for head in range(10) for tail in range(10)], split="random")
    assert [graph.num_edges, *map(len, graph.edges.held_out.values())] == [80, 10, 10]


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        ([], {}, "has no triples"),
        ("train.tsv", {}, "is a path"),
        (5, {}, "has the shape"),
        (np.zeros((3, 100), int), {}, r"has the shape \(3, 100\)"),
        ([("a", "r", "b"), ("a", "r")], {}, "row 1"),
        ([("a", "r", "b"), ("a", None, "b")], {}, r"row 1 \(counted from 0\), column 2: the id is blank"),
        ([("a", "r", "b"), ("a", "r", {})], {}, "holds a dict"),
        (TRAIN, {"weights": [1]}, "1 weights for 3 triples"),
        (TRAIN, {"weights": [1, np.nan, 1]}, "row 1"),
        (TRAIN, {"entity_types": ["x"]}, "1 entity_types for 3 entities"),
        (NUMBERS, {"entity_names": ["a", "b"]}, "'4' is not among the numbers"),
        (NUMBERS, {"entity_names": []}, "'4' is not among the numbers"),
        (TRAIN, {"seed": -1}, "the seed is -1"),
    ],
)
def test_bad_arguments(train, options, message):
    with pytest.raises(gm.InputError, match=message):
        gm.from_triples(train, **options)
