import shlex

import pytest

from tests.shop import EXAMPLE, write_shop

SCRIPTS = {  # what its training must reach, and the rows of its last file
    "typed_nodes.sh": ("test_accuracy", 0.8, 120),
    "recommend.sh": ("test_auc", 0.75, 48),
    "fraud.sh": ("test_auc", 0.9, 1200),
    "embeddings.sh": ("valid_auc", 0.7, 120),
}


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLE.glob("*.sh")))
def test_the_script_runs_and_learns(cli, tmp_path, monkeypatch, script):
    """Its commands run in this process, which saves loading PyTorch for each."""
    monkeypatch.chdir(write_shop(tmp_path))
    commands = [shlex.split(line) for line in (EXAMPLE / script).read_text().splitlines() if line[0] != "#"]
    assert commands[:2] == [["set", "-e"], ["python", "make_tables.py"]]
    results, (metric, floor, rows) = {}, SCRIPTS[script]
    for program, *words in commands[2:]:
        assert program == "graphmill"
        results |= cli(*words, "--json").json
    assert results[metric] > floor
    assert results["rows"] == rows
