"""Tables and graphs that are given in memory, in place of files."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from graphmill.runtime.run_folder import RunFolder
from graphmill.store import Graph
from graphmill.store.database import database_of
from graphmill.support.errors import InputError
from graphmill.support.notebooks import kernel

_Flags = ParamSpec("_Flags")
_Result = TypeVar("_Result")


def takes_frames(function: Callable[_Flags, _Result]) -> Callable[_Flags, _Result]:
    """Where it reads a table, that may be a data frame or an Arrow table, as well as a path.

    Beside a run, `store` may be a graph, or a dict of tables, which are read as those of the run's own store were.
    """

    @wraps(function)
    def call(*given: _Flags.args, **flags: _Flags.kwargs) -> _Result:
        with ExitStack() as files:
            for name in "examples", "links", "ids", "candidates", "names":
                is_table = hasattr(table := flags.get(name), "columns")
                if is_table or (name == "examples" and not isinstance(table, str | os.PathLike | None)):
                    from graphmill.interop.tables import as_file

                    flags[name] = files.enter_context(as_file(table, name))
            run: Any = given[0] if given else flags.get("run")
            if run is not None and (type(store := flags.get("store")) is Graph or isinstance(store, Mapping)):
                flags["store"] = path = Path(files.enter_context(tempfile.TemporaryDirectory()), "store")
                (store if isinstance(store, Graph) else _like_the_runs(store, RunFolder(Path(run)))).save(path)
            result = function(*given, **flags)
        if kernel() and hasattr(result, "schema"):
            from graphmill.api.results import for_display

            return for_display(result)  # type: ignore[no-any-return]
        return result

    call.__kwdefaults__ = function.__kwdefaults__  # type: ignore[attr-defined]
    return call


def _like_the_runs(tables: Mapping[str, Any], folder: RunFolder) -> Graph:
    from graphmill.interop.databases import from_tables

    schemas = database_of(folder.open_store(folder.read_record().store))
    if missing := [name for name in schemas if name not in tables]:
        raise InputError(f"store: lacks the table {missing[0]!r}, which the run was trained with. Give them all.")
    described = {}
    for name, table in tables.items():
        keys = dict(table) if isinstance(table, Mapping) and "table" in table else {"table": table}
        if own := schemas.get(name):
            keys = {"id": own.id, "time": own.time, "references": own.references} | keys
            keys = (
                {"label": own.label} if own.label in list(getattr(keys["table"], "column_names", keys["table"])) else {}
            ) | keys
        described[name] = keys
    return from_tables(described)
