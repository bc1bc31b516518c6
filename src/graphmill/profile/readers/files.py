"""JSON and CSV files, within stated limits."""

import csv
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from graphmill.profile.readers.capture import Unreadable
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size

MAX_BYTES = 4 << 30  # of one JSON or CSV file, unzipped
MAX_EXPANSION, FREE_EXPANSION_BYTES = 200, 64 << 20  # Real traces unzip to 10 to 30 times their size.
_CHUNK = 1 << 16

# Bounds that keep NaN out, and a start plus a length within 64 bits of ns.
Microseconds = Annotated[float, msgspec.Meta(ge=-4e15, le=4e15)]
Amount = Annotated[float, msgspec.Meta(ge=-4e12, le=4e12)]  # ms or MB

_Decoded = TypeVar("_Decoded")


def read_bytes(path: Path, head: bool = False) -> bytes | bytearray:
    """A file's content, unzipped if need be. With `head`, only its beginning."""
    try:
        if not path.is_file():
            raise Unreadable(path, "is not a regular file")
        size = path.stat().st_size
        if size > MAX_BYTES and not head:
            raise _too_large(path)
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            if head:
                return zlib.decompressobj(31).decompress(file.read(_CHUNK), _CHUNK) if zipped else file.read(_CHUNK)
            return _unzip(path, iter(lambda: file.read(_CHUNK), b""), size) if zipped else file.read()
    except OSError as error:
        raise Unreadable(path, f"cannot be read: {error.strerror}") from error
    except zlib.error as error:
        raise Unreadable(path, f"is a damaged gzip file ({error})") from error


def _unzip(path: Path, chunks: Iterator[bytes], size: int) -> bytearray:
    content, member, consumed = bytearray(), zlib.decompressobj(31), 0
    for chunk in chunks:
        consumed += len(chunk)
        while chunk := chunk.lstrip(b"\0") if member.eof else chunk:
            member = zlib.decompressobj(31) if member.eof else member
            content += member.decompress(chunk)
            chunk = member.unused_data
        if len(content) > MAX_BYTES:
            raise _too_large(path)
        if len(content) > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * consumed):
            raise InputError(
                f"{path}: its {format_size(size)} unzip to over {MAX_EXPANSION} times as much, which is past the "
                "limit. If it is a real trace, unzip it first."
            )
    if not member.eof:
        raise Unreadable(path, "is truncated: the gzip stream ends early")
    return content


def _too_large(path: Path) -> InputError:
    return InputError(f"{path}: holds more than the limit of {format_size(MAX_BYTES)}. Profile fewer steps.")


def read_json(path: Path, kind: type[_Decoded]) -> _Decoded:
    return decode_json(path, read_bytes(path), kind)


def decode_json(path: Path, content: Any, kind: type[_Decoded]) -> _Decoded:
    """Decode bytes that came from `path`. Numbers may be written as strings."""
    with _explained(path):
        try:
            return msgspec.json.decode(content, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
                raise
        # The slow parser takes what profilers and editors also write: a byte order mark, NaN, raw control characters.
        repaired = json.dumps(json.loads(_text(bytes(content)), strict=False, parse_constant=lambda _: 0))
        return msgspec.json.decode(repaired, type=kind, strict=False)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{path}: is nested past the limit of about 1,000 levels. No profile is: remove it.") from None
    except msgspec.ValidationError as error:
        raise Unreadable(path, f"is not the expected kind of profile: {error}") from error
    except (msgspec.DecodeError, ValueError) as error:
        raise Unreadable(path, f"is truncated or not JSON: {error}") from error


def _text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), "replace")


def read_csv(
    path: Path, labels: Sequence[str], numbers: Sequence[str], optional: Sequence[str] = ()
) -> list[list[Any]]:
    """Rows of the named columns, `labels` as text and then `numbers`. An `optional` column may be absent or empty."""
    lines = _text(bytes(read_bytes(path))).splitlines(keepends=True)
    needed = [name for name in (*labels, *numbers) if name not in optional]
    try:
        skipped, separator, header = _find_header(path, lines, needed)
        reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
        rows = []
        for row in reader:
            if not any(cell.strip() for cell in row):
                continue
            place = f"line {skipped + reader.line_num}"
            if len(row) < len(header) or any(cell.strip() for cell in row[len(header) :]):
                raise Unreadable(path, f"{place} has {len(row)} fields, and the header {len(header)}")
            cells = dict(zip(header, map(str.strip, row), strict=False))
            values: list[Any] = [cells.get(_folded(name), "") for name in labels]
            for name in numbers:
                cell = cells.get(_folded(name), "") or ("0" if name in optional else "")
                values.append(_number(path, f"{place}, column {name!r}", cell))
            rows.append(values)
    except csv.Error as error:
        raise Unreadable(path, f"is not a CSV file: {error}") from error
    return rows


def _find_header(path: Path, lines: list[str], needed: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line.rstrip("\r\n" + separator)], delimiter=separator, skipinitialspace=True), [])
            header = [_folded(cell) for cell in cells]
            if all(_folded(name) in header for name in needed):
                return number, separator, header
    raise Unreadable(path, f"has no header with the columns {', '.join(needed)}")


def _folded(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _number(path: Path, place: str, cell: str) -> float:
    try:
        if abs(number := float(cell)) <= 4e15:
            return number
    except ValueError:
        pass
    raise Unreadable(path, f"{place}: {cell[:40]!r} is not a plain number such as 1234.5")
