import runpy
import sys

import pytest

from graphmill.store.on_disk import budget_of


@pytest.fixture
def run(pytestconfig, tmp_path, monkeypatch, capsys):
    """In this process, which saves loading PyTorch for each. It returns the example's variables."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
        variables = runpy.run_path(str(pytestconfig.rootpath / "examples" / name))
        assert float(capsys.readouterr().out.split()[-1]) > 0.9
        return variables

    return run


def test_the_samplers_example_learns_from_the_past_alone(run):
    assert all(block.edge_column("time").max() < 250 for block in run("samplers.py")["batch"].blocks)


def test_the_pyg_example_learns(run):
    assert type(run("with_pyg.py")["loader"]).__module__ == "graphmill.pyg"


def test_the_disk_example_learns_from_a_table_that_stays_on_disk(run):
    assert budget_of(run("features_on_disk.py")["graph"]).size == 20_000 * 2048
