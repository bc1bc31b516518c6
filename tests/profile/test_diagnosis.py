import csv
import importlib.util
import json
from pathlib import Path

import pytest
from pytest import approx

from graphmill.profile import analyse
from tests.profile.builders import ascend_rank, gpu_cluster, own_run, span, write_trace


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def test_the_straggler_is_the_rank_waited_for_whatever_the_clocks_say(tmp_path):
    clock = {0: lambda time: time + 5e6, 2: lambda time: time - 777}
    result = analyse(gpu_cluster(tmp_path, compute={2: 1.5}, clock=clock))
    (finding,) = result["findings"]
    assert (result["stragglers"], finding["operation"], finding["saving_us"]) == ([2], "gemm", approx(4 * 500))
    assert finding["evidence"]["came_last"] == 4
    assert [row["wait_us"] for row in result["per_rank"]] == approx([2000, 2000, 0, 2000])
    assert [row["transfer_us"] for row in result["per_rank"]] == approx([400] * 4)
    assert [row["clock_offset_us"] for row in result["per_rank"]] == approx([0, -5e6, -5e6 - 777, -5e6])


def test_each_rank_and_step_is_broken_down(tmp_path):
    result = analyse(gpu_cluster(tmp_path, 2, loading={1: lambda step: 900 if step == 2 else 200}))
    with Path(result["output"], "rank_steps.csv").open() as file:
        rows = {
            (row.pop("rank"), row.pop("step")): {k: float(v) for k, v in row.items()} for row in csv.DictReader(file)
        }
    assert len(rows) == 8
    times = {"compute_us": 1000, "overlap_us": 0, "transfer_us": 100, "other_us": 0, "idle_us": 200, "input_us": 192}
    assert rows["0", "2"] == times | {"span_us": 2000, "communication_us": 800, "wait_us": 700}
    assert rows["1", "2"] == times | {"span_us": 1300, "communication_us": 100, "wait_us": 0}


def test_a_drifting_clock_blames_nobody(tmp_path):
    result = analyse(gpu_cluster(tmp_path, 2, steps=2000, clock={1: lambda time: time * 1.0001}))
    assert result["stragglers"] == []
    assert (
        max(row["wait_us"] for row in result["per_rank"]) < 2000 * 6
    )  # One offset for the run would give 32 us a step.


def test_several_stragglers_come_worst_first(tmp_path):
    assert analyse(gpu_cluster(tmp_path, 8, compute={1: 1.2, 6: 1.6}, jitter=0.03))["stragglers"] == [6, 1]


@pytest.mark.parametrize(
    "loading", [lambda step: 600, lambda step: 20_000 if step == 7 else 200], ids=["always", "once"]
)
def test_a_slow_host_is_told_from_slow_compute(tmp_path, loading):
    (finding,) = analyse(gpu_cluster(tmp_path, steps=12, loading={3: loading}))["findings"]
    assert (finding["rank"], finding["operation"]) == (3, "load")
    assert finding["evidence"]["cause"] == "input" and "from the gap" in finding["summary"]


@pytest.mark.parametrize("seed", range(5))
def test_heavy_jitter_and_an_uneven_start_blame_nobody(tmp_path, seed):
    loading = {1: lambda step: 200 if step else 50_000}
    assert analyse(gpu_cluster(tmp_path, steps=30, jitter=0.25, seed=seed, loading=loading))["findings"] == []


