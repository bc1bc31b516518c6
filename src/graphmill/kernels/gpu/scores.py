"""What follows a matrix of scores: the losses of `kernels.cpu.embedding.losses` with their gradients, and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphmill.kernels.gpu.checks import checked
from graphmill.kernels.gpu.jit import inline, kernel, lanes, launch, pieces, rows_a_program, tl

# A sum of losses is kept in this many parts, so that its additions do not all wait for each other.
LOSS_PLACES = tl.constexpr(64)
_NEVER = tl.constexpr(-1e30)


class LossConfig(NamedTuple):
    SOFTMAX: bool
    HINGE: bool
    PAIRWISE: bool
    MARGIN: float
    GAMMA: float
    TEMPERATURE: float


@checked(in_parts="loss")
def loss_gradients(
    positives: Tensor,
    negatives: Tensor,
    answers: Tensor,
    candidates: Tensor,
    bonuses: Tensor,
    weights: Tensor,
    form: LossConfig,
    loss: Tensor,
) -> tuple[Tensor, Tensor]:
    """For `positives`, `answers` and `weights` of [chunks, C], `negatives` of [chunks, C, K], and `candidates` and
    `bonuses` of [chunks, K]. The losses are added to `loss`, which is float64 [LOSS_PLACES]."""
    _, size, width = negatives.shape
    d_positives, d_negatives, rows = torch.empty_like(positives), torch.empty_like(negatives), rows_a_program(1)
    arguments = positives, negatives, answers, candidates, bonuses, weights, d_positives, d_negatives, loss
    sizes = {"CHUNK": size, "WIDTH": width, "ROWS": rows, "COLUMNS": lanes(width, 1024)}
    grid = (pieces(positives.numel(), rows),)
    launch(_loss, grid, loss.device, *arguments, positives.numel(), **form._asdict(), **sizes)
    return d_positives, d_negatives


@checked("scores")
def count_ahead(scores: Tensor, marks: Tensor, counts: Tensor) -> None:
    """`scores` is [Q, K + Q]: of K candidates, and of each query's answer. Adds to `counts` 2 for each candidate that
    scores higher and 1 for each tie, or a large negative number if a score is not finite. -inf is no candidate.

    Columns with the same one of `marks` tie, however their scores were rounded.
    """
    rows = rows_a_program(1)
    arguments = scores, marks, counts, len(scores), scores.shape[1] - len(scores)
    launch(_count_ahead, (pieces(len(scores), rows),), scores.device, *arguments, ROWS=rows, COLUMNS=1024)


@inline
def _cost(x, HINGE: tl.constexpr):
    """max(0, x) or softplus(x), and its slope. A NaN stays one."""
    cost = tl.where(x < 0, 0.0, x)
    if HINGE:
        slope = tl.where(x > 0, 1.0, 0.0)
    else:
        small = tl.exp(-tl.abs(x))
        cost, slope = cost + tl.log(1 + small), tl.where(x < 0, small, 1.0) / (1 + small)
    return cost, slope


@inline
def _shown(negatives, candidates, bonuses, answer, real, column, WIDTH: tl.constexpr):
    """The scores with their bonuses, but for the answer's and the padding's; and which are not padding."""
    inside = real[:, None] & (column < WIDTH)
    ids = tl.load(candidates[:, None] + column, inside, -1)
    scores = tl.load(negatives[:, None] + column, inside, 0.0) + tl.load(bonuses[:, None] + column, inside, 0.0)
    return tl.where((ids >= 0) & (ids != answer[:, None]), scores, _NEVER), ids >= 0


@kernel
def _loss(
    positives,
    negatives,
    answers,
    candidates,
    bonuses,
    weights,
    d_positives,
    d_negatives,
    loss,
    count,
    SOFTMAX: tl.constexpr,
    HINGE: tl.constexpr,
    PAIRWISE: tl.constexpr,
    MARGIN: tl.constexpr,
    GAMMA: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real, chunk = at < count, at // CHUNK * WIDTH
    own_scores, own_ids, own_bonuses = negatives + at * WIDTH, candidates + chunk, bonuses + chunk
    positive, weight = tl.load(positives + at, real, 0.0), tl.load(weights + at, real, 0.0)
    answer = tl.load(answers + at, real, -1)
    SHARPNESS: tl.constexpr = 1.0 if SOFTMAX else TEMPERATURE
    top = positive - MARGIN if SOFTMAX else tl.full((ROWS,), _NEVER, tl.float32)
    whole = tl.zeros((ROWS,), tl.float32)  # Σ exp(SHARPNESS (score - top)), which at 0 counts the candidates
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        scores, present = _shown(own_scores, own_ids, own_bonuses, answer, real, column, WIDTH)
        higher = tl.maximum(top, tl.max(scores, 1))
        terms = tl.where(present, tl.exp(SHARPNESS * (scores - higher[:, None])), 0.0)
        top, whole = higher, whole * tl.exp(SHARPNESS * (top - higher)) + tl.sum(terms, 1)
    others = whole
    if SOFTMAX:
        whole += tl.exp(positive - MARGIN - top)
    share = weight if SOFTMAX or PAIRWISE else weight / 2
    shift = MARGIN - positive if PAIRWISE else tl.full((ROWS,), MARGIN + GAMMA, tl.float32)
    scale = share / tl.maximum(whole, 1.0)
    costs, slopes = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        scores, present = _shown(own_scores, own_ids, own_bonuses, answer, real, column, WIDTH)
        gradient = scale[:, None] * tl.exp(SHARPNESS * (scores - top[:, None]))
        if not SOFTMAX:
            cost, slope = _cost(scores + shift[:, None], HINGE)
            costs += tl.sum(gradient * cost, 1)
            gradient *= slope
            slopes += tl.sum(gradient, 1)
        tl.store(d_negatives + at[:, None] * WIDTH + column, gradient, real[:, None] & (column < WIDTH))
    if SOFTMAX:
        costs, slopes = weight * (tl.log(whole) + top - positive + MARGIN), scale * others
    elif not PAIRWISE:
        own_cost, own_slope = _cost(MARGIN - GAMMA - positive, HINGE)
        costs, slopes = costs + share * own_cost, share * own_slope
    tl.store(d_positives + at, -slopes, real)
    tl.atomic_add(loss + at % LOSS_PLACES, costs.to(tl.float64), real, sem="relaxed")


@kernel
def _count_ahead(scores, marks, counts, count, other_count, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = scores + at * (other_count + count)
    own = tl.load(row + other_count + at, at < count, 0.0)[:, None]
    own_mark = tl.load(marks + other_count + at, at < count, 0)[:, None]
    twice_ahead, broken = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    start = tl.full((), 0, tl.int32)
    while start < other_count:
        column = start + tl.arange(0, COLUMNS)[None, :]
        other = tl.load(row[:, None] + column, (at[:, None] < count) & (column < other_count), float("-inf"))
        is_twin = tl.load(marks + column, column < other_count, 0) == own_mark
        other = tl.where(is_twin & (other > float("-inf")), own, other)
        twice_ahead += (other > own).to(tl.int32) + (other >= own).to(tl.int32)
        broken |= (~((other < float("inf")) & (tl.abs(own) < float("inf")))).to(tl.int32)
        start += COLUMNS
    found = tl.where(tl.max(broken, 1) > 0, -(1 << 40), tl.sum(twice_ahead, 1).to(tl.int64))
    tl.atomic_add(counts + at, found, at < count, sem="relaxed")
