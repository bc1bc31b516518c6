import runpy
import shutil
import sys


def test_the_worked_example(tmp_path, pytestconfig, monkeypatch, cli, capsys):
    shutil.copytree(pytestconfig.rootpath / "examples/stream", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path("make_slices.py")
    slices = cli("stream", "config.yaml", "--until", "20260302/1100", "--json").json["slices"]
    assert len(slices) == 36 and all(entry["published"] for entry in slices)
    assert slices[-1]["metrics"]["mrr"] > 0.2 and slices[-1]["evicted"]
    runpy.run_path("follow.py")
    assert set(capsys.readouterr().out.split()[-3:]) < {f"item{number}" for number in range(5)}
