"""Under `torch.compile`, a layer or a stack of them is one custom operator. Without it, nothing of that is loaded."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

_Forward = TypeVar("_Forward", bound=Callable[..., Any])

FORWARDS: dict[str, Callable[..., Any]] = {}  # by the name that the operator is given


def as_operator(forward: _Forward) -> _Forward:
    """For `forward(block or blocks, x)` of a module that has a handle and `out_features`."""
    name = forward.__qualname__
    FORWARDS[name] = forward

    @wraps(forward)
    def call(module: Any, *given: Any, **named: Any) -> Any:
        if not is_dynamo_compiling():
            return forward(module, *given, **named)
        from graphmill.layers import operators

        return operators.apply(name, module, *given, **named)

    return cast(_Forward, call)
