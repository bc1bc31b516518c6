"""Models by name: built in, registered, or offered by an installed package. A run stores the name alone."""

import os
import re
import runpy
from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from graphmill.models.estimator import Estimator
from graphmill.models.gnn.control_variates import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.models.gnn.stacks import GAT, GCN, GIN, GATv2, GraphSAGE
from graphmill.models.gnn.typed_stacks import RGCN, TypedGAT, TypedGraphSAGE
from graphmill.settings.gnn import MODEL_NAMES
from graphmill.support.errors import InputError, suggest

ENTRY_POINTS, PLUGINS = "graphmill.models", "GRAPHMILL_MODELS"

# For each name: the layers on a graph of one type, and those on a typed one.
_BUILT_IN: dict[str, tuple[Any, Any]] = {
    "sage": (GraphSAGE, TypedGraphSAGE),
    "gcn": (GCN, None),
    "gat": (GAT, TypedGAT),
    "gatv2": (GATv2, TypedGAT),
    "gin": (GIN, None),
    "rgcn": (None, RGCN),
    "node2vec": (None, None),
    "lightgcn": (None, None),
    "sasrec": (None, None),
    "gcn_ns": (SampledGCN, None),
    "gcn_cv": (ControlVariateGCN, None),
    "graphsage_cv": (ControlVariateSAGE, None),
}

_Class = TypeVar("_Class", bound=type)
_registered: dict[str, type] = {}
_files: dict[str, str] = {}  # of the registered models that came from a file, and not from a module


def register_model(name: str) -> Callable[[_Class], _Class]:
    """A decorator that lets `--model name` train a `torch.nn.Module` or an `Estimator` of your own."""
    if name in _BUILT_IN or not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name)):
        raise InputError(f"{name!r} cannot name a model. Choose a new name, of small letters, digits and underscores.")

    def note(kind: _Class) -> _Class:
        _registered[name] = _checked(name, kind)
        return kind

    return note


def find_model(name: str, run: Path | None = None) -> tuple[Any, Any]:
    """Its class for a graph of one type, and that for a typed one. Either may be None.

    `run` is the one that stores the name, which is then no typing error.
    """
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name not in _registered:
        load_plugins(filter(None, map(str.strip, os.environ.get(PLUGINS, "").split(","))))
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)} if name not in _registered else {}
    if name in installed:
        _registered[name] = _checked(name, installed[name].load())
    if name not in _registered:
        cause = (
            f"{run}: was trained with --model {name[:80]!r}, which is not a model that is registered here."
            if run
            else f"{name[:80]!r} is not a model. {suggest(name[:80], [*MODEL_NAMES, *_registered, *installed])}"
        )
        raise InputError(
            f"{cause} If it is your own, install its package, or name its file in the environment variable {PLUGINS}."
        )
    kind = _registered[name]
    return (
        (kind, kind) if issubclass(kind, Estimator) else (None, kind) if getattr(kind, "typed", False) else (kind, None)
    )


def is_estimator(name: str) -> bool:
    kind = find_model(name)[0]
    return kind is not None and issubclass(kind, Estimator)


def plugins_for_ranks() -> list[str]:
    """What another process has to load to find the models that this one has registered."""
    modules = (_files.get(name, kind.__module__) for name, kind in _registered.items())
    return sorted({module for module in modules if module != "__main__"})


def check_ranks_can_load(name: str) -> None:
    if name in _registered and name not in _files and _registered[name].__module__ == "__main__":
        raise InputError(f"the model {name!r} is defined in the script, which no other rank runs. Put it in a module.")


def load_plugins(plugins: Iterable[str]) -> None:
    """Each is a module's name, or the path of a .py file. Only the user's environment names them, and never a run."""
    for plugin in plugins:
        if not plugin.endswith(".py"):
            try:
                import_module(plugin)
            except ImportError as error:
                raise InputError(f"{PLUGINS}: {plugin} cannot be imported: {error}. Install it.") from None
        elif (path := str(Path(plugin).resolve())) not in _files.values():
            if not Path(path).is_file():
                raise InputError(f"{PLUGINS}: {plugin} does not exist. Give the file that registers the model.")
            before = dict(_registered)
            runpy.run_path(path, run_name=Path(path).stem)
            _files.update({name: path for name, kind in _registered.items() if before.get(name) is not kind})


def _checked(name: str, kind: Any) -> type:
    if not (isinstance(kind, type) and issubclass(kind, nn.Module | Estimator)):
        raise InputError(f"the model {name!r} is neither a torch.nn.Module nor an Estimator. Give such a class.")
    if missing := sorted(getattr(kind, "__abstractmethods__", ())):
        raise InputError(f"the model {name!r} lacks the method {' and '.join(missing)}. Define that.")
    return kind
