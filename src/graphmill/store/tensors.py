"""Named arrays in one safetensors file, with a format, a version, a checksum and a little JSON beside them.

Arrays pass a piece at a time in both directions, since a table may fill most of the memory. The library's writer
would first build the whole file there.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from graphmill.store.arrays import release_pages
from graphmill.support.errors import InputError
from graphmill.support.files import replacing

VERSION = 1
PIECE_BYTES = 1 << 22
_DTYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1"}
_DTYPES |= {"U64": "u8", "U32": "u4", "U16": "u2", "BOOL": "?"}
DTYPE_NAMES = {np.dtype(code): name for name, code in _DTYPES.items()}

Arrays = dict[str, NDArray[Any]]


class ArraySource(Protocol):
    """An array, or something that can hand out a range of its rows as one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, rows: slice, /) -> Any: ...


def row_ranges(array: ArraySource) -> Iterator[slice]:
    """Ranges of about `PIECE_BYTES` that cover the rows."""
    rows = max(1, PIECE_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    return (slice(start, min(start + rows, array.shape[0])) for start in range(0, array.shape[0], rows))


def pieces(array: ArraySource) -> Iterator[NDArray[Any]]:
    """The array from first row to last. What came from a read-only map does not stay resident."""
    for piece in (array[rows] for rows in row_ranges(array)) if array.shape else [np.asarray(array)]:
        yield piece
        release_pages(piece)


def prefixed(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def write_tensors(path: Path, format: str, arrays: Mapping[str, ArraySource], notes: object = None) -> str:
    """Returns the checksum."""
    text, places = msgspec.json.encode(notes).decode(), _places(arrays)
    checksum = xxhash.xxh3_128(text.encode())
    with replacing(path) as partial, partial.open("wb") as file:
        data_start = len(_header(format, places, text, checksum.hexdigest()))  # The true one is as long.
        for name, array in sorted(arrays.items()):
            file.seek(data_start + places[name]["data_offsets"][0])
            for data in _digested(checksum, name, array):
                file.write(data)
        file.seek(0)
        file.write(_header(format, places, text, checksum.hexdigest()))
    return checksum.hexdigest()


def read_tensors(
    path: Path, format: str, *, remedy: str, mapped: bool = False, checksum: str | None = None, verify: bool = True
) -> tuple[Arrays, Any]:
    """The arrays and the notes.

    Args:
        mapped: The arrays are read-only views of the file.
        checksum: The one that the file must have.
        verify: Without it the data is not read, and only the header is checked.
    """
    try:
        with safe_open(path, "np") as checked:  # It checks that the header is sound and fits the file.
            header = msgspec.json.decode((checked.metadata() or {}).get("graphmill", "{}"), type=dict[str, Any])
        if header.get("format") != format or not isinstance(header.get("version"), int):
            raise InputError(f"{path}: is not a {format} file. {remedy}")
        if header["version"] > VERSION:
            raise InputError(f"{path}: has format version {header['version']}, which is newer. Upgrade graphmill.")
        arrays = _map_arrays(path)
    except (OSError, SafetensorError, msgspec.MsgspecError, KeyError) as error:
        raise InputError(f"{path}: cannot be read: {error}. {remedy}") from error
    found = _checksum(arrays, str(header.get("notes"))) if verify else header.get("checksum")
    if header.get("checksum") != found or checksum not in (None, found):
        raise InputError(f"{path}: was altered: it does not match its checksum. {remedy}")
    if not mapped:
        arrays = {name: array.copy() for name, array in arrays.items()}
    return arrays, msgspec.json.decode(header["notes"])


def _checksum(arrays: Arrays, notes: str) -> str:
    checksum = xxhash.xxh3_128(notes.encode())
    for name, array in sorted(arrays.items()):
        for _ in _digested(checksum, name, array):
            pass
    return checksum.hexdigest()


def _digested(checksum: xxhash.xxh3_128, name: str, array: ArraySource) -> Iterator[memoryview]:
    checksum.update(f"{name}{array.dtype.str}{array.shape}".encode())
    for piece in pieces(array):
        data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        checksum.update(data)
        yield data


def _places(arrays: Mapping[str, ArraySource]) -> dict[str, Any]:
    """The format allows no padding, so the widest types go first, and every array is aligned."""
    places, end = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
        start, end = end, end + array.dtype.itemsize * math.prod(array.shape)
        places[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    return places


def _header(format: str, places: dict[str, Any], notes: str, checksum: str) -> bytes:
    ours = {"format": format, "version": VERSION, "notes": notes, "checksum": checksum}
    text = msgspec.json.encode({"__metadata__": {"graphmill": msgspec.json.encode(ours).decode()}, **places})
    text += b" " * (-(8 + len(text)) % 64)  # The data starts on a cache line.
    return struct.pack("<Q", len(text)) + text


def _map_arrays(path: Path) -> Arrays:
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data_start = 8 + struct.unpack_from("<Q", pages)[0]
    return {
        name: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], pages, data_start + entry["data_offsets"][0])
        for name, entry in msgspec.json.decode(pages[8:data_start]).items()
        if name != "__metadata__"
    }
