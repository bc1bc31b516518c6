"""The text of a graph's file: its first lines, blocks of lines, or all of it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphmill.ingest.tables.streams import decode, read_lines, read_utf8
from graphmill.ingest.workspace import Array, Workspace
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size

SAMPLE_BYTES = 64 << 10


def read_head(path: Path, encoding: str | None) -> str:
    """Only to tell the format by, so bytes that are no text are let through."""
    piece = next(read_pieces(path, encoding, SAMPLE_BYTES), b"")
    text = piece.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    return text[: text.rfind("\n") + 1 or None] if len(piece) >= SAMPLE_BYTES // 2 else text.removesuffix("\n") + "\n"


def read_pieces(path: Path, encoding: str | None, size: int) -> Iterator[bytes]:
    """UTF-8, cut anywhere."""
    return read_utf8(path, encoding, size)


def read_blocks(path: Path, encoding: str | None, size: int, skip: int = 0) -> Iterator[tuple[bytes, int]]:
    """Whole lines after the first `skip`, each block with the number of its first."""
    line = 1
    for block in read_lines(path, encoding, size):
        count = block.count(b"\n")
        if line + count - 1 > skip:
            passed = max(skip + 1 - line, 0)
            yield block.split(b"\n", passed)[-1], line + passed
        line += count


def read_whole(path: Path, encoding: str | None, what: str, factor: int, workspace: Workspace) -> str:
    """For a library that parses a file at once, and takes `factor` times its size in memory."""
    whole = bytearray()
    for piece in read_pieces(path, encoding, 1 << 20):
        whole += piece
        if len(whole) > (limit := workspace.memory // factor):
            raise InputError(
                f"{path}: is over {format_size(limit)}, and {what} is read whole, in up to {factor} times its size. "
                "Raise --memory, or save the nodes and the edges as tables."
            )
    return decode(bytes(whole), path, 1)


def lines_of(block: bytes, path: Path, first_line: int) -> pa.Array:
    """Without the white space around each."""
    return pc.ascii_trim_whitespace(pc.split_pattern(pa.array([decode(block, path, first_line)]), "\n").flatten())


def rows_of(lines: pa.Array, comment: str) -> tuple[pa.Array, Array]:
    """The lines that are neither blank nor start with the pattern `comment`, and where each stood."""
    filled = pc.and_not(pc.not_equal(lines, ""), pc.match_substring_regex(lines, f"^(?:{comment})"))
    return lines.filter(filled), np.flatnonzero(filled.to_numpy(zero_copy_only=False))
