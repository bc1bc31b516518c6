"""What the predictors of nodes, edges and links share, of a run or of a published version."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from graphmill.ingest.encoding import Encoding
from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.base import Predictor
from graphmill.prediction.gnn.inductive import InductiveInference
from graphmill.tasks.targets import Target


class FeatureSpec(NamedTuple):
    width: int = 0
    encoding: Encoding | None = None  # None where they were no table's columns


class GraphPredictor(Predictor):
    task: str  # "node", "edge", "link" or "embed"
    node_type: str  # the labelled one, or that of the edges' sources
    target_type: str  # that of the edges' targets

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @property
    @abstractmethod
    def edge_types(self) -> Mapping[str, tuple[str, str]]:
        """Those that carry messages, each with its source type and its target type."""

    @property
    @abstractmethod
    def inductive(self) -> InductiveInference | None:
        """None if it cannot answer for nodes that the graph does not have."""

    @abstractmethod
    def node_features(self, node_type: str) -> FeatureSpec: ...

    def edge_features(self, edge_type: str) -> FeatureSpec:
        """Those that the nodes read of their edges."""
        return FeatureSpec()

    @abstractmethod
    def logits(self, nodes: Array) -> Array:
        """Of rows of the first table, in the order of the target's classes."""

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        table = self.table()
        nodes = table.numbers(ids)
        return pa.table({"id": table.ids(nodes), **self.target.predictions(self.logits(nodes))})

    def records(self, nodes: Array) -> list[dict[str, Any]]:
        """The predictions for rows of the first table, without their ids."""
        return list(pa.table(self.target.predictions(self.logits(nodes))).to_pylist())
