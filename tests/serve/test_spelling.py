"""Suggestions, and the nearest ids in errors."""

import json

import numpy as np
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.serve import limits
from graphmill.sources.spelling import Spellings
from tests.serving import serving

WORDS = ["blackbird", "bird", "Birdhouse", "Zoë", "fish", "birds of prey"]


@pytest.mark.parametrize("others", [0, 50_000])
@pytest.mark.parametrize(
    ("text", "completed", "nearest"),
    [
        ("Bird ", ["bird", "Birdhouse", "birds of prey", "blackbird"], ["bird"]),
        ("zoe", ["Zoë"], ["Zoë"]),
        ("blakbird", ["blackbird", "bird"], ["blackbird", "bird"]),
        ("\ud800%_[", [], []),
    ],
)
def test_case_accents_spaces_and_typing_errors(others, text, completed, nearest):
    spellings = Spellings(pa.array([*(f"x{number}" for number in range(others)), *WORDS]))
    assert [one.id for one in spellings.completing(text, 9)] == completed
    assert [one.id for one in spellings.completing(text, 1)] == completed[:1]
    assert [one.id for one in spellings.nearest(text)] == nearest


def test_numbers_are_completed_but_only_their_names_are_near():
    ids = pa.array(np.arange(1000))
    assert [one.id for one in Spellings(ids).completing("99", 3)] == [99, 990, 991] and not Spellings(ids).nearest(
        "9999"
    )
    named = Spellings(ids, pa.array(["Heat", "Alien", *[None] * 998]))
    assert named.nearest("alein") == [(1, "Alien")] and not named.nearest("9999")


def test_the_command_line_trims_spaces_and_names_the_nearest(cli, node_run, triple_run, tmp_path):
    assert cli("explain", node_run, "--id", " n7 ", "--json").json["id"] == "n7"
    assert "no node has the id 'N7'. Did you mean 'n7'?" in cli("explain", node_run, "--id", "N7").error
    (ids := tmp_path / "ids.csv").write_text('id\nn7\n"Smith, Anne"\n')
    error = cli("predict", node_run, "--ids", ids, "--out", tmp_path / "out.csv").error
    assert "line 3" in error and "Did you mean 'Smith, Ann'?" in error
    asked = "kge", "predict", triple_run, "--json", "--relation", "lives in", "--tail"
    assert cli(*asked, "Town::1 ").json == cli(*asked, "Town::1").json
    assert "Did you mean 'Town::1'?" in cli(*asked, "town::1 ").error


def test_many_unknown_ids_do_not_take_the_servers_time(node_run, monkeypatch):
    monkeypatch.setattr(limits, "HINT_SHARE", 0)
    monkeypatch.setattr(limits, "HINT_SECONDS", 1e-9)
    with serving(node_run) as client:
        first, second = (json.loads(client.send("POST", "/v1/predict", {"ids": ["N7"]}).content) for _ in range(2))
    assert first["nearest"] == [{"id": "n7"}] and first["unknown"] == second["unknown"] == ["N7"]
    assert "nearest" not in second and "such as '007'" in second["error"]


def test_any_network_explains_as_the_command_does_unless_its_graph_is_large(shop, monkeypatch):
    for store, flags in ("fraud", {}), ("timed", {"task": "link"}):
        with serving(run := shop.run(store, epochs=2, hidden=8, **flags)["run"]) as client:
            (id,) = (examples := client.get("/v1/model")["examples"])["explain"][0]["ids"]
            (found,) = client.ask("explain", ids=[id])["explanations"]
            assert found["effect_on"] and found.items() <= gm.explain(run, id).items()
            if flags:
                (pair,), asked = examples["explain"][1]["edges"], examples["explain"][1]
                (of_pair,), (scored,) = (
                    client.ask("explain", **asked)["explanations"],
                    client.ask("predict", **asked)["predictions"],
                )
                assert of_pair["prediction"] == pair["target"] and of_pair["score"] == pytest.approx(
                    scored["score"], abs=1e-4
                )
                monkeypatch.setattr(limits, "MAX_EXPLAINED_EDGES", 10)
                assert "explain" not in client.get("/v1/model")["examples"]
                assert "Use `graphmill explain --id`" in client.refusal("explain", ids=[id])
