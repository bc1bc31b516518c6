"""Angles as complex numbers of modulus 1, [cosines | sines], and back."""

import numpy as np

from graphmill.kernels.cpu.arithmetic import absolute, load_part, row_at, store_part
from graphmill.kernels.cpu.jit import Array, kernel
from graphmill.kernels.cpu.simd import LANES, fma, splat

_ROUNDER = 1.5 * 2**23  # A sum with it is a whole number.
_PI_HIGH = 3.140625  # It has so few bits that its multiples are exact.


@kernel
def turn(angles: Array, turns: Array) -> None:
    """Within 3e-7, by Taylor's series about the nearest multiple of π."""
    count, width = angles.shape
    for at in range(count):
        for column in range(0, width, LANES):
            rest, place, one = width - column, row_at(turns, at) + 4 * column, splat(1)
            x = load_part(row_at(angles, at) + 4 * column, rest)
            halves = fma(x, splat(1 / np.pi), splat(_ROUNDER)) - splat(_ROUNDER)
            odd = absolute(fma(splat(-2), fma(halves, splat(0.5), splat(_ROUNDER)) - splat(_ROUNDER), halves))
            x = fma(halves, splat(_PI_HIGH - np.pi), fma(halves, splat(-_PI_HIGH), x))
            square, sign, cosine, sine = x * x, fma(splat(-2), odd, one), one, one
            for power in range(12, 0, -2):
                cosine = fma(cosine, square * splat(-1 / (power * (power - 1))), one)
                sine = fma(sine, square * splat(-1 / (power * (power + 1))), one)
            store_part(place, sign * cosine, rest)
            store_part(place + 4 * width, sign * x * sine, rest)


@kernel
def turn_backward(turns: Array, d_turns: Array, d_angles: Array) -> None:
    count, width = d_angles.shape
    for at in range(count):
        for column in range(width):
            d_cosine, d_sine = d_turns[at, column], d_turns[at, width + column]
            d_angles[at, column] = d_sine * turns[at, column] - d_cosine * turns[at, width + column]
