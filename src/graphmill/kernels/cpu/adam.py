"""One step of Adam, in one pass over a parameter."""

import numpy as np

from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.support.threads import parallel_ranges

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_TINY = 1e-30  # Weight decay drives unused weights towards subnormal numbers, which many processors are slow at.


def rates(step: int, lr: float) -> tuple[float, float]:
    """The factors of the mean and of the root of the square, which undo the bias of their start at zero."""
    return lr / (1 - BETA1**step), (1 - BETA2**step) ** -0.5


def adam_step(
    weight: Array, gradient: Array, mean: Array, square: Array, step: int, lr: float, weight_decay: float
) -> None:
    """In place, on flat float32 arrays, as `torch.optim.Adam` with its defaults does. `step` counts from 1."""
    rate, unbias = map(np.float32, rates(step, lr))
    decay = np.float32(weight_decay)

    def update(start: int, stop: int) -> None:
        part = slice(start, stop)
        _adam(weight[part], gradient[part], mean[part], square[part], rate, unbias, decay)

    parallel_ranges(update, len(weight), 1 << 18)


@kernel
def _adam(
    weight: Array, gradient: Array, mean: Array, square: Array, rate: np.float32, unbias: np.float32, decay: np.float32
) -> None:
    f32 = np.float32
    for at in range(len(weight)):
        g = gradient[at] + decay * weight[at]
        g = f32(0) if abs(g) < f32(_TINY**0.5) else g
        m = mean[at] + f32(1 - BETA1) * (g - mean[at])
        v = square[at] + f32(1 - BETA2) * (g * g - square[at])
        mean[at], square[at] = f32(0) if abs(m) < f32(_TINY) else m, f32(0) if v < f32(_TINY) else v
        weight[at] -= rate * m / (np.sqrt(v) * unbias + f32(EPSILON))
