"""Graph neural networks on large graphs: tables in, predictions out.

Every public name is loaded on first use, so that `import graphmill` pays for neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from graphmill.store import Graph as Graph
    from graphmill.store import open_store as open  # noqa: F401
    from graphmill.support.errors import InputError as InputError
    from graphmill.support.threads import set_threads as set_threads

_PUBLIC = {
    "Graph": "store:Graph",
    "InputError": "support.errors:InputError",
    "from_arrays": "ingest.arrays:from_arrays",
    "open": "store:open_store",
    "set_threads": "support.threads:set_threads",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'graphmill' has no attribute {name!r}")
    module, attribute = _PUBLIC[name].split(":")
    value = globals()[name] = getattr(import_module(f"graphmill.{module}"), attribute)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