def test_a_rank_that_only_passes_a_delay_on_is_not_blamed(tmp_path):
    """Rank 1 waits for rank 0 in their pair, so both come late to the collective of all four."""
    for rank in range(4):
        events = []
        for step in range(4):
            at, work, paired = 3000 * step, 2000 if rank == 0 else 1000, 2100 if rank < 2 else 1100
            events += [
                span("user_annotation", f"ProfilerStep#{step}", at, 3000),
                span("kernel", "gemm", at, work),
                span(
                    "kernel", "ncclKernel_AllGather", at + work, paired - work, **{"Process Group Name": rank // 2 + 1}
                ),
                span("kernel", "ncclKernel_AllReduce", at + paired, 3000 - paired, **{"Process Group Name": "0"}),
            ]
        write_trace(tmp_path / f"{rank}.json", events, rank, 4)
    result = analyse(tmp_path)
    assert (result["stragglers"], result["findings"][0]["saving_us"]) == ([0], 4000)
    assert [row["wait_us"] for row in result["per_rank"]] == [0, 4000, 4000, 4000]


@pytest.mark.parametrize("db", [False, True])
def test_a_slow_link_is_named_with_its_cost(tmp_path, db):
    for rank in range(4):
        ascend_rank(tmp_path, rank, 4, db=db, slow=3 if rank == 3 else 1)
    result = analyse(tmp_path)
    (finding,) = result["findings"]
    assert (result["slow_links"], finding["link"], finding["saving_us"]) == ([[3, 0]], [3, 0], approx(800))
    assert finding["evidence"]["usual_gb_per_s"] == approx(20)


def test_step_times_alone_show_a_straggler(tmp_path):
    for rank in range(4):
        ascend_rank(tmp_path, rank, 4, level=0, compute=1000 if rank == 1 else 700)
    result = analyse(tmp_path)
    assert (result["stragglers"], result["findings"][0]["saving_us"]) == ([1], 300)
    assert result["per_rank"][0]["wait_us"] is None


def test_planted_faults_are_named_and_healthy_clusters_cleared(shared, tmp_path):
    path = Path(__file__).parents[2] / "benchmarks/profile_detection.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(detection := importlib.util.module_from_spec(spec))
    trials = [detection.trial(shared, tmp_path / str(seed), seed) for seed in range(30)]  # The benchmark has 300.
    assert [trial for trial in trials if trial["found"] != trial["planted"]] == []
    assert sum(trial["planted"] == [[], []] for trial in trials) >= 4
    assert sum(all(trial["planted"]) for trial in trials) >= 12


def test_a_balanced_training_run_gets_no_advice(tmp_path):
    result = analyse(own_run(tmp_path))
    assert result["findings"] == []
    times = [result["per_rank"][1][f"{name}_us"] for name in ("compute", "communication", "other", "idle")]
    assert times == [20_000, 1000, 1800, 200]


def test_a_sampler_bound_step(tmp_path):
    (finding,) = analyse(own_run(tmp_path, sample={0: 900, 1: 900}))["findings"]
    assert (finding["kind"], finding["saving_us"]) == ("sampler_bound", 19 * 890)
    assert "--num-workers" in finding["advice"]


def test_a_first_step_that_loads_the_kernels_is_no_slow_sampler(tmp_path):
    path = own_run(tmp_path, 1) / "profile/rank0.trace.json"
    header, *events = json.loads(path.read_text())
    for event in events[:3]:  # step, wait, sample
        event["ts"], event["dur"] = event["ts"] - 1e6, event["dur"] + 1e6
    path.write_text(json.dumps([header, *events]))
    assert analyse(tmp_path)["findings"] == []


def test_an_unbalanced_partition(tmp_path):
    result = analyse(own_run(tmp_path, sample={1: 350}, edges={1: 2000}))
    assert sorted(kinds(result)) == ["straggler", "unbalanced_partition"]
    assert [finding["rank"] for finding in result["findings"]] == [1, 1]


def test_the_rank_that_evaluates_is_no_straggler(tmp_path):
    assert kinds(analyse(own_run(tmp_path, evaluate=5000))) == ["evaluation_bound"]


def test_a_baseline_shows_what_changed(cli, tmp_path):
    before, after = gpu_cluster(tmp_path / "before"), gpu_cluster(tmp_path / "after", steps=6, compute={1: 2})
    assert cli("profile", "-d", after).status == 0
    change = cli("profile", "-d", after, "--baseline", before, "--json").json["baseline"]
    assert (change["new_stragglers"], change["resolved_stragglers"]) == ([1], [])
    assert change["mean_step"]["wait"]["change_us"] == approx(750)
    assert change["own_work_by_rank"][0]["rank"] == 1
    assert {row["name"]: row["change_us"] for row in change["operations"]} == approx({"gemm": 250, "allreduce": 750})
    assert "Resolved stragglers: 1." in cli("profile", "-d", before, "--baseline", after).stdout
    assert sorted(path.name for path in after.glob("*/*.html")) == ["comparison.html", "report.html"]
