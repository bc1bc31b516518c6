"""`NeuralModel`: a model that learns in steps, by gradients."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from graphmill.layers.common import set_precision
from graphmill.layers.device.offload import Offload
from graphmill.models.base import Model
from graphmill.runtime.modes import Precision
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch
from graphmill.sources.base import GraphSource, Stage
from graphmill.store.tensors import Arrays
from graphmill.support.errors import InputError


class NeuralModel(Model):
    module: nn.Module  # It has all the weights, and its attributes' names are their keys in a run.
    offload: Offload | None = None  # where the graph layers run, if not on the host

    @abstractmethod
    def outputs(self, batch: Batch) -> Any:
        """What the task's loss takes, for a batch that has been through `stages`."""

    def use_precision(self, precision: Precision) -> None:
        set_precision(self.module, precision)

    def stages(self, source: GraphSource) -> dict[str, Stage]:
        """By their names in a profile."""
        return {"sample": source.sample_stage(), "fetch": source.fetch_stage()}

    def after_step(self, ranks: Ranks) -> None:
        """The step of the embedding tables, which the optimiser does not see."""

    def optimizer_state(self) -> dict[str, Any]:
        """Theirs, for a checkpoint. It is restored in place."""
        return {}

    def types_read_on_host(self) -> Collection[str]:
        """The node types whose features do not go straight into the first graph layer."""
        return ()

    def retained_bytes(self, source: GraphSource) -> int:
        """What an evaluation keeps beside the layers."""
        return 0

    def weights(self) -> Arrays:
        return {name: tensor.detach().cpu().numpy() for name, tensor in self.module.state_dict().items()}

    def load(self, weights: Arrays) -> None:
        tensors = {name: torch.tensor(array) for name, array in weights.items()}
        try:
            self.module.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(
                f"the run's weights do not fit the model {self.settings.model!r}. Give its class as it was in "
                f"training, or train again with --force. {' '.join(str(error).split())[:300]}"
            ) from None

    def through(self, layers: nn.Module, batch: Batch, x: Any) -> Any:
        return self.offload(layers, batch.blocks, x) if self.offload else layers(batch.blocks, x)
