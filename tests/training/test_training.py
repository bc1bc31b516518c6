import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.cli.main import main
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.gnn import GnnSettings
from tests.graphs import learnable_graph
from tests.processes import ranks_of

QUICK = "--hidden", 16, "--fanout", "4,4", "--batch-size", 64  # five steps an epoch
LONG = *QUICK, "--epochs", 120, "--patience", 0


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "learnable"
    learnable_graph().save(path)
    return path


@pytest.fixture
def train(cli, store, tmp_path):
    return lambda name, *flags, on=store: cli("gnn", "train", on, "--out", tmp_path / name, "--json", *flags)


def same_run(first, second):
    final = [RunFolder(run).read_checkpoint().weights for run in (first, second)]
    for name in final[0]:
        np.testing.assert_array_equal(final[0][name], final[1][name])
    for file in "model.safetensors", "log.jsonl":
        assert (first / file).read_bytes() == (second / file).read_bytes()


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.mark.parametrize("model", ["sage", "gcn"])
def test_the_defaults_learn_and_say_what_they_chose(train, cli, tmp_path, model):
    outcome = train("run", "--model", model)
    result = outcome.json
    assert result["test_accuracy"] > 0.9 and result["valid_accuracy"] > 0.9
    assert result["mode"] == "cpu-cpu" and result["step_ms"] > 0 and result["train_seconds"] > 0
    assert "preset few-labels" in outcome.stderr and f"--model {model}" in outcome.stderr
    assert cli("info", tmp_path / "run", "--verify", "--json").json["test_accuracy"] == result["test_accuracy"]
    assert "finished multi-class run" in cli("info", tmp_path / "run").stdout


def test_it_stops_early_and_keeps_the_best_model(train, tmp_path):
    result = train("run", *QUICK, "--epochs", 400, "--patience", 3, "--lr", 0.1, "--metric", "loss").json
    log = [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]
    best = min(log, key=lambda line: line["valid_loss"])
    assert (result["ended_by"], result["best_epoch"], len(log)) == ("patience", best["epoch"], best["epoch"] + 3)
    assert result["valid_loss"] == best["valid_loss"] != log[-1]["valid_loss"]


def test_a_large_graph_gets_graphbolts_settings_sampled_validation_and_an_exact_test(
    train, store, tmp_path, monkeypatch
):
    monkeypatch.setattr("graphmill.training.gnn.defaults.LARGE_NODES", 100)
    result = train("run").json
    graphbolt = {
        "fanout": [10] * 3,
        "hidden": 256,
        "dropout": 0.5,
        "batch_size": 1024,
        "lr": 1e-3,
        "weight_decay": 5e-4,
    }
    assert result["settings"].items() >= (graphbolt | {"epochs": 10, "model": "sage", "scaling": "none"}).items()
    sampled = RunFolder(tmp_path / "run").read_checkpoint().position.epochs[result["best_epoch"] - 1]
    assert sampled["valid_loss"] != result["valid_loss"] == pytest.approx(sampled["valid_loss"], rel=0.3)
    graph = gm.open(store)
    right = gm.infer(gm.load_model(tmp_path / "run"), graph).argmax(1).numpy() == graph.columns["label"].codes
    assert result["test_accuracy"] == right[graph.splits["test"]].mean()


def test_class_weights_recover_a_rare_class(train, tmp_path):
    graph = learnable_graph(3000, ("fine", "fraud"), shares=[0.96, 0.04], signal=0.15)
    graph.save(tmp_path / "rare")
    recall = {}
    for weights in "none", "balanced":
        flags = (
            "--fanout",
            0,
            "--epochs",
            10,
            "--class-weights",
            weights,
            "--no-eval",
            "--batch-size",
            128,
            "--lr",
            0.02,
        )
        train(weights, *flags, on=tmp_path / "rare")
        predicted = gm.infer(gm.load_model(tmp_path / weights), graph).argmax(1).numpy()
        recall[weights] = predicted[graph.columns["label"].codes == 1].mean()
    assert recall["none"] < 0.2 and recall["balanced"] > 0.4


