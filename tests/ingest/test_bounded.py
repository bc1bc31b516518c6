"""Edge lists larger than the memory allowed, and imports that do not get to finish."""

import json
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest

import graphmill as gm
from graphmill.ingest import sorting
from graphmill.support import threads
from tests.ingest.helpers import edges_of


@pytest.mark.parametrize("flags", ["", "--undirected", "--undirected --time t --weight w"])
@pytest.mark.parametrize("name", ["{}", "{}000000000", "n{}"])
def test_the_store_depends_on_the_edges_alone(imported, monkeypatch, name, flags):
    random = np.random.default_rng(0)
    ends = random.integers(1, 3000, size=(20_000, 2))
    ends[:8000, 1], ends[:300, 0] = 7, 9  # a hub larger than a sorted run, and one edge many times over
    convert = str if name == "n{}" else int
    rows = [(convert(name.format(u)), convert(name.format(v)), row % 50, row % 7) for row, (u, v) in enumerate(ends)]

    def text():
        return "src,dst,t,w\n" + "".join("{},{},{},{}\n".format(*rows[row]) for row in random.permutation(len(rows)))

    whole = imported(*flags.split(), edges=text())
    report = imported.summary["report"]
    expected = rows + [(v, u, t, w) for u, v, t, w in rows if flags and u != v]
    if "--time" in flags:
        assert edges_of(whole, "time", "weight") == sorted(expected)
    else:
        assert edges_of(whole) == sorted((set if flags else list)(row[:2] for row in expected))

    runs, merge = [], sorting._merge
    monkeypatch.setattr(sorting, "_merge", lambda found, *rest: runs.extend(found) or merge(found, *rest))
    monkeypatch.setattr(threads, "_chosen", 3)
    assert imported(*flags.split(), "--memory", "512K", edges=text()).digest == whole.digest
    assert imported.summary["report"] == report
    assert len(runs) > 3


def test_ids_that_turn_to_text_late(imported):
    graph = imported("--memory", "1M", edges="".join(f"{node},{node + 1}\n" for node in range(9000)) + "007,7\n")
    assert edges_of(graph) == sorted([("007", "7"), *((str(node), str(node + 1)) for node in range(9000))])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Twelve million edges between text ids: 390 MiB."""
    path = tmp_path_factory.mktemp("large") / "edges.csv"
    ids = pc.binary_join_element_wise("customer-no", pa.array(np.arange(100_000)).cast(pa.string()), "-")
    random, schema = np.random.default_rng(0), pa.schema({"src": pa.string(), "dst": pa.string()})
    with pyarrow.csv.CSVWriter(path, schema, write_options=pyarrow.csv.WriteOptions(quoting_style="none")) as writer:
        for _ in range(12):
            writer.write(pa.table([ids.take(end) for end in random.integers(len(ids), size=(2, 10**6))], schema=schema))
    yield path
    path.unlink()


@pytest.fixture
def old(imported):
    """A store to be replaced. Making it also compiles the kernels."""
    return imported("--undirected", edges="src,dst\na,b\n")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_stays_under_the_limit(large, old):
    code = (
        "import sys; from graphmill.cli.main import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    words = "import", old.path, "--edges", large, "--undirected", "--memory", "320M", "--force", "--json"
    lines = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True).stdout.splitlines()
    summary = json.loads(lines[0])
    assert (
        abs(summary["edges"] + summary["self_loops"] - 2 * (12_000_000 - summary["duplicates"])) <= 3
    )  # repeated loops
    peak = next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))
    assert peak < 320 << 20 < large.stat().st_size


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_leaves_the_old_store_or_none(spawn, cli, large, old, tmp_path, write, replacing):
    store = old.path if replacing else tmp_path / "new"
    process = spawn("import", store, "--edges", large, "--memory", "64M", "--force")
    while not any(path.stat().st_size for path in tmp_path.glob("*/*/scratch/*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert cli("info", store, "--verify", "--json").json["digest"] == old.digest if replacing else not store.exists()
    assert cli("import", store, "--edges", write("small.csv", "1,2\n"), "--force", "--json").json["edges"] == 1
    assert not list(tmp_path.glob("*/*/scratch"))


@pytest.mark.parametrize("source", ["spill", "arrays", "npz"])
def test_a_full_disk_leaves_the_old_store(spawn, large, old, write, source):
    words = {
        "spill": ("import", old.path, "--edges", large, "--memory", "64M"),
        "arrays": ("generate", old.path, "--scale", "0.01"),
        "npz": ("import", old.path, "--from", write("graph.npz", {"edges": np.zeros((10**6, 2), np.int32)})),
    }[source]
    before = sorted(old.path.rglob("*"))
    process = spawn(*words, "--force", largest_file=2 << 20)
    _, message = process.communicate()
    assert process.returncode == 2
    assert f"{old.path}: cannot be written" in message
    assert "Traceback" not in message
    assert sorted(old.path.rglob("*")) == before
    assert gm.open(old.path).digest == old.digest
