"""Inputs that are no files here: URLs, standard input and pipes. Tables are read more than once, so each is copied."""

import re
import shutil
import sys
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote

from graphmill.ingest.array_files import require_room
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError, without_secrets
from graphmill.support.progress import progress

MAX_FILES = 100_000  # of one table


def local(location: str | Path, workspace: Workspace) -> Path:
    """The path itself, or that of a copy. Within `with workspace`, messages name the original."""
    text = str(location)
    if (copy := next((copy for copy, original in workspace.originals.items() if original == text), None)) is not None:
        return Path(copy)
    if not text:
        raise InputError("the name of an input is empty. Give a path or a URL, or - for standard input.")
    if "://" in text:
        return _fetch(text, workspace)
    if text == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("-: stands for standard input, and nothing is piped into it. Name a file.")
        return _spool(sys.stdin.buffer, text, workspace)
    if Path(text).is_fifo():
        with Path(text).open("rb") as pipe:
            return _spool(pipe, text, workspace)
    return Path(text)


def beside(file: Path, name: str, workspace: Workspace) -> Path:
    """What a schema names: from its own folder, wherever that is."""
    origin = workspace.originals.get(str(file), "")
    if "://" in name or name == "-" or (origin and "://" not in origin):
        return local(name, workspace)
    return local(f"{origin.partition('?')[0].rpartition('/')[0]}/{name}" if origin else file.parent / name, workspace)


def split_sheet(name: str) -> tuple[str, str | None]:
    """`book.xlsx#Edges` is that sheet of that file."""
    found = re.fullmatch(r"(?is)(.*\.(?:xls[xmb]?|ods))#([^/]+)", name)
    return (found[1], found[2]) if found and not Path(name).exists() else (name, None)


def _spool(pipe: BinaryIO, name: str, workspace: Workspace) -> Path:
    copy = _new_copy(Path(name).name, name, workspace)
    with copy.open("wb") as file:
        shutil.copyfileobj(pipe, file, 1 << 20)
    return copy


def _new_copy(name: str, original: str, workspace: Workspace) -> Path:
    """It keeps its name, which tells its format."""
    (folder := workspace.scratch_file()).mkdir()
    copy = folder / (name if name.strip(".") else "input")
    workspace.originals[str(copy)] = original
    return copy


def _fetch(url: str, workspace: Workspace) -> Path:
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    if (sheet := split_sheet(url))[1] is not None:
        return Path(f"{local(sheet[0], workspace)}#{sheet[1]}")
    try:
        system, root = url_to_fs(url, skip_instance_cache=True)
        if isinstance(system, LocalFileSystem):
            return Path(root)
        is_web = "http" in system.protocol
        name = root.partition("?")[0] if is_web else root
        base, files = _list(system, root, name)
        spell = unquote if is_web else str
        shown = url if "*" not in name else url[: url.index("*")].rpartition("/")[0]
        copy = _new_copy(PurePosixPath(spell(base)).name, shown if "::" not in url else url, workspace)
        require_room(copy.parent, sum(size or 0 for size in files.values()), without_secrets(url))
        with progress(f"fetching {copy.name}", len(files)) as advance:
            for file in files:
                inside = PurePosixPath(spell(file.removeprefix(base).lstrip("/")) if file != root else "")
                if inside.is_absolute() or ".." in inside.parts:
                    raise InputError(f"{without_secrets(url)}: lists {file!r}, which lies outside it. Name its files.")
                (copy / inside).parent.mkdir(parents=True, exist_ok=True)
                system.get_file(file, str(copy / inside))
                advance()
        return copy / "**" / "*" if "*" in name else copy
    except InputError:
        raise
    except Exception as error:  # Each driver has errors of its own.
        remedy = "Install its fsspec driver" if isinstance(error, ImportError) else "Check the address and your access"
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        cause_text = "it does not exist" if cause is None else str(cause).removesuffix(".") or type(cause).__name__
        raise InputError(f"{without_secrets(url)}: cannot be read: {without_secrets(cause_text)}. {remedy}.") from None


def _list(system: Any, root: str, name: str) -> tuple[str, dict[str, int | None]]:
    """The folder that the files lie in, or the one file; and each file's size. `name` is `root` without a query."""
    if "*" in name:
        base, found = name[: name.index("*")].rpartition("/")[0], system.glob(root, detail=True)
    else:
        info = system.info(root)
        # To HTTP, the page that lists a folder is a file too.
        listing = info.get("mimetype") == "text/html" and (root.endswith("/") or not PurePosixPath(name).suffix)
        if info["type"] != "directory" and not listing:
            return name, {root: info.get("size")}
        base, found = root.rstrip("/"), system.find(root.rstrip("/") + "/" * listing, detail=True)
    files = {file: info.get("size") for file, info in found.items() if info["type"] == "file"}
    files = {file: size for file, size in files.items() if file.rpartition("/")[2][:1] not in ("", "?", "#")}
    if not 0 < len(files) <= MAX_FILES:
        raise InputError(f"{without_secrets(root)}: has {len(files):,} files. A table has from 1 to {MAX_FILES:,}.")
    return base, files