def test_max_steps_outranks_the_presets_epochs_and_no_eval_skips_evaluation(train):
    result = train(
        "run", "--preset", "large", "--hidden", 8, "--max_steps", 23, "--no-eval", "--mode", "pinned-cuda"
    ).json
    assert (result["steps"], result["test_accuracy"], result["mode"]) == (23, None, "cpu-cpu")
    assert result["test_f1"] is None


def test_threads_and_workers_do_not_change_the_weights_and_the_seed_does(train, tmp_path):
    train("a", *QUICK, "--epochs", 3, "--threads", 1)
    train("b", *QUICK, "--epochs", 3, "--threads", 3, "--num-workers", 2, "--profile")
    train("c", *QUICK, "--epochs", 3, "--seed", 1)
    same_run(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() != (tmp_path / "c/model.safetensors").read_bytes()


@pytest.mark.parametrize("stop", [("--max-steps", 3), ("--max-steps", 12), ("--epochs", 2)])
def test_a_resumed_run_ends_as_an_unbroken_one(train, tmp_path, stop):
    whole = train("whole", *QUICK, "--epochs", 4).json
    train("parts", *QUICK, *stop)
    for _ in range(2):  # The second has nothing left to do.
        resumed = train("parts", "--resume", "--epochs", 4).json
        same_run(tmp_path / "whole", tmp_path / "parts")
        assert (resumed["steps"], resumed["test_loss"]) == (20, whole["test_loss"]) and resumed["step_ms"]


@pytest.fixture(scope="module")
def unbroken(store, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    assert main([*map(str, ("gnn", "train", store, "--out", run, *LONG))]) == 0
    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing_that_a_resume_cannot_make_again(train, spawn, store, unbroken, tmp_path, number):
    process = spawn("gnn", "train", store, "--out", tmp_path / "hit", *LONG)
    wait_for(tmp_path / "hit/log.jsonl", process)
    assert "another graphmill process" in train("hit", "--resume").error
    process.send_signal(number)
    _, errors = process.communicate()
    step = RunFolder(tmp_path / "hit").read_checkpoint().position.step
    assert 0 < step < 600
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and f"stopped after step {step:,} and saved" in errors
    assert train("hit", "--resume").json["steps"] == 600
    same_run(unbroken, tmp_path / "hit")


def test_a_full_disk_leaves_the_last_checkpoint(train, spawn, store, tmp_path):
    train("run", *QUICK, "--epochs", 1)
    before = (tmp_path / "run/checkpoint.safetensors").read_bytes()
    process = spawn("gnn", "train", store, "--out", tmp_path / "run", "--resume", "--epochs", 2, largest_file=4000)
    _, errors = process.communicate()
    assert process.returncode == 2 and "checkpoint.safetensors: cannot be written" in errors
    assert (tmp_path / "run/checkpoint.safetensors").read_bytes() == before
    assert not list((tmp_path / "run").glob("*.partial"))


def test_two_ranks_reach_the_weights_of_one(train, tmp_path):
    flags = *QUICK, "--batch-size", 299, "--epochs", 4  # The last batch has one seed, and leaves a rank none.
    one, two = train("one", *flags).json, train("two", *flags, "--procs", 2).json
    assert two["test_loss"] == pytest.approx(one["test_loss"], abs=1e-4)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")]
    for name in weights[0]:
        np.testing.assert_allclose(weights[0][name], weights[1][name], atol=1e-4)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the other rank through /proc")
def test_a_dead_rank_ends_the_job_and_is_named(spawn, store, tmp_path):
    process = spawn("gnn", "train", store, "--out", tmp_path / "run", *LONG, "--epochs", 99_999, "--procs", 2)
    wait_for(tmp_path / "run/log.jsonl", process)
    (follower,) = ranks_of(process.pid)
    os.kill(follower, signal.SIGKILL)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "rank 1 was killed by signal 9" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--fanout", "ten,10"), "'ten,10' is not a list of numbers"),
        (("--fanout", "10,,10"), "such as 10,10,10"),
        (("--fanout", "-2"), "not a list of numbers"),
        (("--lr", "nan"), "not a number above 0"),
        (("--dropout", 1), "below 1"),
        (("--preset", "smal"), "Did you mean 'small'"),
        (("--metric", "auc"), "no metric of a multi-class task"),
        (("--memory", "1K"), "Give a larger --memory"),
        (("--hidden", 16_384, "--fanout", "1,1,1,1,1"), "the limit is"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(train, tmp_path, flags, message):
    assert message in train("run", *flags).error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda graph: graph.splits.update(train=np.empty(0, np.int32)), "its train split is empty"),
        (lambda graph: graph.splits.pop("valid"), "or train with --no-eval"),
        (lambda graph: graph.columns.pop("label"), "has no class labels"),
        (lambda graph: graph.columns["label"].codes.put(graph.splits["test"][0], -1), "test split has no label"),
    ],
)
def test_a_store_that_cannot_be_trained_on_says_why(train, tmp_path, spoil, message):
    graph = learnable_graph()
    spoil(graph)
    graph.save(tmp_path / "bad")
    assert message in train("run", on=tmp_path / "bad").error


