"""Narrow features in a store, and rows that are read from its file."""

import json
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.store import queued_reads
from graphmill.store.manifest import FORMAT, Manifest
from graphmill.support.documents import read_document
from tests.graphs import make_graph, random_graph
from tests.typed_graphs import market


def saved(folder, features, feature_type=None, **options):
    make_graph([0], [0], len(features), feat=features).save(folder / "store", feature_type=feature_type, force=True)
    return gm.open(folder / "store", **options).columns["feat"]


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_halves_round_as_pytorchs_do(tmp_path, element):
    features = (np.random.default_rng(0).standard_normal((500, 12)) * 10.0 ** np.arange(-8, 4)).astype(np.float32)
    table = saved(tmp_path, features, element)
    assert table.values.nbytes == features.nbytes // 2
    assert np.array_equal(table, torch.from_numpy(features).to(getattr(torch, element)).float())


def test_int8_has_a_step_for_each_column_and_keeps_zero(tmp_path, caplog):
    noise = np.random.default_rng(0).standard_normal(4000)
    columns = [noise, 1e-6 * noise, 500 + noise, noise > 0, noise.clip(0), np.full(4000, -7.3), 0 * noise]
    features = np.stack(columns, 1).astype(np.float32)
    table = np.asarray(saved(tmp_path, features, "int8"))
    assert (np.abs(table - features).max(0) <= np.ptp(features, axis=0) / 505).all()
    assert not table[features == 0].any() and "far out" not in caplog.text
    features[:, 2] = np.where(np.arange(4000) == 0, 1e6, noise)
    table = np.asarray(saved(tmp_path, features, "int8"))
    assert np.abs(table - features)[1:, 2].max() < 0.1 and 10 < table[0, 2] < 50


@pytest.mark.parametrize(("element", "value"), [("float16", 7e4), ("bfloat16", 3.4e38), ("int8", np.nan)])
def test_a_number_that_does_not_fit_is_refused_and_nothing_is_written(tmp_path, element, value):
    features = np.ones((9, 4), np.float32)
    features[5, 2] = value
    with pytest.raises(gm.InputError, match=f"feature 2 of node number 5 .* {element} cannot hold"):
        saved(tmp_path, features, element)
    assert not list(tmp_path.iterdir())
    with pytest.raises(gm.InputError, match="Did you mean 'float16'"):
        saved(tmp_path, features, "flaot16")


def test_only_a_narrow_store_has_the_version_that_earlier_releases_refuse(tmp_path):
    random_graph().save(tmp_path / "wide")
    gm.open(tmp_path / "wide").save(tmp_path / "same", feature_type="float32")
    gm.open(tmp_path / "wide").save(tmp_path / "narrow", feature_type="int8")
    text = (tmp_path / "same/manifest.json").read_text()
    assert json.loads(text)["version"] == 1 and "element" not in text
    assert gm.open(tmp_path / "same").digest == gm.open(tmp_path / "wide").digest
    with pytest.raises(gm.InputError, match=r"version 3.*Upgrade"):
        read_document(tmp_path / "narrow/manifest.json", Manifest, FORMAT, 2, remedy="")
    narrow = gm.open(tmp_path / "narrow")
    narrow.save(tmp_path / "copy")
    narrow.save(tmp_path / "widened", feature_type="float32")
    assert gm.open(tmp_path / "copy").digest == narrow.digest
    assert np.array_equal(gm.open(tmp_path / "widened").columns["feat"], narrow.columns["feat"])


def test_sparse_features_stay_and_narrow_ones_convert_to_other_libraries(tmp_path):
    market().save(tmp_path / "store", feature_type="float16")
    graph, expected = gm.open(tmp_path / "store"), market().node_sets["user"].columns["feat"].astype(np.float16)
    assert graph.node_sets["item"].columns["feat"].values.dtype == np.float32
    assert np.array_equal(gm.to_arrow(graph, "follows", "user")[1]["feat"].to_pylist(), expected)
    assert np.array_equal(gm.to_networkx(graph).nodes["user", 3]["feat"], expected[3])
    assert np.array_equal(gm.to_pyg(graph)["user"].x, expected)


def test_the_commands_store_and_describe_them(cli, tmp_path):
    assert cli("generate", tmp_path / "a", "--scale", 0.001, "--width", 7, "--feature-type", "bfloat16").status == 0
    assert "feat: bfloat16 x 7" in cli("info", tmp_path / "a", "--verify").stdout
    assert cli("partition", tmp_path / "a", "--parts", 2, "--out", tmp_path / "parts").status == 0
    assert "has no features" in cli("generate", tmp_path / "b", "--like", "freebase", "--width", 7).error
    (tmp_path / "edges.csv").write_text("src,dst\na,b\n")
    (tmp_path / "nodes.csv").write_text("id\na\nb\n")
    np.save(tmp_path / "x.npy", [[1, 0.1], [2, 4]])
    files = "--edges", tmp_path / "edges.csv", "--nodes", tmp_path / "nodes.csv", "--features", tmp_path / "x.npy"
    assert cli("import", tmp_path / "b", *files, "--feature-type", "float16", "--json").json["format_version"] == 3
    assert gm.open(tmp_path / "b").columns["feat"][0, 1] == np.float16(0.1)


@pytest.mark.parametrize("way", ["cached", "direct", "unqueued", "no O_DIRECT"])
@pytest.mark.parametrize("width", [3, 700, 20000])
def test_any_rows_are_read_from_the_file(tmp_path, small_is_large, monkeypatch, way, width):
    if way == "unqueued":
        monkeypatch.setattr(queued_reads, "_CALLS", None)
    if way == "no O_DIRECT":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    features = np.random.default_rng(0).standard_normal((600_000 // width, width), np.float32)
    table, count = saved(tmp_path, features, memory=1, direct_io=way != "cached"), len(features)
    assert table.file and np.array_equal(table, features)

    @given(st.lists(st.integers(-count, count - 1)), st.slices(count))
    def check(rows, span):
        assert np.array_equal(table[rows], features[rows]) and np.array_equal(table[span], features[span])

    check()
    with pytest.raises(IndexError):
        table[[count]]


def test_more_reads_than_the_queue_holds(tmp_path):
    data, offsets = np.random.default_rng(0).integers(256, size=9000, dtype=np.uint8), 9 * np.arange(1000)
    data.tofile(tmp_path / "file")
    with (tmp_path / "file").open("rb") as file:
        out = np.zeros(2000, np.uint8)
        got = queued_reads.ReadQueue().read(file.fileno(), out, 2 * np.arange(1000), offsets, np.full(1000, 2))
    assert (got == 2).all() and np.array_equal(out, data.reshape(-1, 9)[:, :2].ravel())


@pytest.mark.parametrize("direct", [False, True])
def test_a_replaced_file_is_still_read_and_a_truncated_one_is_an_error(tmp_path, small_is_large, direct):
    features = np.ones((3000, 8), np.float32)
    old, new = (saved(tmp_path, rows, memory=1, direct_io=direct) for rows in (features, 2 * features))
    assert (old[[5, 2999]] == 1).all()
    os.truncate(new.file.path, 5000)
    for rows in [5, 2999], slice(100, 2000):
        with pytest.raises(gm.InputError, match=r"node\.feat\.npy: is truncated"):
            new[rows]


def test_what_fits_stays_mapped_and_options_need_a_limit(tmp_path, small_is_large):
    assert isinstance(saved(tmp_path, np.ones((30, 8), np.float32), memory="1T"), np.ndarray)
    with pytest.raises(gm.InputError, match="Give memory="):
        gm.open(tmp_path / "store", direct_io=True)
