"""Whether a GCN suits some labels. It averages a node's features with its neighbours', so its own can be lost."""

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from graphmill.inference.base import InferenceOptions
from graphmill.inference.exact import exact_inference
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack
from graphmill.models.gnn.stacks import GCN, GraphSAGE
from graphmill.sources.base import SnapshotSource
from graphmill.store import SparseMatrix
from graphmill.tasks.targets import Target

_MOST_EXAMPLES, _WIDEST = 1000, 512
_RIDGES = 0.03, 0.3, 3.0
_LEAST_GAIN, _STANDARD_ERRORS = 0.02, 2  # With a hundred labels, a few per cent either way is noise.


def smoothing_helps(source: SnapshotSource, target: Target, visible: Array, memory: int | None = None) -> bool:
    """Whether the averages tell the training labels better than the nodes' own features, and as well as both do.

    The judge is kernel ridge regression, whose leave-one-out error has a closed form. It is a collective.
    """
    train = np.sort(source.graph.splits["train"])
    train = train[:: -(-len(train) // _MOST_EXAMPLES)]
    codes = target.codes[train]
    truth = (codes == 1 if codes.ndim == 2 else codes[:, None] == np.unique(codes)).astype(np.float64)
    rows = [_rows(source, train, visible, hops, memory) for hops in (0, 2)]
    with threadpool_limits(1, "blas"):  # Its threads spin at thousands of barriers: on busy cores, for seconds.
        own, smooth = map(_kernel, rows)
        averaged, alone, both = (_errors(one, truth - truth.mean(0)) for one in (smooth, own, (smooth + own) / 2))
    gains = averaged - both
    least = max(_LEAST_GAIN * averaged.mean(), _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
    return bool(source.ranks.broadcast_json(bool(averaged.mean() < alone.mean() and gains.mean() < least)))


def _rows(source: SnapshotSource, nodes: Array, visible: Array, hops: int, memory: int | None) -> Array:
    """The features after that many rounds of averaging. Wide ones are projected at random first."""
    table = source.features(kind := source.graph.node_type(None))
    assert table
    features = table.local.shape[1]
    width, sparse = min(features, _WIDEST), isinstance(table.local, SparseMatrix)
    first = np.eye(width) if width == features else np.random.default_rng(0).normal(size=(features, width))
    with torch.random.fork_rng([]), torch.no_grad():
        model: Stack = (GCN if hops else GraphSAGE)(
            features, width, width, layers=hops or 1, scaling="rows" if sparse else "standard", precision="fp32"
        )
        for at, layer in enumerate(model.graph_layers()):
            layer.activation = None
            layer.weight.zero_()
            weight = layer.weight if layer.weight_self is None else layer.weight_self
            weight.copy_(torch.from_numpy(np.eye(width) if at else first))
    model.scaler.fit(table, visible)
    engine = exact_inference(model.eval(), source, InferenceOptions(memory), layers=hops or 1, width=width)
    return engine.at(kind, {"": nodes}, lambda rows, _: rows)[""]


def _kernel(rows: Array) -> Array:
    """A linear one and a Gaussian one, each with a mean diagonal of about 1."""
    rows = rows - rows.mean(0, dtype=np.float64)
    products = rows @ rows.T
    products /= max(products.diagonal().mean(), 1e-300)
    lengths = products.diagonal()
    return np.asarray(products + np.exp(2 * products - lengths[:, None] - lengths))


def _errors(kernel: Array, truth: Array) -> Array:
    """[examples]: each one's squared error where it is left out, under the best ridge."""
    values, vectors = np.linalg.eigh(kernel)
    errors = []
    for ridge in _RIDGES:
        inverse = vectors / (values + ridge)
        residuals = inverse @ (vectors.T @ truth) / (inverse * vectors).sum(1, keepdims=True)
        errors.append(np.square(residuals).sum(1))
    return np.asarray(min(errors, key=np.sum))
