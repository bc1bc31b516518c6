"""Real captures, against the values that their README gives from the peers and from exact arithmetic."""

import json
import subprocess
from pathlib import Path

import pytest
from pytest import approx

from graphmill.profile import analyse
from tests.profile.builders import table

# rank: compute, idle, span, overlap %, communication
KINETO = {
    "kineto_dlrm_8rank": {
        0: (1034, 6419, 13009, 4.50, 5798),
        1: (1246, 6428, 18749, 2.47, 11336),
        2: (1068, 7046, 11350, 7.88, 3492),
        3: (1240, 8145, 18853, 3.31, 9774),
        4: (1126, 8887, 16589, 0.56, 6587),
        5: (1041, 9121, 16392, 0.64, 6251),
        6: (1051, 7051, 11410, 7.56, 3558),
        7: (1059, 8308, 10967, 9.51, 1746),
    },
    "kineto_nccl_6step": {3: (281336, 76007, 464594, 46.24, 163535)},
    "kineto_nccl_args": {0: (115655.847, 503050.991, 660551.005, 15.61, 46876.493)},
    "kineto_rocm_no_rank": {0: (110.881, 8762.845, 8911.887, None, 0)},
}
# by rank: computing, communication, overlapped, free
ASCEND = {
    "ascend_text_level0": [(8827.473, 85516.889, 4001.282, 25908.102), (8813.173, 68605.710, 3989.596, 27172.943)],
    "ascend_text_level1": [(8873.756, 105991.878, 4028.675, 25744.050), (8878.295, 100375.286, 4016.239, 26675.274)],
    "ascend_db_level0": [(8843.910, 89880.576, 3999.454, 25900.158), (8831.637, 93993.858, 3993.077, 26748.231)],
    "ascend_db_level1": [(8903.431, 102108.100, 4036.153, 25258.144), (8915.634, 98590.190, 4034.140, 25840.499)],
    "ascend_pp_4rank": [
        (231290.10, 420174.26, 0, 158558.00),
        (230903.72, 441708.38, 0, 136819.56),
        (400448.26, 277649.66, 0, 131705.28),
        (401131.70, 261498.44, 0, 147520.20),
    ],
}


@pytest.fixture
def sample(shared, tmp_path):
    def run(name, mode="all", without=None):
        folder = shared / "data/profiles" / name
        if (archive := folder / f"{name}.tar.xz").exists():
            folder = tmp_path / name
            folder.mkdir(exist_ok=True)
            subprocess.run(["tar", "-xf", archive, "-C", folder, f"--exclude={without}"], check=True)
        return analyse(folder, mode, output=tmp_path / "out", strict=True)

    return run


@pytest.mark.parametrize("name", KINETO)
def test_kineto_times_are_exact(sample, name):
    keys = "compute_us", "idle_us", "span_us", "overlap_percent", "communication_us"
    found = {row["rank"]: tuple(row[key] for key in keys) for row in sample(name)["per_rank"]}
    assert found == {rank: approx(values, abs=0.02) for rank, values in KINETO[name].items()}


@pytest.mark.parametrize(
    ("name", "unions"),
    [("kineto_gloo_4rank", [639207.789, 648507.358, 257602.036, 658584.752]), ("kineto_gloo_rank34", [1102980.645])],
)
def test_overlapping_gloo_calls_count_once(sample, name, unions):
    assert [row["communication_us"] for row in sample(name)["per_rank"]] == approx(unions, abs=0.02)


@pytest.mark.parametrize("name", ASCEND)
def test_ascend_times_are_the_profilers_and_no_rank_is_blamed(sample, name):
    result = sample(name)
    found = [
        (row["compute_us"], row["communication_us"], row["overlap_us"], row["idle_us"]) for row in result["per_rank"]
    ]
    assert found == [approx(values, abs=0.006) for values in ASCEND[name]]
    assert result["findings"] == []


def test_the_rank_with_the_least_communication_is_the_one_waited_for(sample):
    assert sample("kineto_dlrm_8rank")["stragglers"] == [7]


def test_a_slow_sampler_is_found_behind_the_others_communication(sample):
    (finding,) = sample("kineto_gloo_4rank")["findings"]
    assert (finding["rank"], finding["operation"]) == (2, "sample")
    assert finding["saving_us"] == approx(4 * 100_000, rel=0.1)


def test_text_totals_and_links_to_absent_ranks(sample):
    result = sample("ascend_text_level1")
    assert result["missing_ranks"] == [2, 3, 4, 5, 6, 7]
    calls, links = (
        json.loads(Path(result["output"], f"cluster_communication{kind}.json").read_text())["(0, 1)"]["step50"][
            "Total Op Info@17522688603477080586"
        ]
        for kind in ("", "_matrix")
    )
    times = calls["0"]["Communication Time Info"]
    assert (times["Transit Time(ms)"], times["Wait Time(ms)"]) == approx((3.6834, 5.9406), abs=1e-4)
    assert times["Wait Time Ratio"] == 0.6173
    assert sorted(links) == ["0-0", "0-1", "1-0", "1-1"]
    assert (links["0-1"]["Transport Type"], links["0-1"]["Bandwidth(GB/s)"]) == ("HCCS", 15.7599)


def test_pipeline_stages_and_their_link(sample):
    output = Path(sample("ascend_pp_4rank", without="analysis.db")["output"])
    rows = (output / "cluster_step_trace_time.csv").read_text().splitlines()
    assert [row.split('"')[1] for row in rows if ",stage," in row] == ["(0, 1)", "(2, 3)"]
    assert [row[-5:] for row in rows if ",rank," in row] == ["0,0,0", "1,0,0", "0,1,0", "1,1,0"]
    matrix = json.loads((output / "cluster_communication_matrix.json").read_text())
    link = matrix["(0, 2)"]["step13"]["Total Op Info@3985310405473756128"]["0-2"]
    assert (link["Transit Size(MB)"], link["Bandwidth(GB/s)"]) == approx((16.777216, 20.9093))


def test_database_totals_and_summaries(sample):
    for mode in ("all", "hccl_sum", "compute_op_sum", "cann_api_sum"):
        result = sample("ascend_db_level1", mode)
    total = "hccl_op_name = 'Total Op Info'"
    assert table(result, "ClusterCommunicationTime", f"{total} AND rank_id = 0")[0]["wait_time_ratio"] == 0.4807
    (link,) = table(result, "ClusterCommunicationMatrix", f"{total} AND src_rank = 0 AND dst_rank = 1")
    assert link["bandwidth"] == approx(14.8882, abs=1e-4)
    (hccl,) = table(result, "HcclAllRankStats")
    assert [hccl[key] for key in ("OpType", "Count", "SumNs", "MedianNs")] == [
        "hcom_allReduce_",
        8,
        200698290,
        5588391.5,
    ]
    ops, calls = table(result, "ComputeOpAllRankStats"), table(result, "CannApiSum")
    assert (len(ops), ops[0]["OpType"], ops[0]["Count"], ops[0]["SumNs"]) == (33, "ForeachAddList", 6, 3899856)
    assert (len(calls), *list(calls[0].values())[:4]) == (57, "aclrtSynchronizeStreamWithTimeout", 72.9, 176370460, 14)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("kineto_nccl_args", {"allreduce": 15, "broadcast": 6}),
        ("kineto_dlrm_8rank", {"all_reduce": 24, "all_to_all": 40}),
    ],
)
def test_nccl_kernels_get_their_collective_from_args_or_from_the_launch(sample, name, counts):
    assert {row["OpType"]: row["Count"] for row in table(sample(name, "hccl_sum"), "HcclAllRankStats")} == counts
