"""Traces as profilers really write them: with lost times, and with JSON that is none."""

import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from graphmill.profile import analyse
from graphmill.profile.readers.kineto_json import repair
from graphmill.support.errors import InputError
from tests.profile.builders import ascend_events, ascend_rank, gpu_cluster, span, write_trace

EPOCH = 1.7e15
NCCL = "ncclDevKernel_AllReduce_Sum"


def figures(folder, mode="all", **options):
    result = analyse(folder, mode, output=folder.with_name("out"), force=True, **options)
    return {key: value for key, value in result.items() if key != "repaired"}, result["repaired"]


def cluster(tmp_path, start=EPOCH):
    """Rank 2 is the straggler. Returns the folder, and the figures before any damage."""
    folder = gpu_cluster(tmp_path / "in", compute={2: 3}, clock=dict.fromkeys(range(4), lambda time: time + start))
    clean, repaired = figures(folder)
    assert (clean["stragglers"], repaired) == ([2], [])
    return folder, clean


def rewrite(folder, rank, change):
    path = folder / f"worker{rank}.pt.trace.json.gz"
    path.write_bytes(gzip.compress(change(json.loads(gzip.decompress(path.read_bytes()))).encode(), 1))
    return path


def with_events(*events):
    return lambda trace: json.dumps(trace | {"traceEvents": [*events, *trace["traceEvents"]]})


@pytest.mark.parametrize("start", [EPOCH, 4e12, 0])
@pytest.mark.parametrize(
    "strays",
    [
        lambda now: [span("kernel", "gemm", 0, now, 7)],
        lambda now: [span("kernel", "gemm", 0, 0, 7, correlation=0)] * 1000,
        lambda now: [span("gpu_memcpy", "Memcpy HtoD", -EPOCH, 5, 7), span("kernel", NCCL, 0, 0, 8)],
        lambda now: [span("kernel", "gemm", now, 2**64 / 1e3 - now, 7)],
        lambda now: [span("kernel", "gemm", now, -EPOCH, 7), span("kernel", "gemm", now + 1e12, 5, 7)],
        lambda now: [span("cuda_runtime", "cudaMalloc", 0, now), span("user_annotation", "ProfilerStep#9", 0, now)],
    ],
)
def test_events_with_lost_times_change_no_figure(tmp_path, start, strays):
    folder, clean = cluster(tmp_path, start)
    path = rewrite(folder, 0, with_events(*(events := strays(start + 1_000_500))))
    found, (notice,) = figures(folder)
    assert found == clean
    assert notice["file"] == str(path) and notice["cause"].startswith(f"{len(events):,} event")
    with pytest.raises(InputError, match="impossible times"):
        figures(folder, strict=True)


@pytest.mark.parametrize("launched", [True, False])
def test_the_collectives_after_a_lost_one_are_matched_with_their_own(tmp_path, launched):
    for rank in range(2):
        events = []
        for number in range(4):  # Rank 0 waits 100 us in the first, 200 in the second, and so on.
            end, length = EPOCH + 1000 * (number + 1), 50 + (100 * (number + 1) if rank == 0 else 0)
            lost = (0, 0) if launched else (0, end)
            events.append(span("kernel", NCCL, *(lost if (rank, number) == (1, 1) else (end - length, length)), 8))
            events[-1]["args"] = {"correlation": number}
            events += [span("cuda_runtime", "launch", end - 900, 1, correlation=number)] * launched
        write_trace(tmp_path / f"in/{rank}.json", events, rank, 2)
    assert [row["wait_us"] for row in figures(tmp_path / "in")[0]["per_rank"]] == [100 + 300 + 400, 0]


@pytest.mark.parametrize(
    ("events", "compute"),
    [
        ([span("kernel", "k", 0, 7), span("kernel", "k", 5000, 3)], 10),
        ([span("kernel", "k", 0, 6e7), span("kernel", "k", 6e7, 2e7)], 8e7),
        ([span("kernel", "k", EPOCH, 7), span("kernel", "k", EPOCH + 9, 1.8e9)], 1.8e9 + 7),
        ([span("user_annotation", "ProfilerStep#1", EPOCH, 8e9), span("kernel", "k", EPOCH + 9, 7.2e9)], 7.2e9),
    ],
)
def test_a_clock_that_starts_at_zero_and_a_long_stall_are_real(tmp_path, events, compute):
    found, repaired = figures(write_trace(tmp_path / "in/trace.json", events, 0))
    assert (found["per_rank"][0]["compute_us"], repaired) == (compute, [])


