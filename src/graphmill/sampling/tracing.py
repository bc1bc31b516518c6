"""How blocks, lazy rows and layers pass through `torch.compile`, which can trace neither NumPy's kernels nor them."""

import itertools
import sys
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class HasHandle:
    """An operator takes only tensors, so this object goes by its `handle`. No compiled graph depends on its value."""

    handle: torch.Tensor  # int64 []

    def __new__(cls, *_: Any, **__: Any) -> Any:
        self, number = super().__new__(cls), next(_numbers)
        _owners[number], vars(self)["handle"] = self, torch.from_numpy(np.array(number, np.int64))
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy keeps its own."""
        vars(self).update(state | {"handle": self.handle})


def owner_of(handle: torch.Tensor) -> Any:
    return _owners[int(handle)]


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler where nothing is compiled."""
    disabled: list[Callable[_Arguments, _Result]] = []

    @wraps(function)
    def call(*given: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        if not disabled:
            if "torch._dynamo" not in sys.modules:
                return function(*given, **named)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*given, **named)

    return call
