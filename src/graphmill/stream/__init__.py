"""Continuous training: slices of data in, bases and deltas out. Each name is loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphmill.stream.executors.base import Context as Context
    from graphmill.stream.executors.base import Executor as Executor
    from graphmill.stream.executors.base import Slice as Slice
    from graphmill.stream.executors.registry import register as register
    from graphmill.stream.rollbacks import rollback as rollback
    from graphmill.stream.subscriber import PublishedModel as PublishedModel
    from graphmill.stream.subscriber import Subscriber as Subscriber
    from graphmill.stream.trainer import run as run

_MODULES = {
    "Context": "executors.base",
    "Executor": "executors.base",
    "PublishedModel": "subscriber",
    "Slice": "executors.base",
    "Subscriber": "subscriber",
    "register": "executors.registry",
    "rollback": "rollbacks",
    "run": "trainer",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'graphmill.stream' has no attribute {name!r}")
    return getattr(import_module(f"graphmill.stream.{_MODULES[name]}"), name)
