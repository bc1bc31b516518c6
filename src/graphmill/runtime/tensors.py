"""Named arrays in one safetensors file, with a format, a version, a checksum and a little JSON beside them."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from graphmill.support.errors import InputError
from graphmill.support.files import write_atomically

VERSION = 1

Arrays = dict[str, NDArray[Any]]


def write_tensors(path: Path, format: str, arrays: Arrays, notes: object = None) -> None:
    text = msgspec.json.encode(notes).decode()
    header = {"format": format, "version": VERSION, "notes": text, "checksum": _checksum(arrays, text)}
    # Under one key: safetensors writes several in a random order, and equal runs should give equal files.
    write_atomically(path, save(arrays, {"graphmill": msgspec.json.encode(header).decode()}))


def read_tensors(path: Path, format: str, *, remedy: str) -> tuple[Arrays, Any]:
    try:
        with safe_open(path, "np") as file:
            header = msgspec.json.decode((file.metadata() or {}).get("graphmill", "{}"), type=dict[str, Any])
            if header.get("format") != format or not isinstance(header.get("version"), int):
                raise InputError(f"{path}: is not a {format} file. {remedy}")
            if header["version"] > VERSION:
                raise InputError(f"{path}: has format version {header['version']}, which is newer. Upgrade graphmill.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, msgspec.MsgspecError) as error:
        raise InputError(f"{path}: cannot be read: {error}. {remedy}") from error
    if header.get("checksum") != _checksum(arrays, str(header.get("notes"))):
        raise InputError(f"{path}: was altered: it does not match its checksum. {remedy}")
    return arrays, msgspec.json.decode(header["notes"])


def _checksum(arrays: Arrays, notes: str) -> str:
    checksum = xxhash.xxh3_128(notes.encode())
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name}{array.dtype.str}{array.shape}".encode())
        checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.hexdigest()