def test_an_altered_store_is_refused(train, store, tmp_path):
    shutil.copytree(store, tmp_path / "bad")
    (file,) = (tmp_path / "bad").glob("*/node.feat.npy")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert "node.feat.npy: was altered" in train("run", on=tmp_path / "bad").error


def test_divergence_is_an_error(train):
    assert "lower --lr" in train("run", *QUICK, "--lr", 1e30).error


def test_nothing_is_replaced_without_force(train, tmp_path):
    train("run", *QUICK, "--epochs", 2)
    assert "--resume" in train("run", *QUICK).error
    assert (
        "started with --hidden 16, and cannot resume with --hidden 8" in train("run", "--resume", "--hidden", 8).error
    )
    assert "cannot resume with" in train("run", "--resume", "--preset", "large").error
    assert train("run", *QUICK, "--epochs", 1, "--force").json["steps"] == 5
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/log.jsonl").write_text("mine")
    assert "other files" in train("mine", "--force").error
    (tmp_path / "mine/run.json").write_text('{"tool": "another"}')
    assert "other files" in train("mine", "--force").error
    (tmp_path / "run/checkpoint.safetensors").unlink()
    assert "can predict but not resume" in train("run", "--resume").error


def test_max_steps_lapses_once_reached_and_never_outranks_given_epochs(train):
    train("a", "--preset", "large", "--hidden", 4, "--max-steps", 12, "--patience", 0)
    assert train("a", "--resume", "--max-steps", 14).json["steps"] == 14
    assert train("a", "--resume", "--epochs", 16).json["steps"] == 16
    train("b", *QUICK, "--epochs", 2, "--max-steps", 3)
    assert train("b", "--resume", "--max-steps", 100).json["steps"] == 10


def test_a_damaged_checkpoint_is_found(train, cli, tmp_path):
    train("run", *QUICK, "--epochs", 1)
    file = tmp_path / "run/checkpoint.safetensors"
    whole = file.read_bytes()
    for damaged, cause in (whole[:-9], "cannot be read"), (whole[:-1] + bytes([whole[-1] ^ 1]), "was altered"):
        file.write_bytes(damaged)
        assert f"checkpoint.safetensors: {cause}" in cli("info", tmp_path / "run", "--verify").error
        assert cause in train("run", "--resume").error
    assert cli("info", tmp_path / "run", "--json").json["status"] == "finished"


def test_python_takes_the_same_settings(store, tmp_path):
    result = gm.train(store, tmp_path / "run", fanout=[np.int64(3)], epochs=np.int64(2), model="gcn")
    assert result["settings"].keys() == set(GnnSettings.__struct_fields__) and result["epochs"] == 2
    with pytest.raises(gm.InputError, match="Did you mean 'epochs'"):
        gm.train(store, tmp_path / "other", epoch=2)
    unsaved = gm.train(learnable_graph(), tmp_path / "other", fanout=[3], epochs=2, model="gcn")
    assert unsaved["test_loss"] == result["test_loss"]
