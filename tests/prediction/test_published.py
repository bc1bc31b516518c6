"""A stream's folder in a run's place."""

import pyarrow.parquet as pq
import pytest

import graphmill as gm
from tests.serving import serving
from tests.stream.test_nodes import EDGES, GNN, put_communities
from tests.streams import configure, day, put_days


def test_it_predicts_what_the_server_answers(tmp_path, cli):
    put_communities(tmp_path, 2)
    gm.stream.run(configure(tmp_path, EDGES, [GNN | {"epochs": 1, "first_epochs": 1}]), until=day(1))
    folder, ids = tmp_path / "published", ["n50", "n3", "n50"]
    assert gm.predict(folder, tmp_path / "all.csv")["rows"] == gm.open(folder / "store").num_nodes
    (tmp_path / "ids.txt").write_text("\n".join(ids))
    flags = "--ids", tmp_path / "ids.txt", "--embeddings"
    assert cli("gnn", "predict", folder, "--out", tmp_path / "some.parquet", *flags).status == 0
    written = pq.read_table(tmp_path / "some.parquet").to_pylist()
    with serving(folder) as client:
        rows, vectors = client.ask("predict", ids=ids)["predictions"], client.vectors(ids=ids)
    for ours, row, vector in zip(written, rows, vectors, strict=True):
        assert ours.pop("embedding") == pytest.approx(vector, abs=1e-5) and ours == pytest.approx(row, abs=1e-5)
    for flags in ["--split", "test"], ["--store", folder / "store"], ["--as-of", "end"], ["--top-k", 3]:
        assert (
            f"{flags[0]}: does not apply" in cli("gnn", "predict", folder, "--out", tmp_path / "no.csv", *flags).error
        )
    with pytest.raises(gm.InputError, match="no node has the id"):
        gm.predict(folder, tmp_path / "no.csv", ids=["nobody"])


def test_a_stream_of_triples_is_sent_to_kge_predict(tmp_path, cli):
    put_days(tmp_path, 1)
    gm.stream.run(configure(tmp_path), until=day(0))
    assert "Try `kge predict`" in cli("gnn", "predict", tmp_path / "published", "--out", tmp_path / "no.csv").error
