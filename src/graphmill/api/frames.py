"""Examples that are given as a table in memory."""

import os
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Flags = ParamSpec("_Flags")
_Result = TypeVar("_Result")


def takes_frames(function: Callable[_Flags, _Result]) -> Callable[_Flags, _Result]:
    """Its `examples` may be a data frame or an Arrow table, as well as a path."""

    @wraps(function)
    def call(*given: _Flags.args, **flags: _Flags.kwargs) -> _Result:
        if isinstance(table := flags.get("examples"), str | os.PathLike | None):
            return function(*given, **flags)
        from graphmill.interop.tables import as_file

        with as_file(table, "examples") as path:
            flags["examples"] = path
            return function(*given, **flags)

    call.__kwdefaults__ = function.__kwdefaults__  # type: ignore[attr-defined]
    return call
