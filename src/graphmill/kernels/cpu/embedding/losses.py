"""From scores to the loss and its gradient, a query's row at a time while it is in cache.

Each takes `positives` [queries] and `negatives` [queries, padded candidates]; the queries' answers and the candidates,
by any numbers that tell them apart; a bonus for each candidate, and a weight for each query. It writes `d_positives`
and `d_negatives`, and returns the sum of the losses, which is NaN if any score is.
"""

from typing import Any, NamedTuple

import numpy as np

from graphmill.kernels.cpu.arithmetic import (
    absolute,
    at_least,
    exp,
    if_less,
    largest,
    load_part,
    log1p,
    row_at,
    total,
)
from graphmill.kernels.cpu.embedding.workspace import store_float
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import LANES, VECTOR_BYTES, fma, load, splat, store

_NEVER: Any = np.float32(-1e30)  # A score that adds nothing to any loss.


class LossForm(NamedTuple):
    """Softmax reads only the margin."""

    margin: float
    hinge: bool
    pairwise: bool
    gamma: float
    temperature: float


@inline
def _mask(scores: int, answer: int, candidates: Array, bonuses: Array, out: int) -> None:
    """Add each candidate's bonus. Keep a query's own answer, and the padding, from counting as negatives."""
    count, repeats = len(candidates), 0
    for column in range(0, count, LANES):
        bonus = load_part(row_at(bonuses, column), count - column)
        store(out + 4 * column, load(scores + 4 * column) + bonus)
    for column in range(count):
        repeats += candidates[column] == answer
    for column in range(0 if repeats else count, -(-count // LANES) * LANES):
        if column >= count or candidates[column] == answer:
            store_float(out + 4 * column, _NEVER)


@inline
def _exponentials(scores: int, size: int, floor: float, sharpness: float, out: int) -> tuple[float, float]:
    """out = exp(sharpness (scores - top)), over `size` bytes. Returns top, which is at least `floor`, and their sum."""
    tops, sums = splat(floor), splat(0)
    for offset in range(0, size, VECTOR_BYTES):
        tops = at_least(load(scores + offset), tops)
    top = largest(tops)
    for offset in range(0, size, VECTOR_BYTES):
        value = exp(splat(sharpness) * (load(scores + offset) - splat(top)))
        store(out + offset, value)
        sums += value
    return top, total(sums)


@kernel
def softmax_loss(
    form: LossForm,
    positives: Array,
    negatives: Array,
    answers: Array,
    candidates: Array,
    bonuses: Array,
    weights: Array,
    d_positives: Array,
    d_negatives: Array,
) -> float:
    """Cross-entropy of the answer among the negatives, with the margin taken off its score."""
    size, loss = VECTOR_BYTES * -(-len(candidates) // LANES), 0.0
    for at in range(len(positives)):
        positive, out = positives[at] - form.margin, row_at(d_negatives, at)
        _mask(row_at(negatives, at), answers[at], candidates, bonuses, out)  # A distance's gradient needs no bonuses.
        top, others = _exponentials(out, size, positive, 1.0, out)
        whole = others + np.exp(positive - top)
        loss += weights[at] * (np.log(whole) + top - positive)
        d_positives[at] = -weights[at] * others / whole
        for offset in range(0, size, VECTOR_BYTES):
            store(out + offset, load(out + offset) * splat(weights[at] / whole))
    return loss


@inline
def _cost(x: Any, hinge: bool) -> tuple[Any, Any]:
    """max(0, x) or softplus(x), and its slope."""
    zero, one = splat(0), splat(1)
    if hinge:
        return at_least(x, zero), if_less(zero, x, one, zero)
    small = exp(zero - absolute(x))
    return at_least(x, zero) + log1p(small), if_less(x, zero, small, one) / (one + small)


@kernel
def margin_loss(
    form: LossForm,
    positives: Array,
    negatives: Array,
    answers: Array,
    candidates: Array,
    bonuses: Array,
    weights: Array,
    d_positives: Array,
    d_negatives: Array,
) -> float:
    """With f a hinge or softplus, and s a score plus `gamma`: Σ w f(margin + s⁻ - s⁺) if `pairwise`, and otherwise
    ½ f(margin - s⁺) + ½ Σ w f(margin + s⁻).

    w is 1 / count, or with a temperature the softmax of temperature s⁻, which the gradient takes as constant.
    """
    (margin, hinge, pairwise, gamma, temperature), count = form, len(candidates)
    size, loss = VECTOR_BYTES * -(-count // LANES), 0.0
    for at in range(len(positives)):
        scores, out = row_at(negatives, at), row_at(d_negatives, at)
        _mask(scores, answers[at], candidates, bonuses, scores)
        share = weights[at] if pairwise else weights[at] / 2
        whole = _exponentials(scores, size, _NEVER, temperature, out)[1] if temperature > 0 else count
        shift, scale = splat(margin + (-positives[at] if pairwise else gamma)), splat(share / whole)
        costs = slopes = splat(0)
        for offset in range(0, size, VECTOR_BYTES):
            weight = scale * load(out + offset) if temperature > 0 else scale
            cost, slope = _cost(load(scores + offset) + shift, hinge)
            slope = if_less(weight * slope, splat(1e-13), splat(0), weight * slope)
            store(out + offset, slope)
            costs, slopes = fma(weight, cost, costs), slopes + slope
        loss += total(costs)
        if pairwise:
            d_positives[at] = -total(slopes)
        else:
            cost, slope = _cost(splat(margin - gamma - positives[at]), hinge)
            loss += share * largest(cost)
            d_positives[at] = -share * largest(slope)
    return loss
