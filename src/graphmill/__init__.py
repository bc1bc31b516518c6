"""Graph neural networks and knowledge-graph embeddings on large graphs: tables in, predictions out.

Every public name is loaded on first use, so that `import graphmill` pays for neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from graphmill import kge as kge
    from graphmill import nn as nn
    from graphmill import stream as stream
    from graphmill.api.export import export as export
    from graphmill.api.features import graph_features as graph_features
    from graphmill.api.inspect import evaluate as evaluate
    from graphmill.api.inspect import explain as explain
    from graphmill.api.predict import predict as predict
    from graphmill.api.train import train as train
    from graphmill.ingest.arrays import from_arrays as from_arrays
    from graphmill.ingest.triple_arrays import from_triples as from_triples
    from graphmill.interop.databases import from_tables as from_tables
    from graphmill.interop.matrices import from_scipy as from_scipy
    from graphmill.interop.matrices import to_scipy as to_scipy
    from graphmill.interop.networks import from_networkx as from_networkx
    from graphmill.interop.networks import to_networkx as to_networkx
    from graphmill.interop.pyg import from_pyg as from_pyg
    from graphmill.interop.pyg import to_pyg as to_pyg
    from graphmill.interop.tables import from_arrow as from_arrow
    from graphmill.interop.tables import from_pandas as from_pandas
    from graphmill.interop.tables import to_arrow as to_arrow
    from graphmill.interop.tables import to_pandas as to_pandas
    from graphmill.models.estimator import Estimator as Estimator
    from graphmill.models.registry import register_model as register_model
    from graphmill.prediction.gnn.infer import infer as infer
    from graphmill.prediction.gnn.infer import infer_by_type as infer_by_type
    from graphmill.sampling import Batch as Batch
    from graphmill.sampling import Block as Block
    from graphmill.sampling import batches as batches
    from graphmill.sampling import pair_batches as pair_batches
    from graphmill.sampling import random_walks as random_walks
    from graphmill.sampling.device.capture import capture as capture
    from graphmill.sampling.whole_graphs import graph_batches as graph_batches
    from graphmill.store import Graph as Graph
    from graphmill.store import open_store as open  # noqa: F401
    from graphmill.store.sharing import attach as attach
    from graphmill.support.errors import InputError as InputError
    from graphmill.support.threads import set_threads as set_threads
    from graphmill.training.gnn.runs import load_model as load_model

_PUBLIC = {
    "Batch": "sampling:Batch",
    "Block": "sampling:Block",
    "Estimator": "models.estimator:Estimator",
    "Graph": "store:Graph",
    "InputError": "support.errors:InputError",
    "attach": "store.sharing:attach",
    "batches": "sampling:batches",
    "capture": "sampling.device.capture:capture",
    "evaluate": "api.inspect:evaluate",
    "explain": "api.inspect:explain",
    "export": "api.export:export",
    "from_arrays": "ingest.arrays:from_arrays",
    "from_arrow": "interop.tables:from_arrow",
    "from_networkx": "interop.networks:from_networkx",
    "from_pandas": "interop.tables:from_pandas",
    "from_pyg": "interop.pyg:from_pyg",
    "from_scipy": "interop.matrices:from_scipy",
    "from_tables": "interop.databases:from_tables",
    "from_triples": "ingest.triple_arrays:from_triples",
    "graph_batches": "sampling.whole_graphs:graph_batches",
    "graph_features": "api.features:graph_features",
    "infer": "prediction.gnn.infer:infer",
    "infer_by_type": "prediction.gnn.infer:infer_by_type",
    "kge": "kge:",
    "load_model": "training.gnn.runs:load_model",
    "nn": "nn:",
    "open": "store:open_store",
    "pair_batches": "sampling:pair_batches",
    "predict": "api.predict:predict",
    "random_walks": "sampling:random_walks",
    "register_model": "models.registry:register_model",
    "set_threads": "support.threads:set_threads",
    "stream": "stream:",
    "to_arrow": "interop.tables:to_arrow",
    "to_networkx": "interop.networks:to_networkx",
    "to_pandas": "interop.tables:to_pandas",
    "to_pyg": "interop.pyg:to_pyg",
    "to_scipy": "interop.matrices:to_scipy",
    "train": "api.train:train",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'graphmill' has no attribute {name!r}")
    module, attribute = _PUBLIC[name].split(":")
    loaded = import_module(f"graphmill.{module}")
    value = globals()[name] = getattr(loaded, attribute) if attribute else loaded
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
