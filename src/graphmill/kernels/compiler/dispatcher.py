"""A kernel as Python sees it: compiled or loaded at its first call with each signature."""

import gc
import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from numba.core import compiler, registry, serialize
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock

from graphmill.kernels.compiler import ahead, pipeline, signatures
from graphmill.kernels.compiler.cache import Entry


class Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], inline: bool = False) -> None:
        super().__init__(function, {}, dict(pipeline.OPTIONS), pipeline.Pipeline)
        self._inline = inline
        self._cache = _Cache(function)

    @cached_property
    def _numba_type_(self) -> Any:
        return pipeline.callee_type(self.py_func, self._inline)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            if signature in self.overloads or (entry := self._cache.entry(signature)).exists():
                return self.compile_claimed(signature)
            ahead.notice_missing(entry.kernel, entry.signature)
            wait = False
            while True:
                with entry.claim(wait) as free:  # Whoever held it has left the code in the cache.
                    if free or wait:
                        return self.compile_claimed(signature)
                wait = not ahead.compile_next()

    def compile_claimed(self, signature: Any) -> Any:
        """Load or compile it, without regard to other processes."""
        with _no_garbage_collection():
            return super().compile(signature)


class _Cache(NullCache):  # type: ignore[misc]
    """A damaged file costs a compilation, where Numba's own cache would end the program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def entry(self, signature: Any) -> Entry:
        function, text = self._function, signatures.to_text(signature)
        if function.__closure__:
            text += hashlib.sha256(serialize.dumps([cell.cell_contents for cell in function.__closure__])).hexdigest()
        return Entry(Path(function.__code__.co_filename).parent, f"{function.__module__}.{function.__qualname__}", text)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for code in self.entry(signature).read():
            with suppress(Exception):
                key, result = pickle.loads(code)
                if key == self._key(signature, context):
                    return compiler.CompileResult._rebuild(context, *result)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # They are addresses in this process.
            key = self._key(signature, result.target_context)
            self.entry(signature).write(serialize.dumps((key, result._reduce())))

    def _key(self, signature: Any, context: Any) -> tuple[Any, ...]:
        return self._function.__qualname__, signature, context.codegen().magic_tuple()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """The compiler makes many objects, and each full collection visits all of PyTorch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
