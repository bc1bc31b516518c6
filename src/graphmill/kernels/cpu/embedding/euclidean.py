"""‖q - c‖² = ‖q‖² + ‖c‖² - 2 q·c, which turns the dot product's three matrix products into the distance's."""

from graphmill.kernels.cpu.arithmetic import at_least, largest, load_part, row_at, sqrt, total
from graphmill.kernels.cpu.embedding.workspace import Side, store_float
from graphmill.kernels.cpu.jit import Array, inline
from graphmill.kernels.cpu.simd import LANES, fma, load, splat, splat_at, store


@inline
def square_norm(row: int, width: int) -> float:
    squares = splat(0)
    for column in range(0, width, LANES):
        x = load_part(row + 4 * column, width - column)
        squares = fma(x, x, squares)
    return total(squares)  # type: ignore[no-any-return]


@inline
def dots_to_distances(scores: Array, count: int, queries: Side, candidates: Side) -> None:
    """In place, from q·c to -‖q - c‖."""
    for at in range(len(scores)):
        for column in range(0, count, LANES):
            place = row_at(scores, at) + 4 * column
            norms = splat_at(queries.norms + 4 * at) + load_part(candidates.norms + 4 * column, count - column)
            store(place, splat(0) - sqrt(at_least(fma(splat(-2), load_part(place, count - column), norms), splat(0))))


@inline
def divide_by_distances(d_scores: Array, scores: Array, count: int, queries: Side, candidates: Side) -> None:
    """In place, and add the quotients up both ways. A row's gradient then lacks only minus its sum times itself."""
    for column in range(0, count, LANES):
        store(candidates.sums + 4 * column, splat(0))
    for at in range(len(scores)):
        # Below this a distance is the expansion's rounding error, and a division would blow that up.
        least, sums = splat(1e-3 * largest(sqrt(splat_at(queries.norms + 4 * at))) + 1e-12), splat(0)
        for column in range(0, count, LANES):
            rest, place, sums_place = count - column, row_at(d_scores, at) + 4 * column, candidates.sums + 4 * column
            weights = load_part(place, rest) / at_least(splat(0) - load(row_at(scores, at) + 4 * column), least)
            store(place, weights)
            store(sums_place, load(sums_place) + weights)
            sums += weights
        store_float(queries.sums + 4 * at, total(sums))
