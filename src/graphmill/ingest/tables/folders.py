"""Which files make up a table in parts: a folder as Spark, Hive or Delta Lake write it, or a glob."""

import glob
import json
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow.parquet

from graphmill.ingest.locations import MAX_FILES
from graphmill.ingest.tables.streams import plain_name
from graphmill.ingest.workspace import log
from graphmill.support.errors import InputError

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_NO_PARTS = re.compile(
    r"(?i)\..*|_[^=]*|~\$.*|(readme|licen[cs]e|manifest)(\.txt|\.json)?|.*(\.crc|\.md|\.metadata|_\$folder\$)|thumbs\.db"
)
_MAX_DEPTH = 16
_EXPORT = "Export its current rows to plain Parquet, and import that."


class Part(NamedTuple):
    path: Path
    partition: dict[str, str]  # from the folders above it that are called key=value


def natural_order(name: object) -> list[object]:
    """A key for sorting, with numbers by their value, so that part.2 comes before part.10."""
    pieces = re.split("([0-9]{1,100})", str(name))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?\[]", str(path))) and not os.path.lexists(path)


def list_parts(path: Path) -> list[Part]:
    """In order."""
    if is_pattern(path):
        fixed = next(at for at, name in enumerate(path.parts) if is_pattern(Path(*path.parts[:at], name)))
        root = Path(*path.parts[:fixed])
        pattern = str(Path(glob.escape(str(root)), *path.parts[fixed:]))
        matches = [Path(name) for name in glob.iglob(pattern, recursive=True)]  # noqa: PTH207
        files = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
        files = {file for file in files if not any(map(_NO_PARTS.fullmatch, file.relative_to(root).parts))}
    else:
        root, files = path, set(_walk(path))
    files = _current(root, files)
    if not is_pattern(path):
        files = _of_one_kind(path, files)
    if not 0 < len(files) <= MAX_FILES:
        cause = f"has {len(files):,} files, and the limit is {MAX_FILES:,}" if files else "has no files"
        raise InputError(f"{path}: {cause.replace('has', 'matches') if is_pattern(path) else cause}. Check the path.")
    ordered = sorted(files, key=lambda file: (natural_order(file), file))
    return [Part(file, _partition(file.relative_to(root))) for file in ordered]


def _walk(folder: Path, depth: int = 0) -> list[Path]:
    """Beside files, only folders that are partitions count."""
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{folder}: lies over {_MAX_DEPTH} folders deep, which is the limit. Name the table's own folder."
        )
    entries = [entry for entry in folder.iterdir() if not _NO_PARTS.fullmatch(entry.name)]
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


def _current(root: Path, files: set[Path]) -> set[Path]:
    """A table with a log keeps the files of its earlier versions."""
    folders = {
        folder for file in files for folder in file.absolute().parents if not root.absolute().is_relative_to(folder)
    }
    above = [root.absolute()]
    while "=" in above[-1].name or above[-1].name == "data":
        above.append(above[-1].parent)
    for folder in {*folders, *above}:
        if (folder / ".hoodie").is_dir() or any((folder / "metadata").glob("*.metadata.json")):
            kind = "a Hudi" if (folder / ".hoodie").is_dir() else "an Iceberg"
            raise InputError(f"{root}: belongs to {kind} table, whose files may hold deleted rows. {_EXPORT}")
        if (folder / "_delta_log").is_dir():
            live = _delta_files(folder)
            if (
                missing := next((file for file in sorted(live) if not file.exists()), None)
                if folder == above[0]
                else None
            ):
                raise InputError(f"{missing}: does not exist, though the Delta table's log lists it. Copy it again.")
            files = {file for file in files if file.absolute() in live or not file.absolute().is_relative_to(folder)}
    return files


def _delta_files(folder: Path) -> set[Path]:
    """Those of its newest version: from the last checkpoint on, what was added and not removed."""
    names = [
        re.fullmatch(r"([0-9]{20})\.(json|checkpoint\.parquet)", file.name)
        for file in (folder / "_delta_log").iterdir()
    ]
    commits, checkpoints = ({int(name[1]) for name in names if name and name[2][0] == kind} for kind in "jc")
    start, live = max(checkpoints, default=-1), set[Path]()
    later = sorted(version for version in commits if version > start)
    if later != list(range(start + 1, start + 1 + len(later))) or not (commits or checkpoints):
        raise InputError(f"{folder}: is a Delta table whose log cannot be followed from its start. {_EXPORT}")
    for version in [start] * (start >= 0) + later:
        path = folder / "_delta_log" / f"{version:020}.{'checkpoint.parquet' if version == start else 'json'}"
        try:
            with path.open("rb") as file:
                lines = [] if version == start else file.read().split(b"\n")
                actions = pyarrow.parquet.read_table(file).to_pylist() if version == start else []
            actions += [json.loads(line) for line in lines if line.strip()]
            added, removed = ([action[key] for action in actions if action.get(key)] for key in ("add", "remove"))
            settings = (dict(one["metaData"].get("configuration") or ()) for one in actions if one.get("metaData"))
            renamed = any(one.get("delta.columnMapping.mode", "none") != "none" for one in settings)
            if (
                renamed
                or any(entry.get("deletionVector") for entry in added)
                or any(one.get("sidecar") for one in actions)
            ):
                raise InputError(
                    f"{folder}: is a Delta table with deletion vectors, sidecars or mapped columns. {_EXPORT}"
                )
            live -= {folder / unquote(entry["path"]) for entry in removed}
            live |= {folder / unquote(entry["path"]) for entry in added}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{path}: cannot be read as a Delta table's log ({error!r}). {_EXPORT}") from None
    return live
