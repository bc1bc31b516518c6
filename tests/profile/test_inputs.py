"""Finding ranks, bad files, limits, and the output folder."""

import gzip
import json
import os
import shutil
import subprocess
import sys

import pytest

from graphmill.profile.readers import kineto_workers
from graphmill.support import threads
from tests.profile.builders import ascend_events, ascend_rank, gpu_cluster, own_run, span, table, write_trace

OUTPUT = "ASCEND_PROFILER_OUTPUT"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compute_times(outcome):
    return {row["rank"]: row["compute_us"] for row in outcome.json["per_rank"]}


def test_nested_ranks_are_found_and_missing_ones_named(cli, tmp_path):
    ascend_rank(tmp_path / "node0", 0, 6)
    ascend_rank(tmp_path / "node1" / "deeper", 4, 6)
    (tmp_path / "node0" / "loop").symlink_to(tmp_path)
    outcome = cli("profile", "--collection_path", tmp_path, "--json")
    assert (outcome.json["ranks"], outcome.json["missing_ranks"]) == (2, [1, 2, 3, 5])
    assert "4 of 6 ranks are missing: 1-3, 5." in outcome.stderr


def test_the_newer_of_two_captures_wins(cli, tmp_path):
    ascend_rank(tmp_path / "ascend", 0, 1, stamp=20250102000000, compute=800)
    ascend_rank(tmp_path / "ascend", 0, 1, stamp=20250101000000000, compute=900)
    write_trace(tmp_path / "kineto/a.json", [span("kernel", "k", 2000, 800)], 0)
    write_trace(tmp_path / "kineto/b.json", [span("kernel", "k", 1000, 900)], 0)
    for folder in tmp_path.iterdir():
        outcome = cli("profile", "-d", folder, "--json")
        assert compute_times(outcome) == {0: 800}
        assert "rank 0 has 2 captures. Using the newer one" in outcome.stderr


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda root: ascend_rank(root, 1, suffix="ms"), ("PyTorch", "MindSpore")),
        (lambda root: ascend_rank(root, 1, db=True), ("Ascend text", "Ascend database")),
        (lambda root: gpu_cluster(root, 2), ("Ascend", "Chrome traces")),
    ],
)
def test_a_mix_is_refused(cli, tmp_path, add, words):
    ascend_rank(tmp_path, 0)
    add(tmp_path)
    error = cli("profile", "-d", tmp_path).error
    assert all(word in error for word in ("a mix of", *words))
    assert not (tmp_path / "cluster_analysis_output").exists()


def test_a_rank_without_distributed_info_comes_from_the_file_name(cli, tmp_path):
    for rank in (0, 12):
        write_trace(tmp_path / f"rank-{rank}.json", [span("Kernel", "k", "5", 1 + rank, "stream 7")])
    assert compute_times(cli("profile", "-d", tmp_path, "--json")) == {0: 1, 12: 13}


def test_another_users_folder_draws_a_warning(cli, tmp_path, monkeypatch):
    assert "another user" not in cli("profile", "-d", gpu_cluster(tmp_path)).stderr
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert "belongs to another user" in cli("profile", "-d", tmp_path).stderr


