"""Containers, and Windows and macOS as far as Linux can play them."""

import ctypes
import importlib
import json
import mmap
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import graphmill as gm
from graphmill.models import lightgbm_library
from graphmill.serve.index import Index
from graphmill.store.arrays import ArrayWriter
from graphmill.store.row_file import RowFile
from graphmill.support import cgroups, memory, systems, threads
from tests.graphs import learnable_graph
from tests.serving import serving
from tests.shop import write_shop

GIB = 1 << 30
SLURM = (
    "0::/job 7/step/task",
    ["/ {0} rw - cgroup2 cgroup2 rw"],
    {
        "job 7/memory.max": GIB,
        "job 7/memory.stat": f"anon {GIB // 4}\nfile {GIB // 2}\nshmem {GIB // 4}",
        "job 7/step/cpu.max": "150000 100000",
        "job 7/step/task/cpu.max": "max 100000",
        "job 7/step/task/memory.max": "max",
    },
)
VERSION_1 = (
    "4:memory:/docker/a b/inner\n2:cpu,cpuacct:/docker/a b\n0::/",
    [
        r"/docker/a\040b {0}/memory rw master:1 - cgroup cgroup rw,memory",
        r"/docker/a\040b {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
        "/ {0}/unified rw - cgroup2 cgroup2 rw",
    ],
    {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/inner/memory.limit_in_bytes": GIB,
        "memory/inner/memory.stat": f"rss 1\nshmem 1\ntotal_rss {GIB // 4}\ntotal_shmem {GIB // 4}",
        "cpu/cpu.cfs_quota_us": 150000,
        "cpu/cpu.cfs_period_us": 100000,
    },
)


@pytest.fixture(params=[SLURM, VERSION_1], ids=["nested", "version 1"])
def container(request, tmp_path, monkeypatch):
    """Of 1 GiB, half of it in use, and one and a half of 64 cores."""
    groups, mounts, files = request.param
    mountinfo = "\n".join(f"30 20 0:30 {mount.format(tmp_path)}" for mount in mounts)
    for name, text in (files | {"cgroup": groups, "mountinfo": mountinfo}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_cores", threads._cores.__wrapped__)


def test_every_limit_on_the_way_to_the_root_counts(container):
    assert (memory.machine_memory(), memory.available_memory(), threads._cores()) == (GIB, GIB // 2, 2)


def test_a_quota_reaches_pytorch_and_blas(container, monkeypatch):
    told = []
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", told.append)
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count, library: told.append((count, library)))
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    threads.sync_torch_threads()
    assert told == [2, (2, "blas")]


def test_the_system_is_asked_for_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "Path", lambda _: tmp_path / "no procfs")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=3 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=5, peak_wset=7))
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="win32"))
    assert (memory.machine_memory(), memory.resident_memory()) == (3 * GIB, (5, 7))


def in_use():
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if not descriptor.is_dir():  # Here `rmtree` holds folders open, and there it does not.
                paths.add(str(descriptor.readlink()))
    return paths


