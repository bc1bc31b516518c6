import json
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

from graphmill.runtime.trace import NO_RECORDER, Recorder
from graphmill.support.errors import InputError


def spans(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def test_spans_nest_and_carry_args_added_inside(tmp_path):
    with Recorder(tmp_path, rank=1, ranks=2) as recorder, recorder.span("step", step=7) as args:
        with recorder.span("wait"):
            time.sleep(0.01)
        args["edges"] = np.int64(12)
    path = tmp_path / "rank1.trace.json"
    header = json.loads(path.read_text())[0]["args"]
    assert (header["format"], header["version"], header["rank"], header["ranks"]) == ("graphmill-trace", 1, 1, 2)
    wait, step = spans(path)
    assert step["args"] == {"step": 7, "edges": 12}
    assert wait["dur"] >= 10_000
    assert step["ts"] <= wait["ts"] <= wait["ts"] + wait["dur"] <= step["ts"] + step["dur"]


def test_no_span_of_any_thread_is_lost(tmp_path):
    def work(worker):
        for index in range(5000):
            with recorder.span("sample", worker=worker, index=index):
                pass

    with Recorder(tmp_path) as recorder:
        threads = [threading.Thread(target=work, args=(worker,)) for worker in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    found = spans(tmp_path / "rank0.trace.json")
    assert sorted((s["args"]["worker"], s["args"]["index"]) for s in found) == [
        (worker, index) for worker in range(4) for index in range(5000)
    ]
    assert len({span["tid"] for span in found}) == 4


def test_memory_does_not_grow_with_the_run(tmp_path):
    tracemalloc.start()
    with Recorder(tmp_path) as recorder:
        for step in range(40_000):
            with recorder.span("step", step=step):
                pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20


def test_an_earlier_capture_is_kept(tmp_path):
    for name in ("first", "second"):
        with Recorder(tmp_path) as recorder, recorder.span(name):
            pass
    assert spans(tmp_path / "rank0.trace.json")[0]["name"] == "first"
    assert spans(tmp_path / "rank0.2.trace.json")[0]["name"] == "second"


def test_no_recorder_writes_nothing_and_lets_errors_through(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyError), NO_RECORDER as recorder, recorder.span("step", step=1) as args:
        args["missing"]
    assert args == {"step": 1}
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"file.profile: cannot be written"), Recorder(tmp_path / "file" / "profile"):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_full_disk_ends_the_trace_and_not_the_run(tmp_path):
    script = """
import resource, sys
from graphmill.runtime.trace import Recorder
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
with Recorder(sys.argv[1]) as recorder:
    for step in range(10_000):
        with recorder.span("step"):
            pass
"""
    done = subprocess.run([sys.executable, "-B", "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr.count("the trace ends here") == 1
