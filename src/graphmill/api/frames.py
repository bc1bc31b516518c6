"""Tables that are given in memory, in place of files."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

_Flags = ParamSpec("_Flags")
_Result = TypeVar("_Result")


def takes_frames(function: Callable[_Flags, _Result]) -> Callable[_Flags, _Result]:
    """Where it reads a table, that may be a data frame or an Arrow table, as well as a path."""

    @wraps(function)
    def call(*given: _Flags.args, **flags: _Flags.kwargs) -> _Result:
        with ExitStack() as files:
            for name in "examples", "links", "ids", "candidates", "names":
                is_table = hasattr(table := flags.get(name), "columns")
                if is_table or (name == "examples" and not isinstance(table, str | os.PathLike | None)):
                    from graphmill.interop.tables import as_file

                    flags[name] = files.enter_context(as_file(table, name))
            return function(*given, **flags)

    call.__kwdefaults__ = function.__kwdefaults__  # type: ignore[attr-defined]
    return call
