import csv
import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from graphmill.profile import analyse
from tests.profile.builders import GROUP, GROUP_ID, ascend_events, ascend_rank, gpu_cluster, table

KERNELS = [[100, 300, 800], [200, 900]]
NASTY = "=cmd|'/c calc'!A1\"); DROP TABLE x; --"


@pytest.fixture
def events(tmp_path):
    for rank, kernels in enumerate(KERNELS):
        ascend_events(tmp_path, rank, kernels)
    return tmp_path


def read(result, name):
    return json.loads(Path(result["output"], name).read_text())


def test_text_input_gives_the_peers_files(tmp_path):
    source = [ascend_rank(tmp_path, rank) for rank in range(2)][1] / "ASCEND_PROFILER_OUTPUT/communication.json"
    result = analyse(tmp_path)
    info = {"type": "collective", "rank_set": [0, 1], "group_name": GROUP, "group_id": GROUP_ID, "pg_name": "dp"}
    assert read(result, "communication_group.json") == {
        "collective": [[0, 1]],
        "p2p": [],
        "comm_group_parallel_info": [info],
    }
    calls, op = read(result, "cluster_communication.json")["(0, 1)"]["step5"], f"hcom_allReduce__612_1_1@{GROUP}"
    assert calls[op]["1"] == json.loads(source.read_text())["step5"]["collective"][op]
    times, bands = calls[f"Total Op Info@{GROUP}"]["1"].values()
    assert (times["Elapse Time(ms)"], times["Wait Time Ratio"], times["Synchronization Time Ratio"]) == (1, 0.3333, 0.2)
    assert (bands["HCCS"]["Bandwidth(GB/s)"], bands["HCCS"]["Size Distribution"]) == (
        20,
        {"1": [4, 0.2], "2": [2, 0.2]},
    )
    link = read(result, "cluster_communication_matrix.json")["(0, 1)"]["step5"][f"Total Op Info@{GROUP}"]["1-0"]
    assert (link["Transit Size(MB)"], link["Bandwidth(GB/s)"]) == (8, 20)


@pytest.mark.parametrize("ranks", [2, 9], ids=["in this process", "in a helper"])
def test_database_totals_count_an_operation_once_for_all_its_packet_sizes(tmp_path, ranks):
    for rank in range(ranks):
        ascend_rank(tmp_path, rank, ranks, db=True)
    result, total = analyse(tmp_path), "hccl_op_name = 'Total Op Info' AND rank_id = 1"
    assert len(table(result, "ClusterCommunicationTime")) == 3 * ranks
    (times,) = table(result, "ClusterCommunicationTime", total)
    assert (times["group_name"], times["elapsed_time"], times["wait_time_ratio"]) == (GROUP, 1, 0.3333)
    bands = table(result, "ClusterCommunicationBandwidth", total)
    assert [(row["package_size"], row["count"], row["transit_size"], row["bandwidth"]) for row in bands] == [
        (1, 4, 8, 20),
        (2, 2, 8, 20),
    ]
    assert [row["index"] for row in table(result, "ClusterStepTraceTime")] == [str(rank) for rank in range(ranks)]


@pytest.mark.parametrize(("mode", "absent"), [("communication_time", "_matrix"), ("communication_matrix", "")])
def test_a_communication_mode_writes_its_own_detail_only(tmp_path, mode, absent):
    ascend_rank(tmp_path, 0)
    everything = set(analyse(tmp_path)["files"])
    assert everything - set(analyse(tmp_path, mode)["files"]) == {f"cluster_communication{absent}.json"}


def test_compute_op_sum(events):
    result, pooled = analyse(events, "compute_op_sum"), np.concatenate(KERNELS)
    (row,) = table(result, "ComputeOpAllRankStats")
    stats = [5, pooled.mean(), pooled.std(ddof=1), *np.quantile(pooled, [0, 0.25, 0.5, 0.75, 1]), pooled.sum()]
    assert list(row.values()) == approx(["MatMul", "AI_CORE", *stats])
    by_name = table(result, "ComputeOpPerRankStatsByOpName")
    assert [(row["Rank"], row["InputShapes"], row["SumNs"]) for row in by_name] == [(0, "N/A", 1200), (1, "N/A", 1100)]
    assert len(analyse(events, "compute_op_sum", exclude_op_name=True)["tables"]) == 2


def test_cann_api_sum(events):
    result = analyse(events, "cann_api_sum", parallel_mode="sequential")
    assert [row["stdev"] for row in table(result, "CannApiSumRank")] == [round(np.std(ns), 1) for ns in KERNELS]
    (row,) = table(result, "CannApiSum")
    assert list(row.values()) == [
        "launch",
        100,
        2300,
        5,
        460,
        200,
        425,
        725,
        100,
        900,
        284.1,
        "0",
        "1",
    ]


