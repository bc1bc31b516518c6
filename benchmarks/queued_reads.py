"""Scattered rows of a file that is not in the page cache: Linux's queued reads against threads that call `pread`.

    python benchmarks/queued_reads.py [--work DIR] [--gib 2] [--repeats 5]

Both go through `RowFile`, with O_DIRECT, so they make the same reads. The ways take turns, and the best time of each
counts. Linux only.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

from graphmill.store import row_file
from graphmill.store.arrays import HEADER_BYTES
from graphmill.store.queued_reads import ReadQueue

ROW_BYTES = 512
THREADS = 4, 16, 64


class ThreadedReads:
    """In place of a `ReadQueue`."""

    def __init__(self, pool, threads):
        self.pool, self.threads = pool, threads

    def read(self, file, buffer, places, offsets, sizes):
        view, reads = buffer.data, np.column_stack([places, places + sizes, offsets])

        def read_some(some):
            return [os.preadv(file, [view[start:stop]], offset) for start, stop, offset in some.tolist()]

        return np.array([got for some in self.pool.map(read_some, np.array_split(reads, self.threads)) for got in some])


def measure(path, shape, rows, threads):
    """Seconds on the clock and of the processor. With no `threads`, the reads are queued."""
    with ThreadPoolExecutor(threads or 1) as pool:
        queue = (lambda: ThreadedReads(pool, threads)) if threads else ReadQueue
        with mock.patch.object(row_file, "ReadQueue", queue):
            file = row_file.RowFile(path, np.broadcast_to(np.int64(0), shape), direct=True)
            file.read_rows(rows[:1])  # which makes its buffers
            started = np.array([time.perf_counter(), time.process_time()])
            found = file.read_rows(rows)
            seconds = [time.perf_counter(), time.process_time()] - started
    assert (found[:, 0] == rows).all()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path(__file__).with_name("scratch"))
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    count, rng = int(args.gib * 2**30) // ROW_BYTES, np.random.default_rng(0)
    with tempfile.NamedTemporaryFile(dir=args.work) as file:
        file.write(bytes(HEADER_BYTES))
        for rows in np.array_split(np.arange(count), 256):
            file.write(rows.repeat(ROW_BYTES // 8))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        print("| Share of the rows | Queued, ms | Its CPU time | Best threads | Their ms | Their CPU time | Ratio |")
        print("|---" * 7 + "|")
        for share in 0.001, 0.003, 0.01, 0.1:
            best = dict.fromkeys([0, *THREADS], np.inf)
            for _ in range(args.repeats):
                rows = np.sort(rng.choice(count, int(share * count), replace=False))
                for threads in best:
                    seconds = measure(Path(file.name), (count, ROW_BYTES // 8), rows, threads)
                    best[threads] = np.minimum(best[threads], 1e3 * seconds)
            threads = min(THREADS, key=lambda threads: best[threads][0])
            cells = [f"{figure:,.0f}" for figure in (*best[0], threads, *best[threads])]
            print(f"| {share:.1%} | {' | '.join(cells)} | {best[threads][0] / best[0][0]:.2f}x |")


if __name__ == "__main__":
    main()
