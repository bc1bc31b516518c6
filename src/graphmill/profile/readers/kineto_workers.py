"""Parse large Kineto traces in helper processes, since decoding JSON holds the GIL.

A helper reads paths from its input and answers each with the trace's events in MessagePack. It answers with nothing
for a file that it cannot parse: the caller then reads that file itself, and so meets the error first hand.
"""

import gc
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from graphmill.profile.readers.files import TYPICAL_EXPANSION, read_bytes
from graphmill.profile.readers.kineto_events import Events, parse
from graphmill.support.errors import InputError
from graphmill.support.memory import machine_memory
from graphmill.support.threads import thread_count

WORTH_HELPERS = 48 << 20  # Bytes of JSON that take longer to parse than helpers take to start.
MAX_HELPERS = 16
_MEMORY_PER_BYTE = 3


def parse_in_helpers(files: Sequence[Path]) -> dict[Path, Events]:
    """The events of those files that helpers parsed, which is none if there is little to do."""
    sizes = [0]
    for path in files:
        with suppress(OSError):
            sizes.append(path.stat().st_size * (TYPICAL_EXPANSION if path.suffix.lower() == ".gz" else 1))
    fit_in_memory = machine_memory() // 2 // (_MEMORY_PER_BYTE * max(sizes) + 1)
    helpers = min(thread_count(), MAX_HELPERS, len(files), fit_in_memory)
    if helpers < 2 or sum(sizes) < WORTH_HELPERS:
        return {}
    pending, parsed = list(files), {}
    decode = msgspec.msgpack.Decoder(Events, dec_hook=lambda _, raw: np.frombuffer(raw, np.int64).copy()).decode
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]

    def keep_busy(_: int) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # The helper starts in the package's folder, lest it import a module from whatever folder the user is in.
        with (
            suppress(OSError, IndexError),
            subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, **pipes) as helper,
        ):
            assert helper.stdin and helper.stdout
            while helper.poll() is None:
                path = pending.pop()
                _send(helper.stdin, os.fsencode(path.absolute()))
                if answer := _receive(helper.stdout):
                    parsed[path] = decode(answer)
                    parsed[path].share_names()

    with ThreadPoolExecutor(helpers) as pool:
        try:
            list(pool.map(keep_busy, range(helpers)))
        finally:
            pending.clear()
    return parsed


def serve() -> None:
    gc.disable()
    encode = msgspec.msgpack.Encoder(enc_hook=lambda array: array.astype(np.int64).tobytes()).encode
    while request := _receive(sys.stdin.buffer):
        path, answer = Path(os.fsdecode(request)), b""
        with suppress(InputError):
            answer = encode(parse(path, read_bytes(path)))
        _send(sys.stdout.buffer, answer)
    os._exit(0)  # The caller waits for the exit, and there is nothing to tidy up.


def _send(pipe: IO[bytes], message: bytes) -> None:
    view = memoryview(len(message).to_bytes(8, "little") + message)
    while view:  # An unbuffered pipe may take a part.
        view = view[pipe.write(view) :]
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(pipe.read(8), "little")
    message = pipe.read(size)
    return message if len(message) == size else b""
