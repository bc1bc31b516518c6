"""The driver that rewrites docs/benchmarks.md. Here its benchmarks are stand-ins that take no time."""

import shutil
import sys
from importlib import import_module

import pytest

from tests.docs.pages import ROOT, text_of
from tests.docs.parsing import parse

FILES = "docs/benchmarks.md", "README.md", "docs/speed.svg"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    return import_module("run")


@pytest.fixture
def drive(run, tmp_path):
    """Runs the driver on a copy of the pages. It returns its status, and the files afterwards."""
    (tmp_path / "docs").mkdir()
    for name in FILES:
        shutil.copy(ROOT / name, tmp_path / name)

    def drive(*words):
        status = run.main(
            [*map(str, words), f"--into={tmp_path}", f"--work={tmp_path}/work", f"--shared={tmp_path}/none"]
        )
        return status, [(tmp_path / name).read_text("utf-8") for name in FILES]

    return drive


def test_the_readmes_figures_and_chart_are_those_of_the_page(drive):
    assert drive("--headlines") == (0, [*map(text_of, FILES)]), "Run `python benchmarks/run.py --headlines`."


def test_each_benchmark_has_its_place_on_the_page_and_a_script_that_takes_its_flags(run):
    assert sorted(run.page.names(text_of(FILES[0]))) == sorted(run.BENCHMARKS)
    for benchmark in run.BENCHMARKS.values():
        assert set(benchmark.peers) <= set(run.peers.PEERS)
        script, _, flags = benchmark.command.partition("profile_overhead.py ")  # It hands its flags on.
        for command in *benchmark.before, f"graphmill gnn train {flags} --out run" if flags else script:
            parse(command)


def test_each_script_with_figures_is_run(run):
    listed = " ".join(benchmark.command for benchmark in run.BENCHMARKS.values())
    unlisted = {path.name for path in (ROOT / "benchmarks").glob("*.py") if f"/{path.name}" not in listed}
    assert unlisted == {"run.py", "profile_agreement.py", "queued_reads.py"}


def test_a_benchmark_replaces_its_own_figures_and_no_others(run, drive, monkeypatch):
    script = "import sys, json; print(sys.argv[1]); [print(json.dumps(dict(step_ms=ms, same=True))) for ms in (1, 2)]"
    monkeypatch.setitem(run.BENCHMARKS, "serve", run.Benchmark(f"python -c '{script}' WORK/graph"))
    status, (page, *others) = drive("serve")
    assert (status, others) == (0, [*map(text_of, FILES[1:])])
    assert run.page.figures(page, "serve").startswith(
        "WORK/graph\n\n| Step ms | Same |\n|---|---|\n| 1 | True |\n| 2 | True |\n\n*By `python -c"
    )
    assert run.page.with_figures(page, "serve", "") == run.page.with_figures(text_of(FILES[0]), "serve", "")


@pytest.mark.parametrize(
    ("command", "outcome"),
    [
        ("python -c 'print(1); exit(1)'", "failed"),
        ("python -c pass", "failed: it printed nothing"),
        ("python -c 'print(1)' DATA/missing", "skipped: it needs DATA/missing"),
    ],
)
def test_a_benchmark_that_does_not_finish_keeps_its_figures(run, drive, monkeypatch, capsys, command, outcome):
    monkeypatch.setitem(run.BENCHMARKS, "serve", run.Benchmark(command))
    assert drive("serve") == (1, [*map(text_of, FILES)])
    assert f"serve: {outcome}" in capsys.readouterr().out


def test_new_figures_reach_the_readme_and_the_chart(drive, tmp_path):
    rows = "sampling with relabelling, ms", "training step, ms", "full inference, s"
    printed = ["| | graphmill | PyG | Against the faster peer |", "|---" * 4 + "|"]
    (tmp_path / "printed").write_text("\n".join(printed + [f"| {row} | 1,234 | 617 | 0.5x |" for row in rows]))
    status, (_, readme, chart) = drive("--from-output", tmp_path / "printed", "gnn_cpu")
    assert status == 0 and "| 1,234 ms | 1,234 ms | 1,234 s |" in readme and chart.count(">0.5x<") == 4  # and a tick
