"""Kernels that share their range among threads without the GIL."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphmill as gm
from graphmill.kernels.cpu.jit import kernel
from graphmill.kernels.cpu.team import in_pieces, is_shared_out


@kernel
def count_visits(visits, firsts, step, start, stop):
    if is_shared_out(start, stop):
        return
    for at in range(start, stop):
        visits[at] += step
        firsts[at] = start


def visit(size, grain):
    visits, firsts = np.zeros(size, np.int64), np.zeros(size, np.int64)
    in_pieces(count_visits, (visits, firsts, 3), size, grain)
    assert (visits == 3).all() and not (firsts % grain).any()
    return len(set(firsts))


@pytest.mark.parametrize("threads", [2, 3, 64])
def test_every_piece_is_taken_once(threads):
    gm.set_threads(threads)
    for size, grain in [(0, 4), (4, 4), (5, 4), (1000, 7), (40_000, 1)] * 20:
        assert visit(size, grain) == -(-size // grain)


def test_callers_at_once_do_not_mix_their_work():
    gm.set_threads(4)
    with ThreadPoolExecutor(5) as callers:
        assert all(callers.map(visit, range(1000, 1400), [13] * 400))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_gets_helpers_of_its_own():
    gm.set_threads(3)
    visit(100, 3)
    child = multiprocessing.get_context("fork").Process(target=visit, args=(100, 3), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
