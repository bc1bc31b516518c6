"""`GraphLayer`, the base of the layers of one type."""

from torch import Tensor

from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.base import HostLayer
from graphmill.layers.compiling import as_operator
from graphmill.sampling import Block, Rows
from graphmill.sampling.device.block import DeviceBlock
from graphmill.sampling.rows import Placed


class GraphLayer(HostLayer):
    """A block that the GPU sampled stays there, if the layer has a `device_adjacency`."""

    @as_operator
    def forward(self, block: Block, x: Tensor | Rows | Placed | Csr) -> Tensor:
        if isinstance(block, DeviceBlock):
            from graphmill.layers.device import convolve  # It loads Triton.

            if convolve.takes(self, x):
                return convolve.convolve(self, block, x)  # type: ignore[arg-type]
        return super().forward(block, x)
