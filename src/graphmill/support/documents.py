"""Small JSON files that graphmill writes and reads back: each names its format and version, and has a checksum."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from graphmill.support.errors import InputError
from graphmill.support.files import write_atomically

MAX_BYTES = 64 << 20

_Document = TypeVar("_Document")


def encode_document(document: msgspec.Struct, format: str, version: int) -> bytes:
    fields = {"format": format, "version": version, **msgspec.json.decode(msgspec.json.encode(document))}
    fields["checksum"] = _checksum(fields)
    return msgspec.json.format(msgspec.json.encode(fields), indent=1)


def write_document(path: Path, document: msgspec.Struct, format: str, version: int, *, remedy: str = "") -> None:
    content = encode_document(document, format, version)
    if len(content) > MAX_BYTES:  # It could never be read again.
        raise InputError(
            f"{path}: would pass the limit of {MAX_BYTES >> 20} MiB, so it is left as it was. {remedy}".strip()
        )
    write_atomically(path, content)


def read_document(path: Path, kind: type[_Document], format: str, version: int, *, remedy: str) -> _Document:
    """Read a document of `format` in any version up to `version`. `remedy` is the advice for a damaged one."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: is too large to be a {format} file. {remedy}")
        fields = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if fields.get("format") != format or not isinstance(fields.get("version"), int):
            raise InputError(f"{path}: is not a {format} file. Check the path. If it is right: {remedy}")
        if fields["version"] > version:
            raise InputError(
                f"{path}: has format version {fields['version']}, and this graphmill reads up to {version}. "
                "Upgrade graphmill."
            )
        if fields.pop("checksum", None) != _checksum(fields):
            raise InputError(f"{path}: was altered: it does not match its checksum. {remedy}")
        return msgspec.convert(fields, kind, str_keys=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: is damaged: {error}. {remedy}") from error


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(fields, order="sorted"))
