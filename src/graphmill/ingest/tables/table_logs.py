"""Folders whose log says which of their files are the table: Delta Lake's, which is followed, and others'."""

import json
import re
from pathlib import Path
from urllib.parse import unquote

import pyarrow.parquet

from graphmill.support.errors import InputError

_EXPORT = "Export its current rows to plain Parquet, and import that."


def current_files(root: Path, files: set[Path]) -> set[Path]:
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
