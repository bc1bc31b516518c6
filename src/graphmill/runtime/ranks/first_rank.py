"""What rank 0 does or has alone, and the others wait for or get."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from graphmill.runtime.ranks.collectives import Array, Ranks

_BEAT_SECONDS = 0.5
_PIECE_BYTES = 1 << 24


def on_first_rank(
    ranks: Ranks, work: Callable[[], tuple[Any, dict[str, Array]]], kind: Any = Any
) -> tuple[Any, dict[str, Array]]:
    """A value of the type `kind` and some arrays, which rank 0 makes without any collective.

    It may take longer than the ranks' time limit, since a thread tells the others that it is still at work.
    """
    if ranks.size == 1:
        return work()
    value, arrays, at_work = None, None, np.ones(1, bool)
    if ranks.rank:
        while at_work[0]:
            ranks.broadcast(at_work)
    else:
        with _beating(ranks):
            value, arrays = work()
        ranks.broadcast(~at_work)
    return ranks.broadcast_json(value, kind), ranks.broadcast_arrays(arrays)


def decided(ranks: Ranks, work: Callable[[], Any], kind: Any = Any) -> Any:
    """`on_first_rank`, for a value alone."""
    return on_first_rank(ranks, lambda: (work(), {}), kind)[0]


@contextmanager
def _beating(ranks: Ranks) -> Iterator[None]:
    ended, errors = threading.Event(), list[Exception]()

    def beat() -> None:
        try:
            while not ended.wait(_BEAT_SECONDS):
                ranks.broadcast(np.ones(1, bool))
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=beat, name="graphmill-beat", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    if errors:
        raise errors[0]


@contextmanager
def readable_folder(ranks: Ranks, path: Path, wanted: Callable[[Path], bool]) -> Iterator[Path]:
    """Rank 0's folder, to be read. Under a launcher the others may not see it, and get copies of the `wanted` files."""
    if ranks.size == 1 or not ranks.launched:
        ranks.barrier()
        yield path
        return
    own = [] if ranks.rank else [file for file in sorted(path.rglob("*")) if file.is_file()]
    files = [(file.relative_to(path).parts, file.stat().st_size) for file in own if wanted(file.relative_to(path))]
    with tempfile.TemporaryDirectory(prefix="graphmill-run-") as scratch:
        home = Path(scratch) if ranks.rank else path
        for parts, size in ranks.broadcast_json(files):
            home.joinpath(*parts).parent.mkdir(parents=True, exist_ok=True)
            with home.joinpath(*parts).open("wb" if ranks.rank else "rb") as file:
                for start in range(0, size, _PIECE_BYTES):
                    piece = np.empty(min(_PIECE_BYTES, size - start), np.uint8)
                    if ranks.rank == 0:
                        file.readinto(piece.data)  # type: ignore[attr-defined]
                    ranks.broadcast(piece)
                    if ranks.rank:
                        file.write(piece.data)
        yield home
