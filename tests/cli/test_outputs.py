"""What the commands write: no cell runs in a spreadsheet, ids read back, and no file of the user's is replaced."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.runtime.result_files import TableFile
from graphmill.support.spreadsheets import Escaper, read_back

RISKY = ["=1+1", "'=1+1", "''=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "-a"]
HARMLESS = ["-5", "+3.2", "-1e-3", "'tis", "'-5", "-", "a=b"]
IDS, WRITTEN = [*RISKY, *HARMLESS], [*("'" + name for name in RISKY), *HARMLESS]
RING = [(name, "=next", IDS[at - 1]) for at, name in enumerate(IDS)]


def column(path, at=0, header=True):
    with Path(path).open(newline="") as file:
        return [row[at] for row in csv.reader(file, delimiter="," if path.endswith("csv") else "\t")][header:]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("runs"), ["a", "b"] * (len(IDS) // 2)
    nodes = pa.table({"id": IDS, "x": np.arange(len(IDS), dtype=float) % 3, "label": labels})
    gm.from_arrow(pa.table({"source": IDS, "target": np.roll(IDS, 1)}), nodes).save(folder / "nodes")
    gm.train(folder / "nodes", folder / "gnn", epochs=1, evaluate=False)
    gm.from_triples(RING, split="none").save(folder / "triples")
    gm.kge.train(folder / "triples", folder / "kge", dim=4, epochs=1)
    return folder


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@given(st.lists(st.text("'=+-@ \t\n\"1.ea", max_size=5), min_size=1))
def test_any_text_reads_back(cells):
    one_by_one, at_once = Escaper(), Escaper()
    written = at_once.column(pa.array(cells))
    assert written.to_pylist() == [*map(one_by_one.cell, cells)] and at_once.count == one_by_one.count
    assert not any(cell.lstrip().startswith(("=", "@")) for cell in written.to_pylist())
    assert read_back(written).to_pylist() == cells


@pytest.mark.parametrize("name", ["p.csv", "p.tsv"])
def test_predictions_are_escaped_and_read_back(cli, runs, name):
    outcome = cli("gnn", "predict", runs / "gnn", "--out", name, "--json")
    assert column(name) == WRITTEN and outcome.json["escaped"] == len(RISKY) and "keeps 7 cells" in outcome.stderr
    assert gm.predict(runs / "gnn", f"exact-{name}", verbatim=True)["escaped"] == 0 and column(f"exact-{name}") == IDS
    for written in name, f"exact-{name}":
        gm.predict(runs / "gnn", "again.parquet", ids=written, force=True)
        assert pq.read_table("again.parquet")["id"].to_pylist() == IDS
    assert "is an input" in cli("gnn", "predict", runs / "gnn", "--ids", name, "--out", name, "--force").error


def test_a_header_is_escaped_and_read_back(cli, tmp_path):
    file = TableFile(tmp_path / "e.csv", force=False, verbatim=False)
    with file.writing() as write:
        for _ in range(2):
            write(pa.table({"=from": IDS, "to": pa.array(IDS[::-1]).dictionary_encode()}))
    assert column("e.csv", header=False) == ["'=from", *WRITTEN * 2] and file.escaped == 4 * len(RISKY) + 1
    assert cli("import", "store", "--edges", "e.csv", "--src", "=from", "--dst", "to").status == 0
    assert sorted(gm.open("store").ids.tolist()) == sorted(IDS)


def test_answers_about_triples_are_escaped_and_read_back(cli, runs):
    model = gm.kge.load(runs / "kge")
    assert cli("kge", "similar", runs / "kge", "--all", "-k", 1, "--out", "s.tsv", "--json").json["escaped"] >= 7
    assert sorted(column("s.tsv", 2)) == sorted(WRITTEN)
    cli("kge", "predict", runs / "kge", "--head", "=1+1", "--relation", "=next", "-k", 99, "--out", "t.csv")
    assert set(column("t.csv", 3)) == {"'=next"}
    again = cli("kge", "predict", runs / "kge", "--queries", "t.csv", "--ask", "head", "-k", 1, "--json").json
    assert sorted(row["tail"] for row in again["predictions"]) == sorted(IDS)
    assert cli("import", "store", "--triples", "t.csv", "--split", "none").status == 0
    assert sorted(gm.open("store").ids.tolist()) == sorted(IDS)
    assert "is an input" in cli("kge", "similar", runs / "kge", "--queries", "s.tsv", "-o", "s.tsv", "--force").error

    assert cli("kge", "export", runs / "kge", "--out", "safe", "--json").json["escaped"] == len(RISKY) + 1
    assert sorted(column("safe/entities.tsv", 1, False)) == sorted(WRITTEN)
    model.export("exact", verbatim=True)
    assert column("exact/entities.tsv", 1, False) == model.entities
    for folder in "safe", "exact":
        listed = cli("kge", "similar", runs / "kge", "--queries", f"{folder}/entities.tsv", "-k", 1, "--json").json
        assert [row["id"] for row in listed["similar"]] == model.entities


def test_an_export_replaces_only_an_export(cli, runs, tmp_path):
    for format in "npy", "parquet", "npy":
        assert cli("kge", "export", runs / "kge", "--out", "ours", "--format", format, "--force").status == 0
    (tmp_path / "entities.tsv").write_text("mine")
    assert "did not write it" in cli("kge", "export", runs / "kge", "--out", ".", "--force").error
    assert (tmp_path / "entities.tsv").read_text() == "mine" and not (tmp_path / "entities.npy").exists()


def test_a_partition_replaces_only_a_partition(cli, runs, tmp_path):
    words = "--parts", 2, "--out", "parts", "--force"
    assert cli("partition", runs / "nodes", *words).status == cli("partition", runs / "nodes", *words).status == 0
    assert "holds the store" in cli("partition", "parts/part-0", *words).error
    (mine := tmp_path / "parts/part-1/notes.txt").write_text("mine")
    assert "did not write it" in cli("partition", runs / "nodes", *words).error and mine.exists()


def test_the_profiler_replaces_only_its_results(cli, runs, tmp_path):
    gm.train(runs / "nodes", "run", epochs=3, evaluate=False, profile=True)
    assert cli("profile", "run", "-o", "out", "--json").json["escaped"] == 0
    for name in "report.html", "diagnosis.json", "rank_steps.csv":
        assert cli("profile", "run", "-o", "out", "--force").status == 0
        (mine := tmp_path / "out" / name).write_text("mine")
        assert "did not write it" in cli("profile", "run", "-o", "out", "--force").error
        assert mine.read_text() == "mine"
        mine.unlink()


def test_dglke_escapes_reads_back_and_keeps_files(cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, rows in ("a.tsv", RING), ("b.tsv", RING[::-1]):
        (data / name).write_text("".join("\t".join(row) + "\n" for row in rows))
    source = "--format", "raw_udd_hrt", "--dataset", "d", "--data_files"
    train = "dglke", "train", "--hidden_dim", 4, "--max_step", 1, "--batch_size", 4, "--neg_sample_size", 4, *source
    assert cli(*train, "a.tsv", "--json").json["escaped"] == len(RISKY) + 1
    first = column("data/entities.tsv", 1, False)
    assert sorted(first) == sorted(WRITTEN)

    (tmp_path / "list").write_text("\n".join(first))
    alike = "dglke", "emb_sim", "--emb_file", "ckpts/TransE_d_0/d_TransE_entity.npy", "--format", "l_*", "--topK", 1
    alike += "--data_files", "list", "--raw_data", "--mfile", "data/entities.tsv", "--exec_mode", "batch_left", "--json"
    assert cli(*alike).json["escaped"] == 2 * len(RISKY) and column("result.tsv") == first
    assert cli(*alike, "--verbatim").json["escaped"] == 0 and sorted(column("result.tsv")) == sorted(IDS)
    assert "is an input" in cli(*alike, "--output", "list").error
    assert "did not write it" in cli(*alike, "--output", "data/b.tsv").error

    cli(*train, "b.tsv")
    assert column("data/entities.1.tsv", 1, False) == first != column("data/entities.tsv", 1, False)
    (data / "entities.tsv").write_text("mine")
    cli(*train, "a.tsv")
    assert (data / "entities.tsv").read_text() == "mine"
    assert column("ckpts/TransE_d_2/entities.tsv", 1, False) == first

    to_run = "dglke", "to_run", "--model_path", "ckpts/TransE_d_0", "--out", "run", *source
    assert "numbers its names otherwise" in cli(*to_run, "b.tsv").error
    assert cli(*to_run, "a.tsv").status == 0
    model = shutil.copy("run/model.safetensors", "model")
    assert "not resume" in cli("kge", "train", "run/store", "--out", "run", "--resume").error
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / model).read_bytes()
