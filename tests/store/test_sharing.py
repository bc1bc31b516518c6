import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm
from graphmill.store import EDGE, EdgeSet, Graph, NodeSet, Text
from graphmill.store.sets import EdgeList
from graphmill.store.sharing import folders, share
from tests.graphs import learnable_graph, random_graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "learnable"
    learnable_graph(ids=Text.of(f"n{node}" for node in range(600))).save(path)
    return path


@pytest.fixture(autouse=True)
def shm(tmp_path, monkeypatch):
    (tmp_path / "shm").mkdir()
    monkeypatch.setenv("GRAPHMILL_SHM_DIR", str(tmp_path / "shm"))
    return tmp_path / "shm"


@pytest.fixture
def owner(spawn, store):
    process = spawn("share", store, "--name", "g", "--json")
    process.said = json.loads(process.stdout.readline())
    return process


@pytest.fixture
def worker():
    """Run Python in a real process, in which `graph` is attached."""
    started = []

    def start(code):
        command = [sys.executable, "-u", "-c", f"import graphmill as gm\ngraph = gm.attach('g')\n{code}"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        with process:
            pass


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_empty(folder):
    return not any(folder.iterdir())


def test_a_shared_graph_has_all_that_its_store_has_and_needs_it_no_more(tmp_path, shm):
    graph = random_graph(sparse=True)
    held = EdgeList(np.arange(3, dtype=np.int32), np.ones(3, np.int32), {"weight": np.ones(3, np.float32)})
    likes = EdgeSet(np.zeros(4, np.int64), np.empty(0, np.int32), target_type="item")
    nodes = graph.node_sets | {"item": NodeSet(3, Text.of("abc"))}
    Graph(nodes, {EDGE: replace(graph.edges, held_out={"test": held}), "likes": likes}).save(tmp_path / "typed")
    with share(tmp_path / "typed", "g") as notice:
        shutil.rmtree(tmp_path / "typed")
        attached = gm.attach("g")
        attached.save(tmp_path / "again")
        assert gm.open(tmp_path / "again").digest == notice.digest == attached.digest
        assert attached.node_array("seen", (), bool, node_type="item").shape == (3,)
        with pytest.raises(gm.InputError, match="node_type="):
            attached.node_array("seen", 1)
        with pytest.raises(ValueError, match="read-only"):
            attached.edge_sets[EDGE].sources[0] = 1
    assert is_empty(shm)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_however_the_owner_ends_nothing_is_left_and_workers_go_on(owner, worker, store, shm, number):
    assert owner.said.items() >= {"name": "g", "nodes": 600, "pid": owner.pid}.items()
    graph = gm.attach("g")
    total = graph.node_array("total", ())
    other = worker(
        "a = graph.node_array('total'); print(); input(); a[:] = graph.columns['feat'][:, 0]; graph.barrier(2)"
    )
    other.stdout.readline()
    owner.send_signal(number)
    assert owner.communicate()[0] == "" and owner.returncode == (-9 if number == signal.SIGKILL else 0)
    eventually(lambda: is_empty(shm))
    print(file=other.stdin, flush=True)
    graph.barrier(2, timeout=30)
    np.testing.assert_array_equal(total, gm.open(store).columns["feat"][:, 0])
    with pytest.raises(gm.InputError, match="shares no graph as 'g'"):
        gm.attach("g")
    with share(store, "g"), pytest.raises(gm.InputError, match="its owner has ended"):  # The name is another's now.
        graph.node_array("late", 1)


def test_what_a_killed_owner_and_janitor_leave_goes_at_the_next_use(owner, store, shm):
    def command_line(process):
        try:
            return (process / "cmdline").read_text()
        except OSError:
            return ""

    (janitor,) = [process for process in Path("/proc").glob("[0-9]*") if str(shm) in command_line(process)]
    os.kill(int(janitor.name), signal.SIGKILL)
    owner.kill()
    owner.wait()
    assert not is_empty(shm)
    with share(store, "another"):
        assert [folder.name for folder in shm.iterdir()] == [f"graphmill-{os.getuid()}-another"]


def test_a_worker_maps_the_owners_pages(tmp_path, spawn, worker):
    random_graph(4000, width=4000).save(tmp_path / "large")
    size = json.loads(spawn("share", tmp_path / "large", "--name", "g", "--json").stdout.readline())["bytes"]
    reader = worker("input(); graph.columns['feat'].sum(); print(); input()")

    def kilobytes(kind):
        lines = Path(f"/proc/{reader.pid}/smaps").read_text().split("\n")
        (at,) = [at for at, line in enumerate(lines) if line.endswith("node.feat.npy")]
        return sum(int(line.split()[1]) for line in lines[at : at + 14] if line.startswith(kind))

    print(file=reader.stdin, flush=True)
    reader.stdout.readline()
    # The system may unmap idle pages from the owner, and then counts them as the worker's alone. They are no copy.
    assert kilobytes("Anonymous") == 0 and 1024 * kilobytes("Shared_") > 0.5 * size


def test_workers_create_one_array_and_meet_round_after_round(store, worker):
    rounds = """
counts = graph.node_array("counts", 3, "int64")
for round in range(1, 51):
    counts[:, graph.barrier(3, timeout=60)] += 1
    graph.barrier(3, timeout=60)
    assert (counts == round).all()
"""
    with share(store, "g"):
        assert [process.wait() for process in [worker(rounds) for _ in range(3)]] == [0, 0, 0]
        graph = gm.attach("g")
        assert (graph.node_array("counts") == 50).all()
        assert next(iter(gm.batches([5], 1).fetch("counts", graph=graph)))["counts"].tolist() == [[50, 50, 50]]


def test_a_barrier_counts_neither_a_killed_worker_nor_one_that_gave_up(store, worker):
    with share(store, "g"):
        graph, waiting = gm.attach("g"), worker("graph.barrier(3)")

        def outcome(workers):
            with pytest.raises((RuntimeError, gm.InputError)) as failure:
                graph.barrier(workers, timeout=0)
            return str(failure.value)

        eventually(lambda: "only 2 of 3 workers" in outcome(3))
        assert "only 2 of 3 workers" in outcome(3) and "others wait there for 3 workers" in outcome(2)
        assert graph.barrier(1, name="apart") == 0
        waiting.kill()
        waiting.wait()
        assert "only 1 of 2 workers" in outcome(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("made", 3), r"is float32 of shape \(600, 2\), not float32 of shape \(600, 3\)"),
        (("made", None, "int8"), "not int8"),
        (("mad",), "Did you mean 'made'"),
        (("feat", 1), "has a column 'feat' already"),
        (("../up", 1), "cannot be the name"),
        (("objects", 1, object), "cannot be made"),
        (("negative", -1), "cannot be made"),
        (("huge", 10**13), r"needs [\d.]+ TiB of shared memory"),
    ],
)
def test_arrays_that_cannot_be_had(store, arguments, message):
    with share(store, "g"):
        gm.attach("g").node_array("made", 2)
        with pytest.raises(gm.InputError, match=message):
            gm.attach("g").node_array(*arguments)


