"""`dglke eval` and `to_run`, on models as DGL-KE saves them."""

import re
from pathlib import Path

import numpy as np
import pytest

from graphmill import kge
from tests.dglke import reference
from tests.dglke.reference import DATA, GAMMA, SHAPES, save_random

EVAL = f"eval --model_path saved {DATA}"


@pytest.mark.parametrize("model", SHAPES)
def test_ranks_are_those_of_the_formulas(dglke, splits, model):
    save_random(model, master=len(model) % 2)
    ranks = reference.ranks(reference.all_scores("saved", model), reference.numbered(splits)[0])
    result = dglke(EVAL, "--json").json
    assert (result["mr"], result["hits@10"]) == pytest.approx((ranks.mean(), np.mean(ranks <= 10)))


def test_flags_stand_in_for_the_config_and_overrule_it(dglke):
    save_random("RotatE")
    expected = dglke(EVAL, "--json").json["mr"]
    other = dglke(f"{EVAL} -g 9 --hidden_dim 256 -de --json")
    assert other.json["mr"] != expected
    assert "trained with gamma 5" in other.stderr
    assert "the flags say 512" in other.stderr
    Path("saved/config.json").unlink()
    assert "records no gamma" in dglke(f"{EVAL} --model_name RotatE").error
    text = dglke(f"{EVAL} --model_name RotatE -g {GAMMA} -de --hidden_dim 6 --num_proc 2").stdout
    assert float(re.search(r"^Test average MR: (.*)", text, re.MULTILINE)[1]) == expected


def test_ranking_flags(dglke, splits):
    save_random("DistMult")
    raw = reference.ranks(reference.all_scores("saved", "DistMult"), reference.numbered(splits)[0], filtered=False)
    assert dglke(f"{EVAL} --no_eval_filter --json").json["mr"] == pytest.approx(raw.mean())
    assert dglke(f"{EVAL} --eval_percent 0.25 --json").json["triples"] == 10
    line = f"{EVAL} --no_eval_filter --neg_sample_size_eval 17 --json"
    sampled = dglke(line).json["mr"]
    assert sampled - 1 == pytest.approx((raw.mean() - 1) * 17 / 69, rel=0.15)
    assert sampled + 1 < dglke(line, "--neg_deg_sample_eval").json["mr"] < sampled + 8


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kin_RotatE_entity.npy", np.array([{}]), "pickled"),
        ("kin_RotatE_entity.npy", np.ones(12), "shape (12,)"),
        ("kin_RotatE_entity.npy", np.ones((69, 11)), "11 floats do not fit"),
        ("kin_RotatE_entity.npy", np.ones((68, 12)), "rows for 68 entities"),
        ("kin_RotatE_relation.npy", np.ones((4, 12)), "needs (4, 6)"),
        ("kin_RotatE_relation.npy", np.array([[0.0] * 6, [np.nan] * 6] * 2), "row 1 (counted from 0)"),
        ("kin_RotatE_relation.npy", "text", "not a .npy file"),
        ("config.json", "{", "config.json: cannot be read"),
        ("config.json", '{"model": "Rotate"}', "Did you mean 'RotatE'"),
        ("config.json", '{"model": "DistMult"}', "It has kin_RotatE_entity.npy"),
        ("config.json", '{"graphmill_version": 2}', "Upgrade graphmill"),
    ],
)
def test_bad_files_are_named(dglke, name, content, message):
    save_random("RotatE")
    if isinstance(content, str):
        Path("saved", name).write_text(content)
    else:
        np.save(Path("saved", name), content)
    assert message in dglke(EVAL).error


def test_the_folder_of_all_runs_points_to_one(dglke):
    save_random("TransE")
    assert "such as saved" in dglke(f"eval --model_path . {DATA}").error


def test_a_converted_model_answers_by_name_and_trains_on(dglke, cli, splits):
    save_random("RotatE")
    assert dglke(f"to_run --model_path saved {DATA} --out run").status == 0
    assert cli("kge", "eval", "run", "--json").json["mr"] == dglke(EVAL, "--json").json["mr"]
    expected = GAMMA + reference.all_scores("saved", "RotatE")[reference.numbered(splits)[0]["test"][0]]
    assert kge.load("run").score(*splits["test"][0])[0] == pytest.approx(expected, abs=1e-4)
    assert cli("info", "run", "--verify").status == 0
    assert (
        "69 kept entities"
        in cli("kge", "train", "run/store", "--out", "more", "--warm-start", "run", "--max-steps", 1).stderr
    )
    assert "already there" in dglke(f"to_run --model_path saved {DATA} --out run").error
    assert dglke(f"to_run --model_path saved {DATA} --out run --force").status == 0