def test_hccl_sum(events):
    result = analyse(events, "hccl_sum")
    (top,) = table(result, "HcclTopOpStats")
    assert (top["MeanNs"], top["MinRank"], top["MaxRank"]) == (500.5, 0, 1)
    assert table(result, "HcclGroupNameMap") == [{"GroupName": GROUP_ID, "GroupId": GROUP[-3:], "Ranks": "0;1"}]
    assert [row["StdNs"] for row in table(result, "HcclPerRankStats")] == [None, None]


def test_mstx_sum_pairs_marks_innermost_first_on_three_clocks(events):
    keys = "FrameworkDurationNs", "CannDurationNs", "DeviceDurationNs", "StepId"
    rows = table(analyse(events, "mstx_sum"), "MSTXMarkStats", "Rank = 1")
    assert {row["Name"]: [row[key] for key in keys] for row in rows} == {
        "a": [100, 50, 150, 9],
        "b_0": [20, 10, 30, 9],
        "b_1": [60, 30, 90, 9],
        "range": [0, 5, 7, 0],
    }


def test_mindspore_step_times_come_from_the_events(tmp_path):
    ascend_events(tmp_path, 0, [100, 300], suffix="ms")
    (row,) = table(analyse(tmp_path), "ClusterStepTraceTime")
    assert [row[key] for key in ("step", "computing", "communication", "overlapped", "free")] == [
        None,
        0.4,
        0.5,
        0.1,
        0.5,
    ]


def test_the_summaries_work_on_kineto(tmp_path):
    gpu_cluster(tmp_path, 2, 3, compute={1: 2}, kernel="void at::gemm<float>(int)")
    for mode in ("cann_api_sum", "compute_op_sum", "mstx_sum"):
        analyse(tmp_path, mode)
    result = analyse(tmp_path, "hccl_sum", top_num=2)
    assert [(row["name"], row["totalTimeNs"]) for row in table(result, "CannApiSum")] == [("cudaLaunchKernel", 36_000)]
    assert [(row["OpType"], row["SumNs"]) for row in table(result, "ComputeOpAllRankStats")] == [("at::gemm", 9e6)]
    assert [(row["MaxNs"], row["MaxRank"]) for row in table(result, "HcclTopOpStats")] == [(1.1e6, 0)] * 2
    (mark,) = table(result, "MSTXMarkStats", "Name = 'forward' AND Rank = 1 AND StepId = 2")
    assert (mark["FrameworkDurationNs"], mark["DeviceDurationNs"]) == (9000, 2e6)


def test_kineto_gets_waiting_and_transit_in_the_peers_file(tmp_path):
    calls = read(analyse(gpu_cluster(tmp_path, 2, compute={1: 2})), "cluster_communication.json")["(0, 1)"]["step1"]
    times = calls["Total Op Info@unnamed"]["0"]["Communication Time Info"]
    assert (times["Wait Time(ms)"], times["Transit Time(ms)"]) == approx((1, 0.1))


def test_names_stay_text_in_sql_and_csv(tmp_path):
    ascend_events(tmp_path, 0, [1500], name=NASTY)
    assert table(analyse(tmp_path, "compute_op_sum"), "ComputeOpAllRankStats")[0]["OpType"] == NASTY
    folder = Path(analyse(tmp_path, "compute_op_sum", export_type="notebook")["output"], "ComputeOpSum")
    with (folder / "all_stats.csv").open() as file:
        (row,) = csv.DictReader(file)
    assert (row["OpType"], row["Sum(Us)"]) == ("'" + NASTY, "1.5")
    code = [
        cell["source"]
        for cell in json.loads((folder / "stats.ipynb").read_text())["cells"]
        if cell["cell_type"] == "code"
    ]
    compile("\n".join(code), "stats.ipynb", "exec")
    assert sorted(code[1:]) == sorted(f"show('{path.name}')" for path in folder.glob("*.csv"))


def test_a_package_adds_a_recipe_through_an_entry_point(cli, events, tmp_path_factory, monkeypatch):
    """The recipe is the manual's example."""
    site, manual = tmp_path_factory.mktemp("site"), (Path(__file__).parents[2] / "docs/profile.md").read_text()
    (site / "my_recipes.py").write_text(
        next(code for code in manual.split("```python")[1:] if "(Recipe)" in code).split("```")[0]
    )
    (site / "mine-1.dist-info").mkdir()
    (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    entries = "[graphmill.profile.recipes]\nlaunches = my_recipes:Launches\nbroken = my_recipes:Absent\n"
    (site / "mine-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(site)
    result = cli("profile", "-d", events, "-m", "launches", "--json").json
    assert table(result, "Launches") == [{"Rank": 0, "Kernels": 3}, {"Rank": 1, "Kernels": 2}]
    assert "Did you mean 'launches'" in cli("profile", "-d", events, "-m", "lanches").error
    assert "cannot be loaded" in cli("profile", "-d", events, "-m", "broken").error
