"""Every rank's trace in the run's folder, which only rank 0 may be able to reach."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphmill.runtime.ranks.collectives import Ranks
from graphmill.runtime.trace import NO_RECORDER, Recorder


@contextmanager
def recording(ranks: Ranks, folder: Path | None) -> Iterator[Recorder]:
    """Record into `folder`, if there is one. A rank that sees the run writes there as it goes, so that a killed job
    leaves its trace too. The others send theirs to rank 0 at the end."""
    if folder is None:
        yield NO_RECORDER
        return
    ranks.barrier()  # Rank 0 has made the run's folder by now.
    apart = ranks.all_gather_equal(np.array([not folder.parent.is_dir() and ranks.rank > 0]))[:, 0]
    if not apart.any():
        with Recorder(folder, ranks.rank, ranks.size) as recorder:
            yield recorder
        return
    with tempfile.TemporaryDirectory(prefix="graphmill-trace-") as own:
        with Recorder(Path(own) if apart[ranks.rank] else folder, ranks.rank, ranks.size) as recorder:
            yield recorder
        content = np.frombuffer(b"".join(file.read_bytes() for file in Path(own).iterdir()), np.uint8)
    for rank in np.flatnonzero(apart).tolist():  # One at a time, since each may be large.
        trace = ranks.gather(content if ranks.rank == rank else content[:0])[rank]
        if ranks.rank == 0:
            Recorder(folder, rank).adopt(trace.tobytes())