DAMAGE = {
    "cut": lambda content: content[: len(content) * 2 // 3],
    "empty": lambda content: b"",
    "foreign": lambda content: b'{"name": "settings", "values": [1, 2]}',
    "binary": lambda content: bytes(range(256)) * 20,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["analysis.db", "step_trace_time.csv", "communication.json", "communication_matrix.json", "trace"]
)
def test_a_bad_file_is_named_and_skipped_or_refused(cli, tmp_path, name, damage):
    if name == "trace":
        path = gpu_cluster(tmp_path, 3) / "worker2.pt.trace.json.gz"
    else:
        path = [ascend_rank(tmp_path, rank, 3, db=name.endswith(".db")) for rank in range(3)][2] / OUTPUT / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert str(path) in cli("profile", "-d", tmp_path, "--strict").error
    assert not (tmp_path / "cluster_analysis_output").exists()
    outcome = cli("profile", "-d", tmp_path, "--json")
    assert outcome.stderr.count(f"warning: {path}") == 1
    assert [entry["file"] for entry in outcome.json["skipped"]] == [str(path)]
    assert outcome.json["ranks"] == (3 if name.startswith("communication") else 2)


def test_a_bad_database_leaves_no_rows_when_a_helper_copies_them(cli, tmp_path):
    path = [ascend_rank(tmp_path, rank, 9, db=True) for rank in range(9)][4] / OUTPUT / "analysis.db"
    path.write_bytes(path.read_bytes().replace(b"StepTraceTime(step, computing", b"StepTraceTime(step, commuting"))
    result = cli("profile", "-d", tmp_path, "--json").json
    assert {row["rank_id"] for row in table(result, "ClusterCommunicationTime")} == set(range(9)) - {4}


def test_helper_processes_give_the_same_result(cli, tmp_path, monkeypatch):
    folder = gpu_cluster(tmp_path, compute={1: 1.5})
    (folder / "notes.json").write_text("[1")
    alone = cli("profile", "-d", folder, "--json").json
    monkeypatch.setattr(kineto_workers, "WORTH_HELPERS", 0)
    monkeypatch.setattr(threads, "_chosen", 2)
    assert len(kineto_workers.parse_in_parallel(sorted(folder.glob("*.json*")))) == 4
    assert cli("profile", "-d", folder, "--json").json == alone


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"gemm"', '"ge\tmm"').encode(),
        lambda text: text.replace('"gemm"', '"gémm"').encode("latin-1"),
        lambda text: text.replace('"pid": 1', '"pid": NaN').encode(),
        lambda text: gzip.compress(text[:50].encode()) + gzip.compress(text[50:].encode()) + b"\0\0",
        lambda text: json.dumps(json.loads(text)["traceEvents"], indent=2).encode(),
    ],
)
def test_traces_as_tools_really_write_them(cli, tmp_path, resave):
    path = write_trace(tmp_path / "trace.json", [span("kernel", "gemm", 10, 5.5), span("kernel", "gemm", 12, 8)], 0)
    content = resave(path.read_text())
    path = path.with_suffix(".json.gz" if content.startswith(b"\x1f") else ".json")
    path.write_bytes(content)
    assert compute_times(cli("profile", "-d", path, "--json", "--strict")) == {0: 10}


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("Step times\n\n" + text.upper() + "\n,,,\n").encode(),
        lambda text: text.replace("\n5,", "\n5.0,").encode(),
        lambda text: ("Device_id," + text.replace("\n5,", "\n3,5,")).encode(),
    ],
)
def test_step_tables_as_spreadsheets_save_them(cli, tmp_path, resave):
    path = ascend_rank(tmp_path, 0, 1, compute=712.5) / OUTPUT / "step_trace_time.csv"
    path.write_bytes(resave(path.read_text()))
    (row,) = cli("profile", "-d", tmp_path, "--json", "--strict").json["per_rank"]
    assert (row["compute_us"], row["wait_us"]) == (712.5, 200)


@pytest.mark.parametrize("cell", ['"712,5"', "nan", "1e300"])
def test_an_unclear_number_is_named_with_its_place(cli, tmp_path, cell):
    path = ascend_rank(tmp_path, 0, 1, compute=712.5) / OUTPUT / "step_trace_time.csv"
    path.write_text(path.read_text().replace("712.5", cell))
    assert "line 2, column 'Computing'" in cli("profile", "-d", tmp_path, "--strict").error


