"""Functions that only call kernels, one after another, and can be compiled without compiling those again.

Interpreted, such a function holds the GIL between its calls. Compiled the usual way, it would take in the code of every
kernel. Here it calls them by their addresses, so one small compilation serves all kernels of the same signatures.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox


def call(stage: Any, arguments: tuple[Any, ...]) -> Any:
    """`stage(*arguments)`, which is how a function that is to be linked calls a kernel."""
    return stage(*arguments)


def link(function: Any, groups: list[Any], *example: Any) -> Callable[..., Any]:
    """Run the kernel `function(*groups, *example)` interpreted, and return it compiled, with the groups bound.

    A group is a named tuple of kernels, or None. That run has to call each kernel, with the types that it will always
    get. Nothing checks the types of later arguments.
    """
    watched = [group and type(group)(*map(_Watched, group)) for group in groups]
    function.py_func(*watched, *example)
    kinds = [_type_of(group) if group else types.none for group in watched]
    entry = function.compile((*kinds, *map(numba.typeof, example)))
    addresses = [group and tuple(one.address for one in group) for group in watched]
    return lambda *arguments: entry(*addresses, *arguments)


def _type_of(group: Any) -> Any:
    return types.BaseTuple.from_types([_Address(one.code.signature) for one in group], type(group))


class _Watched:
    code: Any

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __call__(self, *arguments: Any) -> Any:
        kinds = tuple(map(numba.typeof, arguments))
        self.kernel.compile(kinds)
        self.code = self.kernel.overloads[kinds]
        self.address = self.code.library.get_pointer_to_function(self.code.fndesc.llvm_func_name)
        return self.kernel(*arguments)


class _Address(types.Type):  # type: ignore[misc]
    def __init__(self, signature: Any) -> None:
        self.result, self.arguments = signature.return_type, signature.args
        super().__init__(f"address({self.arguments} -> {self.result})")


@register_model(_Address)
class _AddressModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.IntType(64))


unbox(_Address)(lambda _, number, context: NativeValue(context.pyapi.long_as_longlong(number)))
type_callable(call)(lambda context: lambda stage, arguments: stage.result)


def _emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    (stage, given), convention = signature.args, context.call_conv
    typed = zip(cgutils.unpack_tuple(builder, args[1]), given, stage.arguments, strict=True)
    arguments = [context.cast(builder, *one) for one in typed]
    target = builder.inttoptr(args[0], convention.get_function_type(stage.result, stage.arguments).as_pointer())
    status, result = convention.call_function(builder, target, stage.result, stage.arguments, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


lower_builtin(call, _Address, types.BaseTuple)(_emit_call)