@pytest.fixture
def windows(monkeypatch, tmp_path):
    """Without Linux's own calls; and what is open or mapped, or holds such a file, is not renamed or deleted."""
    if sys.platform != "linux":
        pytest.skip("it is played by Linux")

    def refusing(function, count):
        def call(*paths, **options):
            folder = f"/proc/self/fd/{options['dir_fd']}" if options.get("dir_fd") is not None else ""
            for path in (os.path.realpath(Path(folder, path)) for path in paths[:count]):
                if Path(path).name != ".lock" and any(f"{used}/".startswith(f"{path}/") for used in in_use()):
                    raise PermissionError(13, "The file is being used by another process", path)
            return function(*paths, **options)

        return call

    for name, count in ("rename", 2), ("replace", 2), ("unlink", 1), ("remove", 1):
        monkeypatch.setattr(os, name, refusing(getattr(os, name), count))
    for name in "preadv", "pread", "pwrite", "sched_getaffinity", "posix_fadvise", "posix_fallocate", "O_DIRECT":
        monkeypatch.delattr(os, name)
    for name in "MADV_DONTNEED", "MADV_HUGEPAGE", "MADV_RANDOM":
        monkeypatch.delattr(mmap, name)
    for module in "systems", "files":
        monkeypatch.setattr(f"graphmill.support.{module}.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("graphmill.store.queued_reads._CALLS", None)
    monkeypatch.chdir(write_shop(tmp_path))


def stray_files(store):
    manifest = (store / "manifest.json").read_text()
    return [path for path in store.glob("segment-*/*") if json.dumps(path.name) not in manifest]


@pytest.mark.parametrize(
    "source",
    [
        "--edges follows.csv --nodes users.csv --label taste --undirected --feature-type int8",
        "--edges buys.csv --two-sided --time when --memory 1M",
        "--from schema.yaml",
    ],
)
def test_windows_imports_and_replaces_a_store(windows, cli, source):
    for _ in range(2):
        assert cli("import", "store", *source.split(), "--force", "--json").json["nodes"]
        assert not stray_files(Path("store")) and len(list(Path("store").glob("segment-*"))) == 1
    assert cli("info", "store", "--verify").status == 0


def test_windows_trains_resumes_replaces_predicts_and_serves(windows, cli):
    small = {"model": "sage", "fanout": [2], "hidden": 4}
    for force in False, True:
        run = gm.train(learnable_graph(60), "run", epochs=1, force=force, **small)
    assert gm.train("run/data/store", "run", resume=True, epochs=2, **small)["steps"] == 2 * run["steps"]
    predicted = gm.predict("run").to_pylist()
    with serving("run") as server:
        assert (
            server.ask("predict", ids=[predicted[59]["id"]])["predictions"][0]["prediction"]
            == predicted[59]["prediction"]
        )
    for force in False, True:
        gm.train("run/data/store", "trees", model=["trees"], budget="5s", force=force)
    assert gm.predict("trees").num_rows == len(predicted) == 60
    assert cli("import", "kg", "--triples", "buys.csv", "--columns", "user_id,channel,item_id").status == 0
    for flags in "--epochs 2", "--epochs 4 --resume", "--epochs 1 --force":
        assert cli(
            "kge", "train", "kg", "--out", "kge", "--model", "distmult", "--dim", 8, *flags.split(), "--json"
        ).json["mrr"]


def test_windows_reads_features_from_the_disk(windows, tmp_path):
    rows, writer = np.arange(6000, dtype=np.float32).reshape(-1, 3), ArrayWriter(tmp_path / "rows.npy", "f4", (3,))
    writer.append(rows)
    writer.finish()
    file, some = RowFile(writer.path, rows, True), np.array([0, 7, 1999])
    assert (file.read_range(5, 2).tolist(), file.read_rows(some).tolist()) == (rows[5:7].tolist(), rows[some].tolist())


@pytest.mark.parametrize(
    "command", ["partition store --parts 2 --out parts", "stream config.yaml", "gnn train store --out run --procs 2"]
)
def test_windows_is_told_what_it_cannot_do(windows, cli, command):
    learnable_graph(20).save("store")
    assert "needs Linux or macOS" in cli(*command.split()).error


def test_off_linux_faiss_is_never_loaded(monkeypatch):
    monkeypatch.setattr(systems, "sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(ImportError, match="on Linux alone"):
        Index(np.ones((9, 2), np.float32), None, "dot", threading.Event())


def test_off_linux_lightgbm_starts_no_thread(monkeypatch, request):
    library, most = lightgbm_library.lightgbm.basic._LIB, ctypes.c_int()
    request.addfinalizer(lambda: library.LGBM_SetMaxThreads(-1))
    monkeypatch.setattr(systems, "sys", SimpleNamespace(platform="darwin"))
    importlib.reload(lightgbm_library)
    library.LGBM_GetMaxThreads(ctypes.byref(most))
    assert most.value == 1