def test_limits_of_size_and_nesting(cli, tmp_path):
    (tmp_path / "deep.json").write_text('{"other": ' + "[" * 200_000 + "]" * 200_000 + ', "traceEvents": []}')
    assert "nested past the limit" in cli("profile", "-d", tmp_path / "deep.json").error
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(5 << 30)
    assert "limit of 4.0 GiB" in cli("profile", "-d", tmp_path / "large.json").error
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b" " * (16 << 20)) * 500)
    assert "over 200 times" in cli("profile", "-d", tmp_path / "bomb.json.gz").error
    tmp_path.joinpath(*"d" * 20).mkdir(parents=True)
    assert "16 levels" in cli("profile", "-d", tmp_path / "d").error


def test_a_trace_of_a_later_version_asks_for_an_upgrade(cli, tmp_path):
    path = own_run(tmp_path) / "profile/rank0.trace.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    assert "Upgrade graphmill" in cli("profile", "-d", tmp_path).error


def test_a_mode_without_data_says_what_to_collect(cli, tmp_path):
    ascend_rank(tmp_path / "text", 0, level=0)
    assert "export_type=db" in cli("profile", "-d", tmp_path / "text", "-m", "cann_api_sum").error
    assert "Level1" in cli("profile", "-d", tmp_path / "text", "-m", "communication_time").stderr
    assert "Only Ascend" in cli("profile", "-d", gpu_cluster(tmp_path / "gpu"), "-m", "communication_matrix").stderr
    assert "belongs to the summaries" in cli("profile", "-d", tmp_path / "gpu", "--export_type", "db").error


def test_both_folders_are_checked_before_anything_is_read(cli, tmp_path):
    assert "does not exist" in cli("profile", "-d", tmp_path / "absent").error
    assert "no readable profile" in cli("profile", "-d", tmp_path).error
    (tmp_path / "bad.json").write_text("{")
    error = cli("profile", "-d", tmp_path, "-o", tmp_path / "bad.json" / "out").error
    assert "cannot be written" in error
    assert "warning" not in error


def test_only_the_output_folder_is_written(cli, tmp_path):
    ascend_rank(tmp_path / "in", 0, db=True)
    before = contents(tmp_path)
    result = cli("profile", "-d", tmp_path / "in", "-o", tmp_path / "out", "--json").json
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(result["files"])
    shutil.rmtree(tmp_path / "out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mode", ["all", "compute_op_sum"])
def test_a_different_result_replaces_nothing_without_force(cli, tmp_path, mode):
    ascend_events(tmp_path, 0, [100])
    for earlier in ("hccl_sum", mode, mode):
        assert cli("profile", "-d", tmp_path, "-m", earlier).status == 0
    before = contents(tmp_path / "cluster_analysis_output")
    ascend_events(tmp_path, 1, [200])
    assert "--force" in cli("profile", "-d", tmp_path, "-m", mode).error
    assert contents(tmp_path / "cluster_analysis_output") == before
    result = cli("profile", "-d", tmp_path, "-m", mode, "--force", "--json").json
    assert len(table(result, "ClusterStepTraceTime" if mode == "all" else "ComputeOpPerRankStatsByOpType")) == 2
    assert len(table(result, "HcclPerRankStats")) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("db", [False, True])
def test_a_full_disk_leaves_nothing_half_written(spawn, tmp_path, db):

    for rank in range(9):
        ascend_rank(tmp_path, rank, 9, db=db)
    process = spawn("profile", "-d", tmp_path, largest_file=4000)
    assert "cannot be written" in process.communicate()[1]
    assert process.returncode == 2
    assert not (tmp_path / "cluster_analysis_output").exists()


def test_neither_torch_nor_numba_is_loaded(tmp_path):
    script = "import sys; from graphmill.cli.main import main; main(sys.argv[1:]); "
    script += "print({'torch', 'numba'} & set(sys.modules))"
    done = subprocess.run(
        [sys.executable, "-c", script, "profile", "-d", own_run(tmp_path)], capture_output=True, text=True
    )
    assert done.stdout.startswith("graphmill profiles: 2 ranks, 20 steps")
    assert done.stdout.endswith("set()\n")
