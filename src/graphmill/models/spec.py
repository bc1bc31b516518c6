"""`ModelSpec`: what the graph and the task decide of a model. With the settings, it is enough to build it again."""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

from graphmill.layers.scaling import Scaling
from graphmill.runtime.run_folder import RunRecord
from graphmill.store import NODE
from graphmill.tasks.targets import Target

UNDIRECTED = "undirected"  # In a run's model: the edge types that were so in training.
_KEY = "network"  # likewise


class ColumnsSpec(Struct):
    """What a `ColumnEncoder` reads of a type of node."""

    numbers: list[int] = []  # the features that are cut into pieces
    degrees: list[str] = []  # edge types
    dates: list[str] = []  # node columns
    texts: list[str] = []  # likewise, of hashed terms
    aged: bool = False  # It has times of its own.


class NodeInputSpec(Struct):
    features: int
    scaling: Scaling
    rows: int  # in its embedding table; 0 for no table
    sparse: bool = False
    columns: ColumnsSpec | None = None


class EdgeInputSpec(Struct):
    target: str  # the node type that reads it
    features: int
    scaling: Scaling


class ModelSpec(Struct):
    """It holds no code, and nothing of ranks or devices."""

    head: Literal["none", "node", "edge", "link"]  # With none, the last graph layer gives a node's logits.
    nodes: dict[str, NodeInputSpec]
    edges: dict[str, tuple[str, str]]  # of the graph that carries the messages: source type and target type
    subject: str  # the type of node or edge that is predicted
    outputs: int = 0
    edge_features: int = 0
    directed: bool = False
    pooled: dict[str, EdgeInputSpec] = {}  # the edge types whose features the nodes read
    dated: list[str] = []  # the types of node and edge whose times keep the future out
    labelled: str | None = None  # the node type, or that of edges' rows, whose known labels are input
    timed_labels: bool = False

    @classmethod
    def headless(cls, inputs: NodeInputSpec, outputs: int) -> ModelSpec:
        """Its graph has one type of node and of edge, and may call them what it likes."""
        return cls("none", {NODE: inputs}, {}, NODE, outputs)

    @classmethod
    def of(cls, record: RunRecord) -> ModelSpec:
        model = record.model
        if _KEY in model:
            return msgspec.convert(model[_KEY], cls)
        inputs = NodeInputSpec(model["features"], record.settings["scaling"], 0, model.get("sparse", False))
        return cls.headless(inputs, Target.described(model).classes)

    def describe(self) -> dict[str, Any]:
        """Its entries in a run's model."""
        if self.head != "none":
            return {_KEY: msgspec.to_builtins(self)}
        return {"features": self.nodes[NODE].features} | ({"sparse": True} if self.nodes[NODE].sparse else {})
