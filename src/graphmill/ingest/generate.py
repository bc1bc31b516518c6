"""A synthetic graph with the size and degree skew of a well-known one, and labels that can be learned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from graphmill.ingest.assemble import assemble
from graphmill.ingest.features import FeatureRows
from graphmill.ingest.options import Options
from graphmill.ingest.parts import Parts
from graphmill.ingest.splits import GivenSplits
from graphmill.ingest.spool import EdgeBatch
from graphmill.ingest.workspace import Array, Workspace
from graphmill.kernels.cpu.random import derive_key
from graphmill.kernels.cpu.synthetic import Ring
from graphmill.store import Categories, Graph


@dataclass(frozen=True)
class Shape:
    nodes: int
    edges: int  # undirected
    width: int
    classes: int
    train: int
    valid: int
    tail: float  # Degrees follow a Lomax distribution with this exponent.


SHAPES = {"products": Shape(2_449_029, 61_859_140, 100, 47, 196_615, 39_323, tail=2.75)}

_NEAR_SHARE, _REACH = 0.9, 0.004  # Classes are arcs of the ring, so near edges mostly stay within a class.
_STRAYS = 0.04  # The share of nodes whose class is not their arc's: only their own features tell it.
_SIGNAL = 0.22  # The spread of the classes' mean features, against noise of 1.


def generate(like: str, scale: float, seed: int, workspace: Workspace, *, width: int | None = None) -> Graph:
    shape = replace(SHAPES[like], width=width or SHAPES[like].width)
    count = round(shape.nodes * scale)
    random = np.random.default_rng(seed)
    names = random.permutation(count).astype(np.int32)  # of the ring's positions, so that numbers reveal nothing
    links = random.permutation(_links(count, round(shape.edges * scale), shape.tail))
    labels = np.empty(count, np.int32)
    labels[names] = _classes(count, shape.classes, random)

    # As in the original, which is split by sales rank, the best-connected nodes train and the long tail tests.
    ranking = names[np.argsort(-links, kind="stable")]
    train, valid = round(shape.train * scale), round(shape.valid * scale)
    splits = np.full(count, 2, np.int8)
    splits[ranking[:train]], splits[ranking[train : train + valid]] = 0, 1

    parts = Parts(
        like,
        count,
        _edges(Ring(links, names, _NEAR_SHARE, _REACH, derive_key(seed)), workspace),
        features=FeatureRows(_features(labels, shape, random, workspace), like),
        labels=Categories(labels, np.arange(shape.classes)),
        splits=GivenSplits(splits, frozenset(range(3)), like),
    )
    workspace.report["generated"] = {"like": like, "scale": scale, "seed": seed}
    return assemble(parts, Options(undirected=True), workspace)


def _links(count: int, edges: int, tail: float) -> Array:
    """How many edges each node makes, `edges` in all. It receives about as many again."""
    weights = ((np.arange(count) + 1) / count) ** (-1 / tail) - 1
    totals = np.round(np.cumsum(weights) * ((edges - count) / weights.sum())).astype(np.int64)
    links: Array = np.diff(totals, prepend=0) + 1
    return links


def _classes(count: int, classes: int, random: np.random.Generator) -> Array:
    """The class at each position of the ring. Their sizes fall off geometrically."""
    shares = 0.9 ** np.arange(classes)
    shares /= shares.sum()
    labels = np.searchsorted(np.cumsum(shares), (np.arange(count) + 0.5) / count)
    strays = np.flatnonzero(random.random(count) < _STRAYS)
    labels[strays] = random.choice(classes, len(strays), p=shares)
    return labels


def _features(labels: Array, shape: Shape, random: np.random.Generator, workspace: Workspace) -> Array:
    means = _SIGNAL * random.standard_normal((shape.classes, shape.width), np.float32)
    features = workspace.new_array(np.float32, (shape.width,))
    for start in range(0, len(labels), 4096):
        rows = means[labels[start : start + 4096]]
        features.append(rows + random.standard_normal(rows.shape, np.float32))
    return features.finish()


def _edges(ring: Ring, workspace: Workspace) -> Iterator[EdgeBatch]:
    cuts = np.searchsorted(ring.arcs, np.arange(0, ring.arcs[-1], workspace.rows_per_piece(4)))
    for first, last in pairwise(np.unique([*cuts, len(ring.arcs) - 1]).tolist()):
        yield EdgeBatch(*ring.edges(first, last))
