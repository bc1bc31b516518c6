"""tests/released holds a store and a run as each release wrote them, with that release's predictions."""

import shutil
from pathlib import Path

import pytest

from tests.shop import read_rows


@pytest.mark.parametrize("release", sorted((Path(__file__).parents[1] / "released").iterdir()), ids=lambda p: p.name)
def test_an_earlier_releases_run_opens_predicts_and_resumes(cli, tmp_path, release):
    folder = shutil.copytree(release, tmp_path / "copy")

    def predicts_as(file):
        assert cli("gnn", "predict", folder / "run", "--out", tmp_path / file).status == 0
        now, then = (
            {row["id"]: float(row["probability"]) for row in read_rows(place / file)} for place in (tmp_path, folder)
        )
        assert now == pytest.approx(then, abs=1e-5)

    assert cli("info", folder / "run", "--verify", "--json").json["status"] == "finished"
    predicts_as("predictions.csv")
    assert cli("gnn", "train", folder / "store", "--out", folder / "run", "--resume", "--epochs", 4).status == 0
    predicts_as("predictions-after-4-epochs.csv")
