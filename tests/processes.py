"""A job's processes, as Linux lists them."""

from contextlib import suppress
from pathlib import Path

from tests.forks import SERVER_NAME


def ranks_of(leader):
    """Its children, but for those that compile kernels or fork others, and those that have ended."""
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"\nPPid:\t{leader}\n" in (text := status.read_text()) and SERVER_NAME not in text:
                command = status.with_name("cmdline").read_bytes()
                if command and b"compiler.ahead" not in command:
                    yield int(status.parent.name)
