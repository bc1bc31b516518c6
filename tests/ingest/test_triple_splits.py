"""Holding triples out, and what import says of those that are."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.ingest import sorting
from graphmill.ingest.triples import audit, splitting
from tests.ingest.helpers import triples_of, tsv

SPLITS = "train", "valid", "test"


def random_triples(size, entities, relations=5, seed=0):
    rows = np.random.default_rng(seed).integers([entities, relations, entities], size=(size, 3))
    return [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in rows]


def test_the_default_split_is_seeded_exact_and_trains_every_entity(imported):
    rows = list(dict.fromkeys(random_triples(1100, 700)))[:1000]
    graph = imported(triples=tsv(rows))
    parts = [triples_of(graph, split) for split in SPLITS]
    assert [len(part) for part in parts] == [800, 100, 100]
    assert sorted(row for part in parts for row in part) == sorted(rows)
    assert {end for row in parts[0] for end in row[::2]} == set(graph.ids.tolist())
    assert "split 80/10/10 at random, with seed 0" in imported.notices
    assert imported(triples=tsv(rows)).digest == graph.digest != imported("--seed", 1, triples=tsv(rows)).digest
    imported("--split-fractions", "0.9,0,0.1", triples=tsv(rows))
    assert imported.summary["held_out"] == {"test": 100}


def test_shares_come_before_keeping_entities_in_training(imported):
    imported(triples=tsv((f"a{number}", "r", f"b{number}") for number in range(50)))
    assert (imported.summary["held_out"], imported.summary["entities_not_in_train"]) == ({"valid": 5, "test": 5}, 20)


def test_repeats_of_a_triple_stay_together(imported):
    graph = imported(triples=tsv(random_triples(600, 8, 2)))
    parts = [set(triples_of(graph, split)) for split in SPLITS]
    assert sum(map(len, parts)) == len(set.union(*parts))
    assert imported(triples="a\tr\tb\n" * 10).num_edges == 10


def test_no_held_out_pair_is_joined_in_training(imported):
    graph = imported(triples=tsv(row for part in leaky_triples(3000, 200) for row in part))
    pairs = [{frozenset(row[::2]) for row in triples_of(graph, split)} for split in SPLITS]
    assert sum(map(len, pairs)) == len(set.union(*pairs)) and "warning" not in imported.notices
    assert graph.num_edges / sum(len(triples_of(graph, split)) for split in SPLITS) == pytest.approx(0.8, abs=0.01)


def test_by_time_and_by_a_column(imported):
    rows = [(*row, number // 10) for number, row in enumerate(random_triples(100, 20))]
    graph = imported("--columns", "hrtd", triples=tsv(rows[::-1]))
    assert [sorted(triples_of(graph, split, "time")) for split in SPLITS] == list(
        map(sorted, (rows[:80], rows[80:90], rows[90:]))
    )
    graph = imported("--columns", "hrtd", triples=tsv(rows[:20]))
    assert [{row[3] for row in triples_of(graph, split, "time")} for split in SPLITS] == [{0}, {1}, {1}]
    imported("--columns", "hrtd", triples=tsv(rows[:10]))
    assert imported.summary["report"]["split"] == "random"

    graph = imported(triples="head,relation,tail,split\na,r,b,Train\nb,r,c,dev\nc,r,a,test\nc,r,b,\n")
    assert [triples_of(graph, split) for split in SPLITS] == [[("a", "r", "b")], [("b", "r", "c")], [("c", "r", "a")]]
    assert imported.summary["triples_without_split"] == 1


def leaky_triples(size, entities):
    """r0 and `back` are inverses, r1 is symmetric, and the other relations are neither."""
    rows = random_triples(size, entities)
    rows += [(tail, {"r0": "back", "r1": "r1"}[kind], head) for head, kind, tail in rows if kind in ("r0", "r1")]
    rows += rows[: size // 20] + [(f"e{number}", "r2", "e0") for number in range(entities)] * 3
    rows = [rows[row] for row in np.random.default_rng(0).permutation(len(rows))]
    tenth = len(rows) // 10
    return rows[2 * tenth :], rows[:tenth], rows[tenth : 2 * tenth]


@pytest.mark.parametrize("sample", [1 << 20, 500])
def test_leaks_are_counted_as_a_set_would_count_them(imported, monkeypatch, sample):
    monkeypatch.setattr(audit, "_SAMPLE_TRIPLES", sample)
    train, valid, test = leaky_triples(8000, 400)
    imported("--memory", "256K", triples=tsv(train), valid=tsv(valid), test=tsv(test))
    known, inverse = set(train), {"r0": "back", "back": "r0"}
    assert imported.summary["duplicates"] == len(train) - len(known)
    for name, rows in (("valid", valid), ("test", test)):
        expected = {
            "in_train": sum(row in known for row in rows),
            "reversed_in_train": sum((t, r, h) in known for h, r, t in rows if h != t),
            "inverse_in_train": sum((t, inverse.get(r), h) in known for h, r, t in rows if h != t),
        }
        assert {key: imported.summary[f"{name}_{key}"] for key in expected} == expected
        assert min(expected.values()) > 50
    pairs = imported.summary["report"]["inverse_relations"]
    assert {pair["relation"]: pair["inverse"] for pair in pairs} == inverse
    assert all(0.7 < pair["share"] < 0.9 for pair in pairs)
    for notice in ("test triples that also stand in training", "test triples whose inverse", "'back'"):
        assert any(line.startswith("warning") and notice in line for line in imported.notices.splitlines())


def test_an_inverse_relation_that_only_the_test_has_and_a_clean_split(imported):
    train = tsv((f"p{number}", "parent_of", f"c{number}") for number in range(30))
    imported(triples=train, valid="p1\tparent_of\tc2\n", test="c3\tchild_of\tp3\n")
    assert (imported.summary["valid_inverse_in_train"], imported.summary["test_inverse_in_train"]) == (0, 1)
    imported(triples=train, valid="p1\tparent_of\tc2\n", test="p2\tparent_of\tc1\n")
    assert imported.notices == ""


def test_memory_and_threads_change_nothing(imported, monkeypatch):
    monkeypatch.setattr(splitting, "_SAMPLE_TRIPLES", 3000)
    text = tsv((*row, number % 7) for number, row in enumerate(leaky_triples(15_000, 900)[0]))
    whole = imported("--columns", "hrtw", "--threads", 1, triples=text)
    summary = imported.summary
    assert summary["edges"] / text.count("\n") == pytest.approx(0.8, abs=0.02)
    runs, merge = [], sorting._merge
    monkeypatch.setattr(sorting, "_merge", lambda found, *rest: runs.extend(found) or merge(found, *rest))
    assert imported("--columns", "hrtw", "--threads", 3, "--memory", "256K", triples=text).digest == whole.digest
    assert imported.summary["report"] == summary["report"] and len(runs) > 6


def test_a_generated_knowledge_graph(cli, tmp_path):
    def generate(name, *flags):
        return cli("generate", tmp_path / name, "--like", "freebase", "--scale", 0.005, "--json", *flags).json

    summary = generate("a")
    assert (summary["nodes"], summary["relations"], summary["held_out"]) == (
        50_000,
        1000,
        {"valid": 2000, "test": 2000},
    )
    assert 3.5 < summary["edges"] / summary["nodes"] < 4.2
    assert generate("b", "--memory", "1M")["digest"] == summary["digest"] != generate("c", "--seed", 1)["digest"]
    graph = gm.open(tmp_path / "a")
    rows = [row for split in SPLITS for row in triples_of(graph, split)]
    assert len(set(rows)) == len(rows)
    degrees = np.diff(graph.edges.offsets)
    assert degrees.min() == 1 and min(degrees.max(), np.bincount(graph.edges.sources).max()) > 50 * degrees.mean()
    again = gm.from_triples(np.array(triples_of(graph))).edges
    assert np.array_equal(again.sources, graph.edges.sources)  # in the order that an import gives
    assert np.array_equal(again.columns["relation"].codes, graph.edges.columns["relation"].codes)
