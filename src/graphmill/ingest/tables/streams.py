"""A text file as UTF-8 bytes, whatever its encoding. Its name says how it is compressed."""

import codecs
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa

from graphmill.ingest.array_files import require_file
from graphmill.support.errors import InputError

MAX_LINE_BYTES = 64 << 20

_CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zip": "zip", ".lz4": "lz4"}
_CODECS |= {".zst": "zstd", ".zstd": "zstd", ".graphmlz": "gzip"}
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
    except Exception as error:  # Each codec has errors of its own.
        if isinstance(error, InputError | MemoryError) or getattr(error, "errno", None):
            raise
        cause = f"is truncated or damaged, or is no {path.suffix} file ({error})"
        raise InputError(f"{path}: {cause}. Copy or compress it again, or rename it.") from error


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
        + " If it is compressed or no text at all, give it its usual ending, such as .gz or .xlsx."
        * (line == 1)
    )


def _line_feeds(block: bytes) -> bytes:
    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block
    mark = codecs.BOM_UTF8  # Files that were joined have one above each part.
    return block.removeprefix(mark).replace(b"\n" + mark, b"\n") if mark[:1] in block else block


def plain_name(path: Path) -> Path:
    """Without the ending that says how it is compressed."""
    return Path(path.stem.lower() if path.suffix.lower() in _CODECS else path.name.lower())


def _decompressed(path: Path, cleanup: ExitStack) -> Any:
    file = cleanup.enter_context(path.open("rb"))
    codec = _CODECS.get(path.suffix.lower())
    if codec is None:
        return file
    if codec in ("zstd", "lz4"):  # fsspec needs further packages for these.
        return cleanup.enter_context(pa.input_stream(file, compression=codec))
    from fsspec.compression import compr

    member = {"filename": _only_member(path)} if codec == "zip" else {}
    return cleanup.enter_context(compr[codec](file, mode="rb", **member))


def _only_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise InputError(
            f"{path}: is an archive of {len(members)} files. Unpack it, or name the one you mean, as in "
            f"zip://{next(iter(members), 'edges.csv')}::{path}"
        )
    return members[0]
