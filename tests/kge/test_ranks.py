"""Tables that are spread over real processes."""

import json

import numpy as np
import pytest

from graphmill.runtime.run_folder import RunFolder

EXACT = "--dim", 8, "--batch-size", 64, "--chunk-size", 16, "--negatives", 10, "--regularization", 0.01
EXACT += "--deterministic", "--eval-interval", 7, "--patience", 0, "--json"


def state(run):
    checkpoint = RunFolder(run).read_checkpoint()
    return checkpoint.weights, checkpoint.optimizer, RunFolder(run).read_model()


def finish(process):
    stdout, stderr = process.communicate(timeout=200)
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def test_any_number_of_ranks_gives_the_weights_of_one_and_reopens_its_checkpoint(
    cli, spawn, larger_family, family_run, tmp_path
):
    train = "kge", "train", larger_family, *EXACT[2:], "--warm-start", family_run
    one = cli(*train, "--out", tmp_path / "one", "--max-steps", 63).json
    finish(spawn(*train, "--out", tmp_path / "many", "--max-steps", 21, "--procs", 3))
    assert cli(*train, "--out", tmp_path / "many", "--max-steps", 42, "--resume").json["steps"] == 42
    flags = "--max-steps", 63, "--resume", "--procs", 2, "--cache", "1M"
    many = finish(spawn(*train, "--out", tmp_path / "many", *flags))
    assert many["cache_hit_rate"] > 0 and 0 < many["overlapped_share"] < 1
    np.testing.assert_equal(state(tmp_path / "many"), state(tmp_path / "one"))
    assert (many["mrr"], many["loss"]) == (one["mrr"], pytest.approx(one["loss"]))


def test_on_a_partition_each_rank_has_its_own_triples_and_the_filter_has_them_all(cli, spawn, family, tmp_path):
    assert cli("partition", family, "--parts", 3, "--out", tmp_path / "parts").status == 0
    results = finish(
        spawn("kge", "train", tmp_path / "parts", "--out", tmp_path / "run", *EXACT, "--epochs", 12, "--procs", 2)
    )
    assert results["mrr"] > 0.6
    assert RunFolder(tmp_path / "run").read_checkpoint().position.all_examples == 12 * 2 * 586
    for store in (family, tmp_path / "parts"):
        assert cli("kge", "eval", tmp_path / "run", "--store", store, "--json").json["mrr"] == results["mrr"]
    assert finish(spawn("kge", "eval", tmp_path / "run", "--procs", 2, "--json"))["mrr"] == results["mrr"]
