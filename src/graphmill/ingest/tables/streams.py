"""A text file as UTF-8 bytes, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

from graphmill.ingest.array_files import ZIP_FAULTS, require_file
from graphmill.support.errors import InputError

MAX_LINE_BYTES = 64 << 20

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_utf8(path: Path, encoding: str | None, size: int) -> Iterator[bytes]:
    """Pieces of about `size` bytes. A byte order mark decides the encoding; without one, `encoding` or UTF-8 does."""
    require_file(path)
    try:
        with ExitStack() as cleanup:
            file = _decompressed(path, cleanup)
            piece = file.read(size)
            encoding = next((name for mark, name in _MARKS.items() if piece.startswith(mark)), encoding or "utf-8")
            decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)()
            while piece:
                following = file.read(size)
                yield decoder.decode(piece, not following).encode() if decoder else piece
                piece = following
    except UnicodeError as error:
        raise InputError(f"{path}: is not {encoding} text ({error}). Name its encoding with --encoding.") from error
    except (*ZIP_FAULTS, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{path}: is truncated or damaged ({error}). Copy or compress it again.") from error


def read_lines(path: Path, encoding: str | None, size: int) -> Iterator[bytes]:
    """Blocks of whole lines, each of which ends in a line feed alone."""
    rest = b""
    for piece in read_utf8(path, encoding, size):
        piece = rest + piece
        cut = (piece.rfind(b"\n") + 1) or (piece.rfind(b"\r", 0, -1) + 1)
        rest = piece[cut:]
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{path}: has a line of over {MAX_LINE_BYTES >> 20} MiB. Check that it is a table.")
        if cut:
            yield _line_feeds(piece[:cut])
    if rest:
        yield _line_feeds(rest + b"\n")


def decode(block: bytes, path: Path, first_line: int) -> str:
    try:
        text = block.decode()
        if "\0" not in text:
            return text
        position = block.index(0)
    except UnicodeDecodeError as error:
        position = error.start
    line = first_line + block.count(b"\n", 0, position)
    raise InputError(
        f"{path}, line {line}: is not UTF-8 text (byte 0x{block[position]:02x}). "
        "Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
    )


def _line_feeds(block: bytes) -> bytes:
    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
    mark = codecs.BOM_UTF8  # Files that were joined have one above each part.
    return block.removeprefix(mark).replace(b"\n" + mark, b"\n") if mark[:1] in block else block


def _decompressed(path: Path, cleanup: ExitStack) -> Any:
    file = cleanup.enter_context(path.open("rb"))
    magic = file.read(10)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return cleanup.enter_context(gzip.open(file))
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return cleanup.enter_context(bz2.open(file))
    if magic.startswith(b"\xfd7zXZ"):
        return cleanup.enter_context(lzma.open(file))
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return cleanup.enter_context(pa.CompressedInputStream(file, "zstd"))
    if magic.startswith(b"PK\x03\x04"):
        archive = cleanup.enter_context(zipfile.ZipFile(file))
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if "[Content_Types].xml" in members or "mimetype" in members:
            raise InputError(f"{path}: is a spreadsheet. Save the sheet as CSV, and import that.")
        if len(members) != 1:
            raise InputError(f"{path}: is an archive of {len(members)} files. Unpack it, and name the one you mean.")
        return cleanup.enter_context(archive.open(members[0]))
    return file
