"""predict, similar and export, by name."""

import csv
import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.sources.vocabularies import Vocabulary
from graphmill.store import Text
from tests.triples import family_triples, random_knowledge_graph

KNOWN = {row for part in family_triples() for row in part}
ODD = ["007", "nan", "a b", 'say "hi"', "x,y", "tab\tbed", "=1+1", "Zoë", "?", "#tag", "line\nbreak"]


@pytest.fixture
def predict(cli, family_run):
    def run(*flags):
        rows = cli("kge", "predict", family_run, *flags, "--json").json["predictions"]
        return [(row["head"], row["relation"], row["tail"]) for row in rows]

    return run


@pytest.fixture(scope="module")
def odd_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    gm.from_triples([(name, "r", ODD[at - 1]) for at, name in enumerate(ODD)]).save(folder / "store")
    gm.kge.train(folder / "store", folder / "run", dim=4, max_steps=2)
    shutil.rmtree(folder / "store")
    return folder / "run"


def test_each_part_of_a_triple_can_be_asked_for(predict):
    assert predict("--head", "Person::p8", "--relation", "lives in", "-k", 1) == [("Person::p8", "lives in", "Town::2")]
    assert set(predict("--relation", "lies in", "--tail", "Land::1", "-k", 2)) == {
        (f"Town::{n}", "lies in", "Land::1") for n in (1, 4)
    }
    assert predict("--head", "Person::p8", "--tail", "Land::2", "-k", 1) == [("Person::p8", "citizen of", "Land::2")]


def test_known_triples_and_other_candidates_are_left_out_on_request(predict, tmp_path):
    query = "--head", "Person::p8", "--relation", "knows", "-k", 100
    everything, unknown = predict(*query), predict(*query, "--exclude-known")
    assert len(everything) == 69 and unknown == [row for row in everything if row not in KNOWN] and len(unknown) == 60
    assert predict(*query, "--type", "Town", "--type", "Land") == [row for row in everything if "Person" not in row[2]]
    (tmp_path / "list.csv").write_text("note;Name\nx;Town::3\n\ny;Person::p1\nz;Town::3\n", "utf-8-sig")
    assert {row[2] for row in predict(*query, "--candidates", tmp_path / "list.csv")} == {"Town::3", "Person::p1"}


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("Person::p8\tlives in\t?\nTown::4\tlies in\t\n", []),
        ("Person::p8\tlives in\nTown::4\tlies in", []),
        ('My queries\n\nRelation;Head\r\n"lives in";Person::p8\r\n;\r\nlies in; Town::4 \r\n', []),
        (",subject,predicate,object\n0,Person::p8,lives in,\n1,Town::4,lies in,\n", []),
        ("# held out\nPerson::p8|lives in|Town::0\nTown::4|lies in|Nowhere\n", ["--ask", "tail"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_of_queries_as_people_save_it(predict, tmp_path, text, flags, encoding):
    (tmp_path / "queries.txt.gz").write_bytes(gzip.compress(text.encode(encoding)))
    assert [row[2] for row in predict("--queries", tmp_path / "queries.txt.gz", "-k", 1, *flags)] == [
        "Town::2",
        "Land::1",
    ]


def test_mixed_queries_from_parquet_into_a_file(cli, family_run, tmp_path):
    queries = {
        "head": ["Person::p8", None, "Town::4"],
        "relation": ["lives in", "lives in", None],
        "tail": [None, "Town::2", "Land::1"],
    }
    pq.write_table(pa.table(queries), tmp_path / "queries.parquet")
    command = (
        "kge",
        "predict",
        family_run,
        "--queries",
        tmp_path / "queries.parquet",
        "-k",
        2,
        "--out",
        tmp_path / "out.parquet",
    )
    assert cli(*command, "--json").json["rows"] == 6
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(row["query"], row["rank"]) for row in rows] == [(query, rank) for query in range(3) for rank in (1, 2)]
    assert all((row["head"], row["relation"], row["tail"]) in KNOWN for row in rows[::2])
    assert "--force" in cli(*command).error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Person::p8\tlives in\n\nPerson::p9\tlives on\n",
            "line 3: 'lives on' is not a known relation. Did you mean 'lives in'",
        ),
        ("Person::p8\tlives in\t?\nPerson::p8\tlives in\tTown::2\n", "line 2: gives 3 of"),
        ('"Nobody, really",lives in,?\n', "line 1: 'Nobody, really' is not a known entity"),
        ("Person::p8\n", "not clear which parts"),
        ("head,relation\n", "has no rows"),
        ("", "queries.tsv"),
    ],
)
def test_a_bad_file_of_queries_is_named_with_its_line(cli, family_run, tmp_path, text, message):
    (tmp_path / "queries.tsv").write_text(text)
    assert (
        message
        in cli("kge", "predict", family_run, "--queries", tmp_path / "queries.tsv", "--out", tmp_path / "out.csv").error
    )
    assert not (tmp_path / "out.csv").exists()


