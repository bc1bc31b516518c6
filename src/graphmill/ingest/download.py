"""Fetching a large file so that a broken transfer goes on where it stopped, and unpacking it safely."""

import hashlib
import http.client
import re
import shutil
import stat
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from graphmill import __version__
from graphmill.ingest.array_files import ZIP_FAULTS, require_room
from graphmill.ingest.workspace import log
from graphmill.support.errors import InputError
from graphmill.support.files import write_failed
from graphmill.support.progress import progress

MAX_MEMBERS = 10_000

_TIMEOUT_SECONDS = 60
_PAUSES = (0.2, 1, 3)  # Before each further try, counted since bytes last arrived.
_MAX_TRIES = 200
_BLOCK_BYTES = 1 << 20


def download(url: str, partial: Path) -> None:
    """Complete `partial` from `url`."""
    pauses, reached = list(_PAUSES), _size(partial)
    for _ in range(_MAX_TRIES):
        try:
            return _transfer(url, partial)
        except urllib.error.HTTPError as error:
            error.close()
            cause = f"the server answers {error.code} {error.reason}"
            if error.code == 416:  # What is here is no beginning of that file.
                discard(partial)
            elif error.code < 500 and error.code not in (408, 429):
                raise InputError(f"{url}: {cause}. Check the address, or give another with --mirror.") from error
        except (OSError, http.client.HTTPException) as error:
            cause = str(getattr(error, "reason", error))
        if _size(partial) > reached:
            pauses, reached = list(_PAUSES), _size(partial)
        if not pauses:
            break
        time.sleep(pauses.pop(0))
    raise InputError(
        f"{url}: cannot be downloaded: {cause}. Run the command again to go on from byte {_size(partial):,}, "
        "or give another address with --mirror."
    )


def discard(partial: Path) -> None:
    partial.unlink(missing_ok=True)
    _version_file(partial).unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def check_zip(path: Path) -> str | None:
    """What is wrong with the archive, by its own checksums; None if nothing is."""
    try:
        with zipfile.ZipFile(path) as archive:
            broken = archive.testzip()
    except ZIP_FAULTS as error:
        return f"it is not a whole zip archive ({error})"
    return broken and f"{broken} in it fails its checksum"


def unpack(path: Path, folder: Path, wanted: Callable[[PurePosixPath], bool]) -> None:
    """Write the wanted members under `folder`. An archive with links, or with paths that lead out, is refused whole."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS:
            raise InputError(f"{path}: has over {MAX_MEMBERS:,} files. Delete it, and download from a sound source.")
        for member in members:
            name = member.filename
            if re.search(r"^/|\\|:|(^|/)\.\.(/|$)", name) or stat.S_ISLNK(member.external_attr >> 16):
                raise InputError(
                    f"{path}: holds {name!r}, a link or a path outside its folder. "
                    "Delete it, and download from a sound source."
                )
        members = [member for member in members if not member.is_dir() and wanted(PurePosixPath(member.filename))]
        folder.mkdir()
        require_room(folder, sum(member.file_size for member in members), str(path))
        for member in members:
            target = folder / member.filename
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)


def _transfer(url: str, partial: Path) -> None:
    have, headers = _size(partial), {"User-Agent": f"graphmill/{__version__}"}
    if have:
        headers["Range"] = f"bytes={have}-"
        if _size(_version_file(partial)):  # The server then sends all of the file if it has changed.
            headers["If-Range"] = _version_file(partial).read_text()
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS) as response:
        if response.status != 206:
            have = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {have}-"):
            discard(partial)
            raise http.client.HTTPException("the server sends another part of the file than was asked for")
        else:
            log.info(f"going on from byte {have:,}")
        whole = response.headers.get("Content-Range", "").rpartition("/")[2]
        total = int(whole) if whole.isdecimal() else None if response.length is None else have + response.length
        if total:
            require_room(partial.parent, total - have, url)
        tag = response.headers.get("ETag", "")
        version = tag if tag.startswith('"') else response.headers.get("Last-Modified", "")
        _write(partial, b"", append=have > 0)
        _write(_version_file(partial), version.encode("ascii", "ignore"), append=False)
        with progress("downloading", total) as advance:
            advance(have)
            while block := response.read1(_BLOCK_BYTES):
                _write(partial, block, append=True)
                advance(len(block))
    if total is not None and _size(partial) != total:
        raise http.client.HTTPException(f"the connection ended after {_size(partial):,} of {total:,} bytes")


def _write(path: Path, data: bytes, *, append: bool) -> None:
    """A fault of the disk must not pass for one of the network, which would be tried again."""
    try:
        with path.open("ab" if append else "wb") as file:
            file.write(data)
    except OSError as error:
        raise write_failed(path, error) from error


def _version_file(partial: Path) -> Path:
    return partial.with_name(partial.name + "-version")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
