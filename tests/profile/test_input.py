"""Slow data loaders and stalls that move. benchmarks/profile_faults.py recorded the real jobs in `recorded`."""

import gzip
import json
import time
from pathlib import Path

import pytest
import torch
from pytest import approx

from benchmarks.profile_faults import CASES, found
from graphmill.profile import analyse
from tests.profile.builders import gpu_cluster, span, write_trace

RECORDED = Path(__file__).with_name("recorded")
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


@pytest.mark.parametrize("case", CASES)
def test_a_real_jobs_fault_is_named_and_nothing_else(cli, case, tmp_path):
    outcome = cli("profile", "-d", RECORDED / case, "-o", tmp_path)
    result = json.loads((tmp_path / "diagnosis.json").read_text())
    assert found(result) == CASES[case][1] and not result["observations"]
    assert ("data loader" in outcome.stdout) == ("--fault loader" in CASES[case][0] or case == "moving-loader")
    assert ("No straggler" in outcome.stdout) == case.startswith("healthy")
    if case in ("loader-on-all", "loader-on-all-own-loader"):  # Each batch took 0.1 s.
        assert result["mean_step"]["input_us"] == approx(100_000, rel=0.05) and "on all ranks" in outcome.stdout


def test_each_stall_is_put_down_to_the_rank_that_slept(tmp_path):
    (finding,) = analyse(RECORDED / "moving-loader", output=tmp_path)["findings"]
    slept = set()
    for rank in 0, 1:
        events = json.loads(gzip.decompress((RECORDED / f"moving-loader/rank{rank}.json.gz").read_bytes()))[
            "traceEvents"
        ]
        steps = sorted((one["ts"], one["name"].partition("#")[2]) for one in events if "ProfilerStep" in one["name"])
        long = [one["ts"] for one in events if one["name"] == LOADER and one["dur"] > 90_000]
        slept |= {(max(step for step in steps if step[0] <= start)[1], rank) for start in long}
    named = {(one["step"], one["rank"]) for one in finding["evidence"]["stalls"]}
    assert named <= slept and len(named) >= len(slept) - 1 == 11  # The first collective accuses no rank.


def test_this_torchs_loader_is_recognised_and_its_operators_are_no_compute(tmp_path):
    def collate(items):
        time.sleep(0.02)
        return torch.rand(300, 300).inverse()

    steps = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], schedule=steps) as profiler:
        for rows in torch.utils.data.DataLoader(range(4), collate_fn=collate):
            rows[0].sum()
            profiler.step()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    (finding,) = (result := analyse(tmp_path))["findings"]
    assert (finding["kind"], finding["operation"]) == ("input_bound", LOADER) and "num_workers" in finding["advice"]
    assert 0 < result["mean_step"]["other_us"] < result["mean_step"]["input_us"]


@pytest.mark.parametrize(("kernel_us", "thread", "input_us"), [(300, 1, 600), (1000, 1, 0), (300, 2, 0)])
def test_a_loader_costs_only_while_the_loop_waits_for_it_and_the_device_is_idle(tmp_path, kernel_us, thread, input_us):
    events = []
    for step, now in enumerate(range(10_000, 20_000, 1000)):
        events += [
            span("user_annotation", f"ProfilerStep#{step}", now, 1000),
            span("cuda_runtime", "cudaLaunchKernel", now, 5, correlation=step),
            span("kernel", "gemm", now, kernel_us, 7, correlation=step),
            span("user_annotation", "get_batch", now + 10, 1),
            span("user_annotation", LOADER, now + 100, 800, thread),
        ]
    result = analyse(write_trace(tmp_path / "trace.json", events).parent)
    assert result["per_rank"][0]["input_us"] == 9 * input_us  # The last one is after the device's last work.
    assert found(result) == [("input_bound", None, None)] * bool(input_us)


@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_on_devices_a_stall_that_moves_blames_no_rank(tmp_path, ranks):
    loading = {rank: lambda step, rank=rank: 3000 if step % ranks == rank else 200 for rank in range(ranks)}
    (finding,) = analyse(gpu_cluster(tmp_path, ranks, 64, loading=loading, jitter=0.03))["findings"]
    assert (finding["kind"], finding["evidence"]["cause"]) == ("moving_stall", "input")
    assert [one["rank"] for one in finding["evidence"]["stalls"]] == [step % ranks for step in range(1, 64)]
    assert finding["saving_us"] == approx(63 * 2800, rel=0.02)


@pytest.mark.parametrize("factor", [1.2, 3])
def test_a_steady_straggler_is_named_beside_a_stall_that_moves(tmp_path, factor):
    loading = {rank: lambda step, rank=rank: 9000 if step % 8 == rank else 200 for rank in range(4)}
    result = analyse(gpu_cluster(tmp_path, 8, 32, loading=loading, compute={6: factor}))
    assert sorted(found(result)) == [("moving_stall", None, "input"), ("straggler", 6, "compute")]


def test_a_rank_whose_stalls_take_most_of_the_time_is_named_among_anothers_slight_ones(tmp_path):
    loading = {0: lambda step: 1500 if step % 3 == 0 else 200, 1: lambda step: 12_000 if step % 3 == 1 else 200}
    assert found(analyse(gpu_cluster(tmp_path, 2, 60, loading=loading))) == [("straggler", 1, "input")]


def test_a_loader_that_is_slow_everywhere_and_slower_on_one(tmp_path):
    loading = dict.fromkeys(range(4), lambda step: 2000) | {1: lambda step: 4000}
    result = analyse(gpu_cluster(tmp_path, steps=12, loading=loading))
    assert sorted(found(result)) == [("input_bound", None, None), ("straggler", 1, "input")]
