"""Runs on several ranks, through the command line. test_strategies.py holds their steps to a reference."""

import numpy as np
import pytest

from graphmill.runtime.run_folder import RunFolder
from tests.kge.test_training import SMALL, last_state

EXACT = *SMALL[2:], "--deterministic", "--eval-interval", 7, "--patience", 0, "--json"


def test_any_number_of_ranks_gives_the_weights_of_one_and_reopens_its_checkpoint(
    cli, larger_family, family_run, tmp_path
):
    train = "kge", "train", larger_family, *EXACT, "--warm-start", family_run
    one = cli(*train, "--out", tmp_path / "one", "--max-steps", 63).json
    assert cli(*train, "--out", tmp_path / "many", "--max-steps", 21, "--procs", 3).json["steps"] == 21
    assert cli(*train, "--out", tmp_path / "many", "--max-steps", 42, "--resume").json["steps"] == 42
    many = cli(*train, "--out", tmp_path / "many", "--max-steps", 63, "--resume", "--procs", 2, "--cache", "1M").json
    assert many["cache_hit_rate"] > 0 and 0 < many["overlapped_share"] < 1
    np.testing.assert_equal(last_state(tmp_path / "many"), last_state(tmp_path / "one"))
    assert (many["mrr"], many["loss"]) == (one["mrr"], pytest.approx(one["loss"]))


def test_a_run_on_a_partition_ranks_as_on_the_whole_store(cli, family, tmp_path):
    parts, run = tmp_path / "parts", tmp_path / "run"
    assert cli("partition", family, "--parts", 3, "--out", parts).status == 0
    results = cli("kge", "train", parts, "--out", run, *EXACT, "--dim", 8, "--epochs", 2, "--procs", 2).json
    assert RunFolder(run).read_checkpoint().position.all_examples == 2 * 2 * 586
    for store in (family, parts):
        assert cli("kge", "eval", run, "--store", store, "--json").json["mrr"] == results["mrr"]
