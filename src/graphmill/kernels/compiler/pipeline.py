"""Numba's compiler, less the work that kernels do not need, which is more than half of it.

Numba makes a whole program of each function: wrappers, optimised loops and machine code, all of which it
repeats in every caller. Here a function that a kernel calls is only translated and simplified, and the kernel is
optimised once, with all that it calls. What a later Numba no longer asks of these hooks, it does in its own way.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite.binding import Linkage
from numba import typeof
from numba.core import codegen, compiler, compiler_machinery, ir, registry, typed_passes, types
from numba.extending import intrinsic, models, register_model

OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# Passes that cost time even where they find nothing: `with`, `literally`, whole-array expressions, inner functions.
_UNUSED_PASSES = {"with_lifting", "find_literally", "annotate_types", "nopython_rewrites"}
_CLOSURE_PASSES = {"inline_closure_likes", "make_function_op_code_to_jit_function"}
_CONTAINERS = {"build_list", "build_set", "build_map"}
_VIEWS = {"getitem", "static_getitem", "getiter", "iternext", "exhaust_iter"}


def callee_type(function: Callable[..., Any], inline: bool) -> Any:
    """What `function` is to the kernels that call it. Constant arguments do not get a specialisation each."""
    target, parameters = registry.cpu_target, inspect.signature(function).parameters

    @cache
    def translate(arguments: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        target.options.parse_as_flags(flags, OPTIONS | {"no_cpython_wrapper": True, "forceinline": inline})
        flags.no_compile = True
        contexts = target.typing_context, target.target_context
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, pipeline_class=Pipeline)

    def call(_: Any, /, *arguments: Any, **keywords: Any) -> Any:
        rest = list(parameters.values())[len(arguments) :]
        result = translate(
            (*arguments, *(keywords[one.name] if one.name in keywords else typeof(one.default) for one in rest))
        )

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, values)

        return result.signature, emit

    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    vars(call).update(__signature__=inspect.Signature([context, *parameters.values()]))
    call.__name__ = function.__name__
    callee = intrinsic(call)
    target.typing_context.refresh()
    return target.typing_context.resolve_value_type(callee)


class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = _typing_context()
        state.targetctx = state.targetctx.subtarget(typing_context=state.typingctx, get_abi_sizeof=_size_of)
        library = _CalleeLibrary if state.flags.no_compile else _KernelLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        steps = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        has_closures = any(map(inspect.iscode, state.func_id.code.co_consts))
        unused = _UNUSED_PASSES if has_closures else _UNUSED_PASSES | _CLOSURE_PASSES
        own = {typed_passes.IRLegalization: _CountReferences}
        steps.passes = [(own.get(step, step), purpose) for step, purpose in steps.passes if step.name() not in unused]
        steps.finalize()
        return [steps]


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):  # Python's way in only passes arguments on.
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)
        if module.name != "wrapper":
            super()._optimize_functions(module)

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:  # A callee, which needs no code of its own once inlined.
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _CalleeLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _CountReferences(typed_passes.IRLegalization):  # type: ignore[misc]
    """Marks where each variable dies. A function that only looks into its caller's arrays needs none of that."""

    _name = "graphmill_count_references"

    def run_pass(self, state: Any) -> bool:
        def counted(*kinds: Any) -> bool:
            return any(state.targetctx.data_model_manager[kind].contains_nrt_meminfo() for kind in kinds)

        def borrows(operation: Any, signature: Any) -> bool:
            if not isinstance(operation, ir.Expr) or operation.op in _VIEWS:
                return not counted(*signature.args[1:])  # An array as an index, or as the value, may be copied.
            return not counted(signature.return_type)

        if (
            not counted(state.return_type)
            and not any(
                line.op in _CONTAINERS for block in state.func_ir.blocks.values() for line in block.find_exprs()
            )
            and all(borrows(*call) for call in state.calltypes.items() if call[1] is not None)
        ):
            state.targetctx = state.targetctx.subtarget(enable_nrt=False)
            vars(state.targetctx).pop("nrt", None)
            return False
        return bool(super().run_pass(state))


class _RememberingFunction(types.Function):
    """Numba tries every overload of `+` anew at each `+`, and does so several times for each line."""

    def __init__(self, templates: Any) -> None:
        super().__init__(templates)
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return super().get_call_type(context, arguments, keywords)
        if (key := tuple(arguments)) not in self._signatures:
            self._signatures[key] = super().get_call_type(context, arguments, keywords)
        return self._signatures[key]


register_model(_RememberingFunction)(models.OpaqueModel)


@cache
def _size_of(kind: Any) -> int:
    """Numba has LLVM parse a module for each answer."""
    return int(registry.cpu_target.target_context.get_abi_sizeof(kind))


@cache
def _typing_context() -> Any:
    """A copy, so that other users of Numba in this process notice nothing."""
    shared = registry.cpu_target.typing_context
    remembering = cache(lambda kind: _RememberingFunction(kind.templates))

    def resolve_value_type(value: Any) -> Any:
        kind = shared.resolve_value_type(value)
        return remembering(kind) if type(kind) is types.Function else kind

    context = copy.copy(shared)
    context.resolve_value_type = resolve_value_type
    return context
