"""Adam for the training loop."""

import numpy as np
from torch import nn

from graphmill.kernels.cpu.adam import adam_step
from graphmill.store.tensors import Arrays


class Adam:
    """`torch.optim.Adam` in one kernel. PyTorch's own imports its compiler, at a cost of seconds and 100 MB."""

    def __init__(self, model: nn.Module, lr: float, weight_decay: float) -> None:
        self.parameters, self.lr, self.weight_decay = dict(model.named_parameters()), lr, weight_decay
        self.state: Arrays = {"steps": np.zeros(1, np.int64)}
        for name, parameter in self.parameters.items():
            self.state |= {f"{name}.{moment}": np.zeros(parameter.numel(), np.float32) for moment in ("mean", "square")}

    def step(self) -> None:
        """Use each parameter's gradient, and clear it."""
        self.state["steps"] += 1
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                weight, gradient = parameter.detach().view(-1).numpy(), parameter.grad.reshape(-1).numpy()
                moments = self.state[f"{name}.mean"], self.state[f"{name}.square"]
                adam_step(weight, gradient, *moments, int(self.state["steps"][0]), self.lr, self.weight_decay)
                parameter.grad = None