def test_an_unknown_name_gets_the_nearest(cli, family_run):
    assert (
        "Did you mean 'Town::3'" in cli("kge", "predict", family_run, "--head", "town::3", "--relation", "knows").error
    )
    assert "Did you mean 'Town'" in cli("kge", "similar", family_run, "--entity", "Town::3", "--type", "Towns").error
    assert "two of --head" in cli("kge", "predict", family_run, "--head", "Town::3").error
    many = Vocabulary("entity", Text.of([*(f"Gene::{n}" for n in range(30_000)), "Compound::Aspirin"]))
    with pytest.raises(gm.InputError, match="Did you mean 'Compound::Aspirin'"):
        many.numbers(["compound::asprin"])


def test_similar_entities_and_relations(cli, family_run):
    rows = cli("kge", "similar", family_run, "--entity", "Person::p8", "-k", 9, "--json").json["similar"]
    assert {row["similar"] for row in rows} == {f"Person::p{n}" for n in range(2, 60, 6) if n != 8}
    assert gm.kge.load(family_run).similar("Person::p8", k=9).to_pylist() == rows
    assert len(cli("kge", "similar", family_run, "--relation", "knows", "--json").json["similar"]) == 3
    assert len(cli("kge", "similar", family_run, "--all", "-k", 2, "--json").json["similar"]) == 138


def test_python_takes_lists_and_agrees_with_its_scores(family_run):
    model = gm.kge.load(family_run)
    table = model.predict(["Person::p8", "Person::p9"], "citizen of", k=2, candidate_type="Land")
    assert table["tail"].to_pylist()[::2] == ["Land::2", "Land::0"]
    np.testing.assert_allclose(model.score(table["head"], table["relation"], table["tail"]), table["score"], atol=1e-5)
    for bad in [
        {"head": ["Town::1"] * 2, "relation": ["knows"] * 3},
        {"head": "Town::1"},
        {"head": [], "relation": "knows"},
    ]:
        with pytest.raises(gm.InputError):
            model.predict(**bad)


def test_numbered_entities_are_asked_and_answered_by_number(cli, tmp_path):
    random_knowledge_graph().save(tmp_path / "store")
    gm.kge.train(tmp_path / "store", tmp_path / "run", dim=4, max_steps=2)
    rows = cli("kge", "predict", tmp_path / "run", "--head", 7, "--relation", 2, "--json").json["predictions"]
    assert rows == gm.kge.load(tmp_path / "run").predict(7, 2).to_pylist() and rows[0]["head"] == 7


def test_names_come_back_as_written_and_no_store_is_needed(cli, odd_run, tmp_path):
    for name in ODD:
        rows = cli("kge", "predict", odd_run, "--head", name, "--relation", "r", "-k", 99, "--json").json["predictions"]
        assert {row["head"] for row in rows} == {name} and sorted(row["tail"] for row in rows) == sorted(ODD)
    with (tmp_path / "names.csv").open("w", newline="") as file:
        csv.writer(file).writerows([name] for name in ODD)
    rows = cli("kge", "similar", odd_run, "--queries", tmp_path / "names.csv", "-k", 1, "--json").json["similar"]
    assert [row["id"] for row in rows] == ODD
    assert "is gone" in cli("kge", "predict", odd_run, "--head", "007", "--relation", "r", "--exclude-known").error


def test_export_as_npy_with_maps(cli, odd_run, tmp_path):
    model = gm.kge.load(odd_run)
    files = cli("kge", "export", odd_run, "--out", tmp_path, "--verbatim", "--json").json["files"]
    assert sorted(files) == sorted(map(str, tmp_path.iterdir()))
    np.testing.assert_array_equal(np.load(tmp_path / "entities.npy"), model.entity_embeddings)
    np.testing.assert_array_equal(np.load(tmp_path / "relations.npy"), model.relation_embeddings)
    with (tmp_path / "entities.tsv").open(newline="") as file:
        assert list(csv.reader(file, delimiter="\t")) == [[str(row), name] for row, name in enumerate(model.entities)]
    assert json.loads((tmp_path / "embeddings.json").read_text())["version"] == 1
    assert "--force" in cli("kge", "export", odd_run, "--out", tmp_path).error


def test_export_as_parquet(family_run, tmp_path):
    model = gm.kge.load(family_run)
    (file,) = model.export(tmp_path / "one.parquet")
    table = pq.read_table(file)
    assert table["id"].to_pylist() == model.entities and table["type"][0].as_py() == model.entities[0].split("::")[0]
    np.testing.assert_array_equal(table["embedding"].to_pylist(), model.entity_embeddings)
    model.export(tmp_path / "all", format="parquet")
    assert pq.read_table(tmp_path / "all" / "relations.parquet")["id"].to_pylist() == model.relations


@pytest.mark.parametrize("name", ["model.safetensors", "names.safetensors"])
def test_a_damaged_run_is_an_error(cli, family_run, tmp_path, name):
    file = shutil.copytree(family_run, tmp_path / "run") / name
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert "checksum" in cli("kge", "similar", tmp_path / "run", "--entity", "Town::1").error
    assert "checksum" in cli("info", tmp_path / "run", "--verify").error
