"""Held-out triples teach nothing, and what training has seen is not ranked."""

import shutil

import numpy as np
import pytest

import graphmill as gm
from graphmill.runtime.run_folder import RunFolder
from graphmill.training.kge import trial_runs
from tests.triples import family_triples

TRAIN, VALID, TEST = family_triples()
QUICK = {"dim": 8, "deterministic": True}


def trained(folder, *splits, **settings):
    gm.from_triples(*splits, **settings.pop("columns", {})).save(folder / "store", force=True)
    return gm.kge.train(folder / "store", folder / settings.pop("name", "run"), **QUICK | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"patience": 1},  # with trial runs
        {"epochs": 6, "negatives": 16, "in_batch": True, "eval_interval": 1},
        {"epochs": 6, "model": "rotate", "negatives": 16, "typed_negatives": 0.5, "eval_interval": 1},
    ],
)
def test_other_test_triples_give_the_same_run(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(trial_runs, "_EXAMPLES", 1)
    people = sorted({row[0] for row in TRAIN})
    competing = [(head, relation, tail) for head, relation, _ in VALID for tail in people[::2]]
    for name, test in ("a", TEST), ("b", competing):
        trained(tmp_path, TRAIN, VALID, test, name=name, **settings)
    first, second = RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b")
    assert first.read_log() == second.read_log()
    np.testing.assert_equal(first.read_model(), second.read_model())


def test_test_triples_that_stand_in_training_are_not_ranked(cli, tmp_path):
    clean = trained(tmp_path, TRAIN, VALID, TEST, epochs=2, name="clean")
    leaky = trained(tmp_path, TRAIN, VALID + TRAIN[:9], TEST + TRAIN[:200], epochs=2)
    assert (leaky["mrr"], leaky["valid_mrr"]) == (clean["mrr"], clean["valid_mrr"])
    assert (leaky["triples"], leaky["seen_triples"], clean["seen_triples"]) == (40, 200, 0)
    assert cli("report", tmp_path / "run", "--json").json["runs"][0]["errors"]["examples"] == 40


def test_a_fact_that_holds_again_later_is_ranked_and_times_are_said_to_be_unread(cli, tmp_path):
    rows = [(*row, time) for time, row in enumerate([*TRAIN, *TRAIN[:100], *TEST])]
    (tmp_path / "t.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    held = cli("import", tmp_path / "s", "--triples", tmp_path / "t.tsv", "--columns", "hrtd", "--json").json[
        "held_out"
    ]
    outcome = cli("kge", "train", tmp_path / "s", "--out", tmp_path / "run", "--dim", 8, "--epochs", 1, "--json")
    assert outcome.json["triples"] == held["test"] and "does not read the times" in outcome.stderr


def test_a_warm_start_does_not_rank_what_earlier_runs_learned(cli, tmp_path):
    """Each store takes the place of the one before, numbers the names otherwise, and holds out more."""
    trained(tmp_path, TRAIN, VALID, TEST, epochs=1, name="a")
    second = trained(
        tmp_path, TRAIN[30:][::-1], VALID, TEST + TRAIN[:30], epochs=1, name="b", warm_start=tmp_path / "a"
    )
    third = trained(tmp_path, TRAIN[50:], VALID, TEST + TRAIN[:50], epochs=1, name="c", warm_start=tmp_path / "b")
    assert [(one["triples"], one["seen_triples"]) for one in (second, third)] == [(40, 30), (40, 50)]
    shutil.rmtree(tmp_path / "b")
    assert gm.kge.load(tmp_path / "c").evaluate()["mrr"] == third["mrr"]
    on_ranks = cli("kge", "eval", tmp_path / "c", "--procs", 2, "--json").json
    assert (on_ranks["seen_triples"], on_ranks["mrr"]) == (50, third["mrr"])
    assert gm.kge.train(tmp_path / "store", tmp_path / "c", resume=True, epochs=2)["seen_triples"] == 50
    with pytest.raises(gm.InputError, match="has learned all its valid triples"):
        trained(tmp_path, TRAIN[50:], TRAIN[:50], TEST, epochs=1, name="d", warm_start=tmp_path / "a")


def test_a_run_without_its_list_of_triples_is_asked_through_its_store(tmp_path):
    trained(tmp_path / "old", TRAIN, VALID, TEST, epochs=1)
    (tmp_path / "old/run/triples.safetensors").unlink()
    warm = trained(tmp_path, TRAIN[30:], VALID, TEST + TRAIN[:30], epochs=1, warm_start=tmp_path / "old/run")
    assert warm["seen_triples"] == 30


def test_a_store_of_the_same_size_that_numbers_otherwise_is_refused(cli, tmp_path):
    trained(tmp_path, TRAIN, VALID, TEST, epochs=1)
    gm.from_triples(TRAIN[::-1], VALID, TEST).save(other := tmp_path / "other")
    for command in ("eval",), ("predict", "--head", "Town::1", "--relation", "lies in", "--exclude-known"):
        assert "holds other data" in cli("kge", *command, tmp_path / "run", "--store", other).error
    assert "holds other data" in cli("kge", "train", other, "--out", tmp_path / "run", "--resume").error


def test_another_score_function_is_refused(tmp_path):
    results = trained(tmp_path, TRAIN, VALID, TEST, epochs=1, score=lambda h, r, t: (h * r * t).sum(-1))
    assert gm.kge.load(tmp_path / "run", score=lambda a, b, c: (c * b * a).sum(-1)).evaluate()["mrr"] == pytest.approx(
        results["mrr"], abs=1e-3
    )
    with pytest.raises(gm.InputError, match="gives other scores"):
        gm.kge.load(tmp_path / "run", score=lambda h, r, t: -(h + r - t).abs().sum(-1))
