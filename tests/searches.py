"""Small runs of `graphmill train`, each made once for all the tests that read it."""

import contextlib
import io

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet
import pytest

import graphmill as gm
from graphmill.cli.main import main
from graphmill.ingest.database.synthetic import shop_tables
from tests.graphs import learnable_graph

CUT = "2025-07-01"
_TIMES = {"customers": "signed_up", "orders": "placed", "deliveries": "delivered"}


def _import(folder, name, tables):
    (files := folder / f"{name}-tables").mkdir()
    for table, rows in tables.items():
        pyarrow.parquet.write_table(rows, files / f"{table}.parquet")
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["import", str(folder / name), "--from", str(files)]) == 0


@pytest.fixture
def churn(tmp_path_factory):
    """A folder with a `run` about the future, its `store`, and the store `early`, which ends at `CUT`."""
    if not (folder := tmp_path_factory.getbasetemp() / "churn").exists():
        folder.mkdir()
        tables, cut = {name: rows for name, rows in shop_tables(0.04, 0).items() if name in _TIMES}, np.datetime64(CUT)
        _import(folder, "store", tables)
        early = {name: rows.filter(rows[_TIMES[name]].to_numpy() <= cut) for name, rows in tables.items()}
        assert pc.all(pc.is_in(early["deliveries"]["order_id"], early["orders"]["order_id"].combine_chunks())).as_py()
        _import(folder, "early", early)
        question = {"table": "customers", "target": "count(*) = 0", "over": "orders", "window": "30d", "active": "90d"}
        gm.train(folder / "store", folder / "run", model=["trees"], budget="5s", **question)
    return folder


@pytest.fixture
def searched(tmp_path_factory):
    """A run with trees and networks, from a graph in memory, and moved since."""
    if not (run := tmp_path_factory.getbasetemp() / "searched").exists():
        first = run.with_name("searched-first")
        gm.train(learnable_graph(200, ("ant", "<b>bee</b>", "cat")), first, model=["trees", "gcn_ns"], budget="5s")
        first.rename(run)
    return run
