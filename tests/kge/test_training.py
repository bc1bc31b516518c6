import json
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from scipy.stats import rankdata

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.training.kge.run_files import read_weights
from tests.triples import family_triples

SMALL = "--dim", 8, "--batch-size", 64, "--chunk-size", 16, "--negatives", 10, "--regularization", 0.01
EXACT = (*SMALL, "--deterministic", "--dropout", 0.1, "--eval-interval", 7, "--patience", 0)


def last_state(run):
    checkpoint = RunFolder(run).read_checkpoint()
    return checkpoint.weights, checkpoint.optimizer, read_weights(RunFolder(run))


def plain_test_ranks(model):
    """Filtered, of a family's test triples, by the scores of single triples."""
    known, ranks = {row for split in family_triples() for row in split}, []
    for triple in family_triples()[2]:
        for end in 2, 0:
            rows = [triple, *({(*triple[:end], name, *triple[end + 1 :]) for name in model.entities} - known)]
            ranks.append(rankdata(-model.score(*zip(*rows, strict=True)))[0])
    return np.array(ranks)


def test_the_contracts_keys_and_what_eval_and_info_say(cli, family, tmp_path):
    flags = "--model", "ComplEx", *SMALL, "--no-reciprocal", "--epochs", 3
    trained = cli("kge", "train", family, "--out", tmp_path, *flags, "--json").json
    ranks = plain_test_ranks(gm.kge.load(tmp_path))
    figures = {"mrr": np.mean(1 / ranks), "mr": ranks.mean(), **{f"hits@{k}": np.mean(ranks <= k) for k in (1, 3, 10)}}
    assert {name: trained[name] for name in figures} == pytest.approx(figures)
    assert (trained["steps"], trained["triples"]) == (3 * -(-2 * 586 // 64), 40)
    assert trained["triples_per_second"] >= 3 * 2 * 586 / trained["train_seconds"] and trained["eval_seconds"] > 0
    assert cli("kge", "eval", tmp_path, "--json").json["mrr"] == trained["mrr"]
    assert cli("kge", "eval", tmp_path, "--split", "valid", "--json").json["mrr"] == trained["valid_mrr"]
    assert cli("kge", "eval", tmp_path, "--raw", "--json").json["mrr"] < trained["mrr"]
    assert "citizen of" in cli("kge", "eval", tmp_path, "--by-relation").stdout
    assert "finished complex run, 69 entities" in cli("info", tmp_path, "--verify").stdout
    assert "already there" in cli("kge", "train", family, "--out", tmp_path).error
    assert "graphmill kge" in cli("gnn", "train", family, "--out", tmp_path, "--resume").error
    assert cli("predict", tmp_path, "--out", tmp_path / "out.csv").status == 0


def test_the_model_that_is_kept_is_the_best_on_validation_and_the_run_stops_by_itself(cli, family, tmp_path):
    results = cli("kge", "train", family, "--out", tmp_path, *SMALL, "--json").json
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    best = max(lines, key=lambda line: line["valid_mrr"])
    assert (results["ended_by"], results["best_step"]) == ("patience", best["step"])
    assert results["valid_mrr"] > best["valid_mrr"]  # Only the final figure's filter knows the test triples.


def test_validating_often_does_not_hurry_the_schedule(family, tmp_path):
    settings = {"dim": np.int64(8), "regularization": np.float64(0.01), "batch_size": 256, "deterministic": True}
    usual, often = (gm.kge.train(family, tmp_path / str(n), eval_interval=n, **settings) for n in (None, 10))
    assert often["steps"] >= 0.7 * usual["steps"]


@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"oops")])
def test_a_lost_model_is_written_again_by_a_resume(cli, family, family_run, tmp_path, harm):
    run = shutil.copytree(family_run, tmp_path / "run")
    harm(run / "model.safetensors")
    assert "--resume" in cli("kge", "eval", run).error
    assert (
        cli("kge", "train", family, "--out", run, "--resume", "--json").json["mrr"]
        == cli("kge", "eval", run, "--json").json["mrr"]
    )


