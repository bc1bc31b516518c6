"""One step of Adam on all of a model's weights, which lie in one array."""

from torch import Tensor

from graphmill.kernels.cpu.adam import BETA1, BETA2, EPSILON
from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import kernel, launch, pieces, tl

_BLOCK = 1024


@checked("state")
def adam_step(state: Tensor, gradient: Tensor, rates: Tensor, totals: Tensor, weight_decay: float) -> None:
    """`state` is [3, n]: the weights and their two moments. `rates` are the step's, from `kernels.cpu.adam.rates`.

    `gradient` is [n + 2], and ends with the loss and with a number that is not 0 if the step must not be taken.
    If it is taken, the loss and 1 are added to `totals`.
    """
    count = state.shape[1]
    constants = {"DECAY": float(weight_decay), "BETA1": BETA1, "BETA2": BETA2, "EPSILON": EPSILON, "BLOCK": _BLOCK}
    launch(_adam, (pieces(count, _BLOCK),), state.device, *state, gradient, rates, totals, count, **constants)


@kernel
def _adam(
    weights,
    means,
    squares,
    gradient,
    rates,
    totals,
    count,
    DECAY: tl.constexpr,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
):
    if tl.load(gradient + count + 1) == 0:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        weight, mean = tl.load(weights + at, inside, 0.0), tl.load(means + at, inside, 0.0)
        square, slope = tl.load(squares + at, inside, 0.0), tl.load(gradient + at, inside, 0.0) + DECAY * weight
        mean += (1 - BETA1) * (slope - mean)
        square += (1 - BETA2) * (slope * slope - square)
        rate, unbias = tl.load(rates).to(tl.float32), tl.load(rates + 1).to(tl.float32)
        tl.store(weights + at, weight - rate * mean / (tl.sqrt(square) * unbias + EPSILON), inside)
        tl.store(means + at, mean, inside)
        tl.store(squares + at, square, inside)
        added = tl.where(at == 0, tl.load(gradient + count), 1.0).to(tl.float64)
        tl.atomic_add(totals + at, added, at < 2, sem="relaxed")
