"""Which files make up a table in parts: a folder as Spark, Hive or Delta Lake write it, or a glob."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from graphmill.ingest.locations import MAX_FILES
from graphmill.ingest.tables.streams import plain_name
from graphmill.ingest.tables.table_logs import current_files
from graphmill.ingest.workspace import log
from graphmill.support.errors import InputError

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NO_PARTS = re.compile(
    r"(?i)\..*|_[^=]*|~\$.*|(readme|licen[cs]e|manifest)(\.txt|\.json)?|.*(\.crc|\.md|\.metadata|_\$folder\$)|thumbs\.db"
)
_MAX_DEPTH = 16


class PartFile(NamedTuple):
    path: Path
    partition: dict[str, str]  # from the folders above it that are called key=value


def natural_order(name: object) -> list[object]:
    """A key for sorting, with numbers by their value, so that part.2 comes before part.10."""
    pieces = re.split("([0-9]{1,100})", str(name))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def is_clutter(name: str) -> bool:
    """What tools leave beside tables."""
    return bool(_NO_PARTS.fullmatch(name))


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path))) and not os.path.lexists(path)


def list_parts(path: Path) -> list[PartFile]:
    """In order."""
    if is_pattern(path):
        fixed = next(at for at, name in enumerate(path.parts) if is_pattern(Path(*path.parts[:at], name)))
        root = Path(*path.parts[:fixed])
        pattern = str(Path(glob.escape(str(root)), *path.parts[fixed:]))
        matches = [Path(name) for name in glob.iglob(pattern, recursive=True)]  # noqa: PTH207
        files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
        files = {file for file in files if not any(map(is_clutter, file.relative_to(root).parts))}
    else:
        root, files = path, set(_walk(path))
    files = current_files(root, files)
    if not is_pattern(path):
        files = _of_one_kind(path, files)
    if not 0 < len(files) <= MAX_FILES:
        cause = f"has {len(files):,} files, and the limit is {MAX_FILES:,}" if files else "has no files"
        raise InputError(f"{path}: {cause.replace('has', 'matches') if is_pattern(path) else cause}. Check the path.")
    ordered = sorted(files, key=lambda file: (natural_order(file), file))
    return [PartFile(file, _partition(file.relative_to(root))) for file in ordered]


def _walk(folder: Path, depth: int = 0) -> list[Path]:
    """Beside files, only folders that are partitions count."""
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{folder}: lies over {_MAX_DEPTH} folders deep, which is the limit. Name the table's own folder."
        )
    entries = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    if (folder / "_temporary").is_dir() and not (folder / "_SUCCESS").exists():
        raise InputError(
            f"{folder}: has _temporary and no _SUCCESS, so it is not written yet. Wait, or write it again."
        )
    files = [entry for entry in entries if not entry.is_dir()]
    only_folders = not files
    for entry in (entry for entry in entries if entry.is_dir()):
        if "=" in entry.name or only_folders:
            files += _walk(entry, depth + 1)
        else:
            log.warning(f"{entry}: is left out, for it is no partition such as day=1. To take it in, give a glob")
    return files


def _of_one_kind(folder: Path, files: set[Path]) -> set[Path]:
    def ending(file: Path) -> str:
        return suffix if (suffix := plain_name(file).suffix)[1:].isalpha() else ""

    kinds = sorted({ending(file) for file in files})
    if len(kinds) > 1 and ".parquet" not in kinds:
        raise InputError(
            f"{folder}: has files of several kinds ({', '.join(kind or 'no ending' for kind in kinds)}). "
            f"Name the table's file, or its parts with a glob in quotes, such as '{folder}/*{kinds[-1]}'."
        )
    if others := sorted(file for file in files if len(kinds) > 1 and ending(file) != ".parquet"):
        log.info(
            f"{folder}: its Parquet files are the table, and {len(others):,} others are not, such as {others[0].name}"
        )
    return files.difference(others)


def _partition(file: Path) -> dict[str, str]:
    pairs = (name.split("=", 1) for name in file.parent.parts if "=" in name[1:])
    return {unquote(key): "" if value == _NO_VALUE else unquote(value) for key, value in pairs}