@pytest.mark.parametrize("db", [False, True])
def test_an_ascend_collective_without_a_start_is_left_out(tmp_path, db):
    output = [ascend_rank(tmp_path / "in", rank, level=2, db=db) for rank in range(2)][1] / "ASCEND_PROFILER_OUTPUT"
    clean = figures(tmp_path / "in")[0]
    if db:
        with closing(sqlite3.connect(output / "analysis.db")) as file, file:
            file.execute("UPDATE CommAnalyzerTime SET start_timestamp = NULL WHERE rowid = 1")
    else:
        text = (output / "communication.json").read_text()
        (output / "communication.json").write_text(text.replace("1700000000000000.0", "0"))
    found, (notice,) = figures(tmp_path / "in")
    assert notice["cause"].endswith("'hcom_allReduce__612_0_1'")
    assert found["findings"] == clean["findings"]
    assert [row["delay_us"] for row in found["per_rank"]] == pytest.approx([0, 0], abs=1e-6)


def test_an_ascend_kernel_without_a_start_is_left_out(tmp_path):
    (path,) = ascend_events(tmp_path / "in", 0, [100, 200, 400]).rglob("*.db")
    with closing(sqlite3.connect(path)) as file, file:
        file.execute("UPDATE TASK SET startNs = 0 WHERE globalTaskId = 1")
    found, repaired = figures(tmp_path / "in", "compute_op_sum")
    assert (found["summary"][0]["SumNs"], found["per_rank"][0]["compute_us"]) == (500, 0.5)
    assert {notice["file"] for notice in repaired} == {str(path)}


NAMES = [
    'gemm "fused" 8',
    '5" disk',
    '"quoted"',
    '{"device": "cpu", "dtype": "float32"}(12): run',
    'Module({"a": "b"}, "c")',
    "C:\\Users\\me\\train.py(3): <module>",
    "D:\\temp\\",
    '"""A docstring\nof two lines"""',
]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", NAMES)
def test_an_unescaped_name_is_read_as_written(name, indent):
    events = [span("kernel", "NAME", 1, 2, note='a "valid" \\ one'), {"ph": "M", "args": {"name": "NAME"}}]
    text = json.dumps({"traceEvents": events}, indent=indent)
    repaired, notice = repair(text.replace("NAME", name))
    assert json.loads(repaired, strict=False) == json.loads(text.replace('"NAME"', json.dumps(name)))
    assert notice == f"2 values are not valid JSON, the first on line {6 if indent else 1}"
    assert repair(text) == (text, "")


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace('"load"', '"load", "Call stack": "say "hi", "there";C:\\src\\a.py"'),
        lambda text: text.removesuffix("}") + ', "traceName": "C:\\temp\\"\n}',
        lambda text: text.replace('"correlation"', '"GB/s": inf, "Description": , "size": N/A, "correlation"'),
    ],
)
def test_a_repaired_rank_has_its_clean_figures_even_if_strict(tmp_path, change):
    folder, clean = cluster(tmp_path)
    path = rewrite(folder, 2, lambda trace: change(json.dumps(trace, indent=1)))
    found, (notice,) = figures(folder, strict=True)
    assert (found, notice["file"]) == (clean, str(path))


def test_a_rank_that_cannot_be_repaired_for_certain_is_skipped_at_a_named_line(cli, tmp_path):
    folder, _ = cluster(tmp_path)
    path = rewrite(folder, 1, lambda trace: json.dumps(trace, indent=1).replace('"gemm",', '"gemm,', 1))
    line = gzip.decompress(path.read_bytes()).partition(b'"gemm,')[0].count(b"\n") + 2  # where the string seems to end
    outcome = cli("profile", "-d", folder, "--json")
    assert f"{path}: is truncated or not JSON at line {line}," in outcome.stderr and '"gemm,' in outcome.stderr
    assert (outcome.json["missing_ranks"], outcome.json["stragglers"]) == ([1], [2])
