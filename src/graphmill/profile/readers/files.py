"""JSON and CSV files, within stated limits."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeAlias, TypeVar

import msgspec
import numpy as np

from graphmill.profile.readers.capture import UnreadableFile
from graphmill.support.errors import InputError
from graphmill.support.memory import format_size

MAX_BYTES = 4 << 30  # of one JSON or CSV file, unzipped
TYPICAL_EXPANSION, MAX_EXPANSION = 20, 200  # of a gzipped trace
FREE_EXPANSION_BYTES = 64 << 20  # Up to here, any expansion passes.
_CHUNK, _PIECE = 1 << 16, 1 << 20

# Bounds that keep NaN out, and a start plus a length within 64 bits of ns.
MAX_US = 4e15
Microseconds = Annotated[float, msgspec.Meta(ge=-MAX_US, le=MAX_US)]
Amount = Annotated[float, msgspec.Meta(ge=-4e12, le=4e12)]  # ms or MB

Content: TypeAlias = bytes | memoryview
_Decoded = TypeVar("_Decoded")


def read_bytes(path: Path, head: bool = False) -> Content:
    """A file's content, unzipped if its name ends in .gz. With `head`, only its beginning."""
    try:
        if not path.is_file():
            raise UnreadableFile(path, "is not a regular file")
        size = path.stat().st_size
        if size > MAX_BYTES and not head:
            raise _too_large(path)
        with path.open("rb") as file:
            if path.suffix.lower() != ".gz":
                return file.read(_CHUNK if head else -1)
            with _unzipped(path, file) as content:
                return bytes(content.read(_CHUNK)) if head else _read_whole(path, content, file, size)
    except OSError as error:
        raise UnreadableFile(path, f"cannot be read: {error.strerror}") from error


@contextmanager
def _unzipped(path: Path, file: BinaryIO) -> Iterator[Any]:
    from isal import igzip, isal_zlib  # It is much faster than zlib.

    try:
        yield igzip.IGzipFile(fileobj=file)
    except EOFError as error:
        raise UnreadableFile(path, "is truncated: the gzip stream ends early") from error
    except (igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
        raise UnreadableFile(path, f"is a damaged gzip file ({error})") from error


def _read_whole(path: Path, unzipped: Any, file: BinaryIO, size: int) -> memoryview:
    # NumPy asks for huge pages, without which filling the buffer takes nearly as long as unzipping.
    content, length = np.empty(min(size * TYPICAL_EXPANSION * 2, MAX_BYTES) + _PIECE, np.uint8), 0
    while count := unzipped.readinto(content.data[length : length + _PIECE]):
        length += count
        if length > MAX_BYTES:
            raise _too_large(path)
        if length > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.tell()):
            raise InputError(
                f"{path}: its {format_size(size)} unzip to over {MAX_EXPANSION} times as much, which is past the "
                "limit. If it is a real trace, unzip it first."
            )
        if length + _PIECE > len(content):
            content.resize(min(2 * length, MAX_BYTES) + _PIECE, refcheck=False)
    return content.data[:length]


def _too_large(path: Path) -> InputError:
    return InputError(f"{path}: holds more than the limit of {format_size(MAX_BYTES)}. Profile fewer steps.")


def read_json(path: Path, kind: type[_Decoded]) -> _Decoded:
    return decode_json(path, read_bytes(path), kind)


def decode_json(path: Path, content: Any, kind: type[_Decoded], repair: Callable[[str], str] | None = None) -> _Decoded:
    """Decode bytes that came from `path`. Numbers may be written as strings. `repair` gets a text that is not JSON."""
    decode: Callable[[Any], _Decoded] = partial(msgspec.json.decode, type=kind, strict=False)
    with _explained(path):
        try:
            return decode(content)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cut_short = "truncated" in str(error) and not re.search(rb"[}\]]\s*$", content[-64:])
            if isinstance(error, msgspec.ValidationError) or cut_short:
                raise
        text = _text(bytes(content))
        if repair:
            with suppress(msgspec.DecodeError):
                return decode(text := repair(text))
        # The slow parser takes what profilers and editors also write, NaN and raw control characters, or names a line.
        return decode(json.dumps(json.loads(text, strict=False, parse_constant=lambda _: 0)))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{path}: is nested past the limit of about 1,000 levels. No profile is: remove it.") from None
    except msgspec.ValidationError as error:
        raise UnreadableFile(path, f"is not the expected kind of profile: {error}") from error
    except json.JSONDecodeError as error:
        place, near = f"line {error.lineno}, column {error.colno}", error.doc[max(error.pos - 30, 0) : error.pos + 30]
        cause = error.msg.removesuffix(" at")
        raise UnreadableFile(path, f"is truncated or not JSON at {place}: {cause}, near {near!r}") from error
    except (msgspec.DecodeError, ValueError) as error:
        raise UnreadableFile(path, f"is truncated or not JSON: {error}") from error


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
                raise UnreadableFile(path, f"{place} has {len(row)} fields, and the header {len(header)}")
            cells = dict(zip(header, map(str.strip, row), strict=False))
            values: list[Any] = [cells.get(_folded(name), "") for name in labels]
            for name in numbers:
                cell = cells.get(_folded(name), "") or ("0" if name in optional else "")
                values.append(_number(path, f"{place}, column {name!r}", cell))
            rows.append(values)
    except csv.Error as error:
        raise UnreadableFile(path, f"is not a CSV file: {error}") from error
    return rows


def _find_header(path: Path, lines: list[str], needed: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:20], 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line.rstrip("\r\n" + separator)], delimiter=separator, skipinitialspace=True), [])
            header = [_folded(cell) for cell in cells]
            if all(_folded(name) in header for name in needed):
                return number, separator, header
    raise UnreadableFile(path, f"has no header with the columns {', '.join(needed)}")


def _folded(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _number(path: Path, place: str, cell: str) -> float:
    try:
        if abs(number := float(cell)) <= MAX_US:
            return number
    except ValueError:
        pass
    raise UnreadableFile(path, f"{place}: {cell[:40]!r} is not a plain number such as 1234.5")
