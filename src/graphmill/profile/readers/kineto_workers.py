"""Share the parsing of large Kineto traces with helper processes, since decoding JSON holds the GIL.

A helper reads a list of paths and answers with their events, both in MessagePack. It leaves out a file that it cannot
parse: the caller then reads that file itself, and so meets the error first hand.
"""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from graphmill.profile.readers.capture import parallel_map
from graphmill.profile.readers.files import TYPICAL_EXPANSION, read_bytes
from graphmill.profile.readers.kineto_events import Events, parse
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory
from graphmill.support.threads import thread_count

if TYPE_CHECKING:
    from subprocess import Popen

WORTH_HELPERS = 48 << 20  # Bytes of JSON that take longer to parse than a helper takes to start.
MAX_PROCESSES = 16
_MEMORY_PER_BYTE = 3


def parse_in_parallel(files: Sequence[Path]) -> dict[Path, Events]:
    """The events of those files that could be parsed. None are, if there is only one process for them."""
    sizes = {}
    for path in files:
        with suppress(OSError):
            sizes[path] = path.stat().st_size * (TYPICAL_EXPANSION if path.suffix.lower() == ".gz" else 1)
    fit_in_memory = machine_memory() // 2 // (_MEMORY_PER_BYTE * max(sizes.values(), default=0) + 1)
    processes = min(thread_count(), MAX_PROCESSES, len(sizes), fit_in_memory)
    if processes < 2:
        return {}
    if sum(sizes.values()) < WORTH_HELPERS:  # Two threads: one unzips while the other decodes.
        shares = [list(sizes)[first::2] for first in range(2)]
        found = parallel_map(lambda share: [(share[index], events) for index, events in _parse_each(share)], shares)
        return dict(pair for pairs in found for pair in pairs)
    by_size = sorted(sizes, key=sizes.__getitem__, reverse=True)
    mine, *shares = (by_size[first::processes] for first in range(processes))
    decoder = msgspec.msgpack.Decoder(dict[int, Events], dec_hook=lambda _, raw: np.frombuffer(raw, np.int64).copy())
    with ExitStack() as stack:
        helpers = [_start_helper(share, stack) for share in shares]
        parsed = {mine[index]: events for index, events in _parse_each(mine)}
        for share, helper in zip(shares, helpers, strict=True):
            with suppress(msgspec.DecodeError):  # The helper was killed.
                for index, events in decoder.decode(helper.stdout.read() if helper.stdout else b"").items():
                    events.share_names()
                    parsed[share[index]] = events
    return parsed


def _start_helper(files: list[Path], stack: ExitStack) -> "Popen[bytes]":
    import subprocess

    helper = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        cwd=Path(__file__).parent,  # Lest it import a module from whatever folder the user is in.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    stack.enter_context(helper)
    stack.callback(helper.kill)
    assert helper.stdin
    with suppress(BrokenPipeError), helper.stdin as pipe:
        pipe.write(msgspec.msgpack.encode([os.fsencode(path.absolute()) for path in files]))
    return helper


def _parse_each(files: list[Path]) -> Iterator[tuple[int, Events]]:
    anchors: list[object] = []
    for index, path in enumerate(files):
        with suppress(InputError):
            yield index, parse(path, read_bytes(path), anchors)


def serve() -> None:
    gc.disable()
    files = [Path(os.fsdecode(name)) for name in msgspec.msgpack.decode(sys.stdin.buffer.read())]
    answer = msgspec.msgpack.encode(dict(_parse_each(files)), enc_hook=lambda array: array.astype(np.int64).tobytes())
    with os.fdopen(sys.stdout.fileno(), "wb") as pipe:
        pipe.write(answer)
    os._exit(0)
