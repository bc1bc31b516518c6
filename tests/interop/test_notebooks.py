"""Data frames in, tables out, and the tutorial in a real kernel."""

import os
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.store.database import database_of
from tests.searches import churn, searched  # noqa: F401

TUTORIAL = Path(__file__).parents[2] / "examples/tutorial.ipynb"


class Client(nbclient.NotebookClient):
    """It keeps each state of the progress bars, of which a notebook keeps the last."""

    def process_message(self, msg, cell, cell_index):
        self.shown.append(msg["content"].get("data", {}).get("text/html", ""))
        return super().process_message(msg, cell, cell_index)


def test_the_tutorial_runs_and_shows_tables_and_progress(tmp_path):
    notebook = nbformat.read(TUTORIAL, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    for cell in cells:
        cell.source = cell.source.replace("--scale 0.2", "--scale 0.05").replace('budget="15s"', 'budget="2s"')
    cells[0].source = "import graphmill.support.notebooks as own; own._REFRESH_SECONDS = 0\n" + cells[0].source
    (client := Client(notebook, timeout=300, resources={"metadata": {"path": tmp_path}})).shown = []
    client.execute(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})

    for cell in cells:
        *earlier, last = (output.data["text/html"] for output in cell.outputs if "data" in output)
        assert "<table" in last and not any(earlier), cell.source
        assert not any("Warning" in output.get("text", "") for output in cell.outputs)
    assert any("<progress" in one for one in client.shown)
    assert (tmp_path / "graphmill-runs/1/run.json").exists()


def club(members=120):
    """Members take after their team, which only the reference tells. Its name gives nothing away."""
    random = np.random.default_rng(0)
    teams = pd.DataFrame({"level": random.normal(size=20)}, pd.Index(np.arange(20), name="number"))
    side = random.integers(20, size=members)
    labels = np.where(teams.level.to_numpy()[side] > 0, "<b>up</b>", "down")
    people = pd.DataFrame({"id": [f"p{at}" for at in range(members)], "side": side, "label": labels})
    return {"teams": teams, "people": people}


@pytest.mark.parametrize(
    "references",
    [{"people.side": "teams.number"}, {"people": {"side": "teams.number"}}, {("people", "side"): ("teams", "number")}],
    ids=str,
)
def test_references_may_be_given_in_any_form(references):
    tables = club()
    graph = gm.from_tables(tables | {"people": pa.table(tables["people"])}, references)
    schemas = database_of(graph)
    assert (schemas["teams"].id, schemas["people"].references) == ("number", {"side": "teams"})
    assert "side" in graph._repr_html_() and graph.node_sets["people"].count == 120


@pytest.mark.parametrize(
    ("change", "references", "message"),
    [
        ({}, {"people.side": "team"}, "'team' names no table. Did you mean 'teams'"),
        ({}, {"people.sides": "teams.number"}, "sides"),
        ({}, {"people": "teams"}, "needs one column"),
        ({}, [("people.side", "teams")], "is no dict"),
        ({"teams": club()["teams"][:0]}, None, "has no rows"),
        ({"teams": 3}, None, "teams"),
        ({"people": {"table": club()["people"], "tiem": "id"}}, None, "tiem"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables_are_named(tmp_path, change, references, message):
    with pytest.raises(gm.InputError, match=message):
        gm.train(club() | change, tmp_path / "run", references=references)
    assert not list(tmp_path.iterdir())


def test_frames_train_and_answer_for_newer_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gm.InputError, match="a DataFrame cannot be trained on as it is"):
        gm.train(club()["people"])
    references = {"people.side": "teams.number"}
    for label, message in (None, "^the graph: has no labels"), ("label", "TABLE.COLUMN"), ("people.lable", "'label'"):
        with pytest.raises(gm.InputError, match=message):
            gm.train(club(), references=references, label=label)
    (tmp_path / "graphmill-runs/7").mkdir()
    run = gm.train(club(), references=references, label="people.label", model=["trees"], budget="2s")
    assert Path(run) == tmp_path / "graphmill-runs/8" and run["test_auc"] > 0.9

    newer = club(130)
    found = run.predict(store=newer, ids=newer["people"].id[120:]).to_pandas()
    assert (found.prediction == newer["people"].label[120:].to_numpy()).mean() >= 0.8
    with pytest.raises(gm.InputError, match="lacks the table 'teams'"):
        run.predict(store={"people": newer["people"]})


def test_results_are_dicts_and_tables(churn, searched):  # noqa: F811
    tested = gm.evaluate(churn / "run")
    frame = tested.to_pandas().set_index("model")
    assert frame.auc.iloc[0] == tested["test_auc"]
    assert frame.auc["trees-without-graph"] == tested["baselines"]["trees_without_graph"]["auc"]
    assert repr(tested).split()[:2] == ["model", frame.columns[0]]

    overall = gm.explain(churn / "run", top=3)
    assert set(overall.to_pandas().name) >= {line["column"] for line in overall["columns"]}

    predictions = gm.predict(searched).to_pandas()
    why = gm.explain(searched, predictions.id[predictions.prediction == "<b>bee</b>"].iloc[0])
    assert "&lt;b&gt;bee" in why._repr_html_() and "<b>" not in why._repr_html_()
