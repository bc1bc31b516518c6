"""The kernel cache, when it is shared, its writers race, its disk is full, or its files are damaged."""

import errno
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from graphmill.kernels.compiler import cache
from graphmill.kernels.cpu import jit


def first(values):
    return values[0]


def run(dtype="int32"):
    """As a new process would. Returns the answer, and whether its code came from the cache."""
    compiled = jit.kernel(first)
    return compiled(np.full(1, 7, dtype)), bool(compiled.stats.cache_hits)


@pytest.fixture(autouse=True)
def roots(tmp_path, monkeypatch):
    roots = [tmp_path / "named"]
    monkeypatch.setattr(cache, "places", lambda: roots)
    return roots


def test_code_for_other_types_or_a_damaged_file_is_never_run(tmp_path):
    assert [run("int32"), run("float32"), run("int32")] == [(7, False), (7, False), (7, True)]
    one, other = tmp_path.rglob("*.nbc")
    one.write_bytes(other.read_bytes())
    other.write_bytes(other.read_bytes()[:100])
    assert [run("int32"), run("float32"), run("float32")] == [(7, False), (7, False), (7, True)]


def test_a_full_disk_only_costs_the_cache(monkeypatch, tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert run() == (7, False)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_read_only_copy_is_used_and_new_code_goes_to_the_next_place(roots, tmp_path, monkeypatch):
    run()
    roots[:] = [shutil.copytree(roots[0], tmp_path / "image"), tmp_path / "home"]
    monkeypatch.setattr(os, "access", lambda path, mode: "image" not in path.parts)  # Root may write anywhere.
    assert [run(), run("int8"), run("int8")] == [(7, True), (7, False), (7, True)]
    assert [len(list(root.rglob("*.nbc"))) for root in roots] == [1, 1]


def test_an_entry_does_not_depend_on_where_the_package_lies(tmp_path):
    moved = shutil.copytree(cache.KERNELS / "rows", tmp_path / "elsewhere")
    cache.Entry(cache.KERNELS / "rows", "sums.add", "()").write(b"code")
    assert list(cache.Entry(moved, "sums.add", "()").read()) == [b"code"]
    edited = shutil.copytree(moved, tmp_path / "edited")
    (edited / "sums.py").write_text("")
    assert not cache.Entry(edited, "sums.add", "()").exists()


@pytest.mark.parametrize("level", [0, 1, 2], ids=["file", "folder", "root"])
def test_code_that_others_could_have_written_is_never_run(level, tmp_path):
    entry = cache.Entry(cache.KERNELS, "kernel", "()")
    entry.write(b"code")
    (file,) = tmp_path.rglob("*.nbc")
    path = [file, *file.parents][level]
    for mode, trusted in [(0o775, False), (0o757, False), (0o755, True)]:
        path.chmod(mode)
        assert entry.exists() == trusted
    if os.geteuid() == 0:
        os.chown(path, 54321, -1)
        assert not entry.exists()


def test_what_root_or_the_installer_compiled_serves_other_users(monkeypatch):
    entry = cache.Entry(cache.KERNELS, "kernel", "()")
    entry.write(b"code")
    monkeypatch.setattr(cache, "_user", lambda: 54321)
    monkeypatch.setattr(cache, "_installer", os.geteuid)
    assert entry.exists()


def test_a_kernel_that_another_is_compiling_is_waited_for(tmp_path):
    compiled = jit.kernel(first)
    compiled(np.ones(1, "int32"))
    entry, (file,) = compiled._cache.entry(compiled.signatures[0]), tmp_path.rglob("*.nbc")
    code, results = file.read_bytes(), []
    file.unlink()
    waiter = threading.Thread(target=lambda: results.append(run()))
    with entry.claim():
        waiter.start()
        waiter.join(0.3)
        entry.write(code)
    waiter.join()
    assert results == [(7, True)]