def test_a_new_length_counts_whichever_flag_gave_the_old_one(cli, family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("kge", "train", family, *SMALL, "--epochs", 1, "--json").json["run"] == "store-run"
    assert cli("kge", "train", family, "--resume", "--max-steps", 50, "--json").json["steps"] == 50
    assert cli("kge", "train", family, "--resume", "--epochs", 4, "--json").json["epochs"] == 4


def test_flags_replace_what_goes_with_them_in_a_preset_and_the_printed_settings_train_the_same(cli, family, tmp_path):
    flags = "--preset", "FB15k237-rotate", "--epochs", 2, "--negatives", "all", "--dim", 8
    outcome = cli("kge", "train", family, "--out", tmp_path / "preset", *flags, "--json")
    assert (outcome.json["settings"]["decay_epochs"], outcome.json["settings"]["model"]) == (2, "rotate")
    printed = outcome.stderr.partition("settings: ")[2].splitlines()[0].split()
    assert (
        cli("kge", "train", family, "--out", tmp_path / "again", *printed, "--json").json["settings"]
        == outcome.json["settings"]
    )


def test_without_evaluation_the_tables_are_stored_once(cli, family, tmp_path):
    outcome = cli(
        "kge",
        "train",
        family,
        "--out",
        tmp_path,
        *SMALL,
        "--max-steps",
        45,
        "--no-eval",
        "--log-interval",
        20,
        "--json",
    )
    assert (outcome.json["steps"], outcome.json["mrr"]) == (45, None)
    assert "step 20: loss" in outcome.stderr and "step 40: loss" in outcome.stderr
    assert not (tmp_path / "model.safetensors").exists()
    np.testing.assert_array_equal(gm.kge.load(tmp_path).entity_embeddings, last_state(tmp_path)[0]["entities"])
    assert cli("info", tmp_path, "--verify").status == 0


@pytest.mark.parametrize("model", ["rotate", "transr"])
def test_deterministic_weights_depend_on_neither_threads_nor_breaks_nor_where_tables_live(cli, family, tmp_path, model):
    train = "kge", "train", family, *EXACT, "--model", model, "--json"
    assert cli(*train, "--out", tmp_path / "whole", "--max-steps", 60, "--threads", 1).json
    assert cli(
        *train, "--out", tmp_path / "broken", "--max-steps", 28, "--threads", 3, "--table-dir", tmp_path / "tables"
    ).json
    assert (
        cli("kge", "train", family, "--out", tmp_path / "broken", "--resume", "--max-steps", 60, "--json").json["steps"]
        == 60
    )
    np.testing.assert_equal(last_state(tmp_path / "broken"), last_state(tmp_path / "whole"))
    assert cli(*train, "--out", tmp_path / "other", "--max-steps", 60, "--seed", 1).json
    assert not np.array_equal(
        last_state(tmp_path / "other")[0]["entities"], last_state(tmp_path / "whole")[0]["entities"]
    )
    assert "--dim 8" in cli("kge", "train", family, "--out", tmp_path / "whole", "--resume", "--dim", 16).error


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_was_ended_by_a_signal_resumes_to_the_same_weights(cli, spawn, family, tmp_path, number):
    process = spawn("kge", "train", family, "--out", tmp_path / "run", *EXACT, "--epochs", 100_000)
    while not (tmp_path / "run" / "log.jsonl").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(number)
    assert process.wait() in (-number, 128 + number)
    folder = RunFolder(tmp_path / "run")
    steps = (max(folder.read_checkpoint().position.step, folder.read_best().step) // 7 + 3) * 7
    assert cli("kge", "train", family, "--out", tmp_path / "run", "--resume", "--max-steps", steps, "--json").json
    assert cli("kge", "train", family, "--out", tmp_path / "whole", *EXACT, "--max-steps", steps, "--json").json
    np.testing.assert_equal(last_state(tmp_path / "run"), last_state(tmp_path / "whole"))


@pytest.mark.parametrize("mode", ["--deterministic", "--no-deterministic"])
def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(cli, family, tmp_path, monkeypatch, mode):
    assert cli("kge", "train", family, "--out", tmp_path, *SMALL, mode, "--max-steps", 20, "--json").json
    before, load = (tmp_path / "checkpoint.safetensors").read_bytes(), KgeTrainer.load

    def spoil(trainer, *state):
        load(trainer, *state)
        trainer.embeddings.entities.rows[3] = np.nan

    monkeypatch.setattr(KgeTrainer, "load", spoil)
    assert (
        "the loss is not a finite number at step 2" in cli("kge", "train", family, "--out", tmp_path, "--resume").error
    )
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
    assert np.isfinite(gm.kge.load(tmp_path).entity_embeddings).all()


def test_a_run_keeps_its_precision(cli, family, tmp_path):
    train, weights = ("kge", "train", family, *EXACT, "--no-eval", "--json"), {}
    for precision in "int16", "fp32":
        whole, broken = (tmp_path / f"{name}-{precision}" for name in ("whole", "broken"))
        cli(*train, "--out", whole, "--max-steps", 4, "--precision", precision)
        cli(*train, "--out", broken, "--max-steps", 2, "--precision", precision)
        assert cli(*train, "--out", broken, "--max-steps", 4, "--resume").json["precision"] == precision
        np.testing.assert_equal(last_state(broken), last_state(whole))
        weights[precision] = last_state(whole)[0]["entities"]
    assert 0 < np.abs(weights["int16"] - weights["fp32"]).max() < 0.01
    assert cli(*train, "--out", broken, "--max-steps", 6, "--resume", "--precision", "int16").status == 2


def test_a_learning_rate_that_overflows_is_named(cli, family, tmp_path):
    assert "lower --lr" in cli("kge", "train", family, "--out", tmp_path, *SMALL, "--lr", 1e25).error


def test_a_warm_start_keeps_rows_by_name_and_learns_the_new_ones(cli, family_run, larger_family, tmp_path):
    old = gm.kge.load(family_run)
    train = "kge", "train", larger_family, "--warm-start", family_run, "--json"
    assert cli(*train, "--out", tmp_path / "still", "--lr", 1e-9, "--relation-lr", 1e-9, "--max-steps", 1).json
    new = gm.kge.load(tmp_path / "still")
    assert new.entities[:69] != old.entities and len(new.entities) == 81
    query = "Person::p7", old.relations, "Town::1"
    np.testing.assert_allclose(new.score(*query), old.score(*query), atol=1e-5)
    assert (
        new.predict(None, "lives in", "Town::1", k=3)["head"] == old.predict(None, "lives in", "Town::1", k=3)["head"]
    )
    assert cli("info", tmp_path / "still", "--json").json["model"]["new_entities"] == 12
    assert cli(*train, "--out", tmp_path / "more", "--epochs", 3).json["epochs"] == 3
    towns = gm.kge.load(tmp_path / "more").predict([f"Person::p{n}" for n in range(60, 72)], "lives in", k=1)["tail"]
    assert towns.to_pylist() == [f"Town::{n % 6}" for n in range(60, 72)]
    assert "--dim 16" in cli(*train, "--out", tmp_path / "wider", "--dim", 32).error
    assert (
        "Choose another --out"
        in cli(
            "kge", "train", larger_family, "--warm-start", tmp_path / "more", "--out", tmp_path / "more", "--force"
        ).error
    )


def test_a_warm_start_takes_new_relations(family_run, tmp_path):
    rows = [("Person::p1", "visits", "Town::2"), *family_triples()[0]]
    gm.from_triples(rows).save(tmp_path / "store")
    gm.kge.train(tmp_path / "store", tmp_path / "run", warm_start=family_run, max_steps=1, lr=1e-9, relation_lr=1e-9)
    old, new = gm.kge.load(family_run), gm.kge.load(tmp_path / "run")
    assert new.relations[0] == "visits"
    np.testing.assert_allclose(
        new.relation_embeddings[[new.relations.index(name) for name in old.relations]],
        old.relation_embeddings,
        atol=1e-6,
    )


def test_a_triple_of_weight_zero_is_not_learnt(tmp_path):
    rows = [(f"a{n}", "r", f"{kind}{n}") for n in range(12) for kind in "bc"]
    gm.from_triples(rows, weights=[1, 0] * 12).save(tmp_path / "store")
    for name, weighted in ("with", True), ("without", False):
        gm.kge.train(tmp_path / "store", tmp_path / name, dim=32, epochs=60, use_weights=weighted)
        best = gm.kge.load(tmp_path / name).predict([f"a{n}" for n in range(12)], "r", k=2)["tail"].to_pylist()
        assert (sum(f"c{n}" in best[2 * n : 2 * n + 2] for n in range(12)) < 6) == weighted


class Bilinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = torch.nn.Linear(16, 16)

    def forward(self, head, relation, tail):
        return (self.mix(head * relation) * tail).sum(-1)


def test_a_users_module_trains_with_its_own_parameters_and_ranks(family, tmp_path):
    module = Bilinear()
    first = module.mix.weight.detach().clone()
    settings = {"dim": 16, "batch_size": 128, "epochs": 12, "regularization": 0.01, "reciprocal": False}
    results = gm.kge.train(family, tmp_path, score=module, **settings)
    assert not torch.equal(module.mix.weight, first)
    model = gm.kge.load(tmp_path, score=Bilinear())
    assert model.evaluate()["mrr"] == results["mrr"]
    assert results["mrr"] == pytest.approx(np.mean(1 / plain_test_ranks(model)))
    assert model.predict("Person::p8", "lives in", k=1)["tail"].to_pylist() == ["Town::2"]
    with pytest.raises(gm.InputError, match=r"\(Bilinear\), and a run holds no code"):
        gm.kge.load(tmp_path)
    with pytest.raises(gm.InputError, match="other parameters"):
        gm.kge.load(tmp_path, score=lambda h, r, t: (h * r * t).sum(-1))
    with pytest.raises(gm.InputError, match="other parameters"):
        gm.kge.train(family, tmp_path, resume=True, score=lambda h, r, t: (h * r * t).sum(-1))


def test_a_score_function_from_a_file_and_what_can_be_wrong_with_it(cli, family, family_run, tmp_path):
    file = tmp_path / "scores.py"
    file.write_text("good = lambda h, r, t: -(h + r - t).abs().sum(-1)\nbad = lambda h, r, t: (h * r * t).sum(1)\n")
    run = shutil.copytree(family_run, tmp_path / "run")
    train = "kge", "train", family, "--out", run, *SMALL, "--max-steps", 5, "--force"
    assert "reduce the last one" in cli(*train, "--score", f"{file}:bad").error
    assert "Did you mean 'good'" in cli(*train, "--score", f"{file}:god").error
    assert cli("kge", "eval", run).status == 0, "the run that was there is whole"
    assert (
        cli(*train, "--score", f"{file}:good", "--json").json["mrr"]
        == cli("kge", "eval", run, "--score", f"{file}:good", "--json").json["mrr"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "rotat"], "Did you mean 'rotate'"),
        (["--model", "rotate", "--dim", 7], "even one"),
        (["--model", "distmult", "--relation-dim", 3], "Leave --relation-dim out"),
        (["--negatives", 0, "--no-in-batch"], "nothing to learn"),
        (["--negatives", 1 << 20, "--dim", 16384], "Give fewer --negatives"),
        (["--regularizer", "n4"], "regularizer"),
        (["--preset", "fb15k237x"], "Did you mean 'fb15k-237'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(cli, family, tmp_path, flags, message):
    assert message in cli("kge", "train", family, "--out", tmp_path / "run", *flags).error
    assert not (tmp_path / "run").exists()


def test_a_graph_without_relations_is_refused(cli, tmp_path):
    gm.from_arrays([0, 1], [1, 2]).save(tmp_path / "store")
    assert "--triples" in cli("kge", "train", tmp_path / "store", "--out", tmp_path / "run").error
