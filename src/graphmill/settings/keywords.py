"""What the settings of every task share. Nothing heavy is imported: `--help` reads this."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from graphmill.support.errors import InputError, suggest

_Settings = TypeVar("_Settings", bound=msgspec.Struct)


def plain_value(value: Any) -> Any:
    """NumPy's numbers, such as a sweep over `np.logspace` gives, as Python's; in a list too."""
    if type(value) in (list, tuple):
        return type(value)(map(plain_value, value))
    return value.tolist() if hasattr(value, "shape") and hasattr(value, "tolist") else value


def given_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a caller gave. None stands for one that is left open."""
    return {name: plain_value(value) for name, value in keywords.items() if value is not None}


def off_their_defaults(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's keyword-only arguments that its caller set."""
    defaults = function.__kwdefaults__ or {}
    given = {name: values[name] for name in defaults if values[name] is not None}
    return {name: value for name, value in given.items() if defaults[name] is None or value != defaults[name]}


def convert_settings(values: Mapping[str, Any], kind: type[_Settings], command: str) -> _Settings:
    for name in values:
        if name not in kind.__struct_fields__:
            raise InputError(f"{name!r} is not a setting. {suggest(name, kind.__struct_fields__)}")
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"a setting cannot be used: {error}. `graphmill {command} --help` describes each.") from None