def test_what_cannot_be_shared_or_found_is_explained(cli, store, tmp_path, shm):
    assert "does not exist" in cli("share", tmp_path / "none", "--name", "g").error
    for name in "a/b", "..", "", "x" * 101:
        assert "cannot be the name" in cli("share", store, "--name", name).error
    damaged = Path(shutil.copytree(store, tmp_path / "damaged"))
    (file,) = damaged.glob("*/node.feat.npy")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert f"{file}: was altered" in cli("share", damaged, "--name", "g").error
    assert is_empty(shm)
    with share(store, "graph"):
        assert "already shared as 'graph'" in cli("share", store, "--name", "graph").error
        with pytest.raises(gm.InputError, match="Did you mean 'graph'"):
            gm.attach("grape")
        assert gm.attach("graph").num_nodes == 600


def test_attaching_can_wait_for_the_owner(spawn, store):
    threading.Timer(0.05, spawn, ["share", store, "--name", "g"]).start()
    assert gm.attach("g", wait=60).num_nodes == 600


def test_only_the_users_own_folder_is_used(store, shm):
    with share(store, "g"):
        (folder,) = shm.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        (shm / folder.name.replace("-g", "-link")).symlink_to(folder)
        with pytest.raises(gm.InputError, match="not a folder of this user's alone"):
            gm.attach("link")
        if os.getuid() == 0:
            os.chown(folder, 12345, -1)
        else:
            folder.chmod(0o777)
        with pytest.raises(gm.InputError, match="not a folder of this user's alone"):
            gm.attach("g")


def test_too_little_shared_memory_is_explained_first(store, shm):
    in_small_mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16k tmpfs "$0" && "$@"', shm]
    if not shutil.which("unshare") or subprocess.run([*in_small_mount, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    command = [*in_small_mount, sys.executable, "-m", "graphmill", "share", store, "--name", "g"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 2 and "16.0 KiB free of 16.0 KiB" in ended.stderr and "--shm-size" in ended.stderr


def test_so_is_too_little_memory_behind_a_large_mount(monkeypatch):
    monkeypatch.delenv("GRAPHMILL_SHM_DIR")
    monkeypatch.setattr(folders, "available_memory", lambda: 1000)
    with pytest.raises(gm.InputError, match="only 1000 B of memory"):
        folders.check_room(2000, "it")
