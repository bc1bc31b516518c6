"""The kernel cache, when its writers race, its disk is full, or its files are damaged."""

import errno

import numba
import numpy as np
import pytest
from numba.core.caching import IndexDataCacheFile

from graphmill.kernels.cpu import jit


def first(values):
    return values[0]


def run(dtype):
    """As a new process would. Returns the answer, and whether its code came from the cache."""
    compiled = jit.kernel(first)
    return compiled(np.full(1, 7, dtype)), bool(compiled.stats.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_cache_folder", lambda package: tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return tmp_path


def test_code_for_other_types_or_a_damaged_file_is_never_run(folder):
    assert [run("int32"), run("float32"), run("int32")] == [(7, False), (7, False), (7, True)]
    one, other = folder.rglob("*.nbc")
    one.write_bytes(other.read_bytes())
    other.write_bytes(other.read_bytes()[:100])
    assert [run("int32"), run("float32"), run("float32")] == [(7, False), (7, False), (7, True)]


def test_a_full_disk_only_costs_the_cache(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    assert run("int64") == (7, False)
