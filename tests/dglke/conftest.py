"""Every test runs in a folder of its own, with a small graph under data/, as DGL-KE's defaults expect."""

import pytest

from tests.triples import family_triples


@pytest.fixture(autouse=True)
def splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    rows = dict(zip(("train", "valid", "test"), family_triples(), strict=True))
    for name, triples in rows.items():
        (tmp_path / "data" / f"{name}.tsv").write_text("".join("\t".join(row) + "\n" for row in triples))
    return rows


@pytest.fixture
def dglke(cli):
    """Takes a command as a script has it."""
    return lambda line, *more: cli("dglke", *line.split(), *more)
