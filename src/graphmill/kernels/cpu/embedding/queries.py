"""An entity and a relation as one vector, which candidates are then compared with; and the gradients of that.

Where `asks_head` is set, the entity is the tail, and the relation acts in reverse.
"""

from graphmill.kernels.cpu.embedding.arithmetic import load_part, row_at, store_part
from graphmill.kernels.cpu.jit import Array, inline, kernel
from graphmill.kernels.cpu.simd import LANES, fma, splat

ADD, MULTIPLY, COMPLEX, CROSS = range(4)
"""e ± r; e r; e r or e conj(r), of rows [real | imaginary]; SimplE's ½ [e₂ r₂ | e₁ r₁], or with r₁ and r₂ swapped."""


@inline
def _add_to(address: int, vector: object, count: int) -> None:
    store_part(address, load_part(address, count) + vector, count)


@kernel
def compose(how: int, entities: Array, relations: Array, slots: Array, asks_head: Array, out: Array) -> None:
    width = out.shape[1] if how < COMPLEX else out.shape[1] // 2
    second = 4 * width
    for at in range(len(out)):
        sign = splat(-1 if asks_head[at] else 1)
        swap = second if how == CROSS and asks_head[at] else 0
        for column in range(0, width, LANES):
            rest, offset = width - column, 4 * column
            e, r, q = row_at(entities, at) + offset, row_at(relations, slots[at]) + offset, row_at(out, at) + offset
            e1, r1 = load_part(e, rest), load_part(r + swap, rest)
            if how < COMPLEX:
                store_part(q, fma(sign, r1, e1) if how == ADD else e1 * r1, rest)
                continue
            e2, r2 = load_part(e + second, rest), load_part(r + second - swap, rest)
            if how == COMPLEX:
                q1, q2 = e1 * r1 - e2 * (sign * r2), fma(e1, sign * r2, e2 * r1)
            else:
                q1, q2 = splat(0.5) * e2 * r2, splat(0.5) * e1 * r1
            store_part(q, q1, rest)
            store_part(q + second, q2, rest)


@kernel
def compose_backward(
    how: int,
    entities: Array,
    relations: Array,
    slots: Array,
    asks_head: Array,
    d_queries: Array,
    d_entities: Array,
    d_relations: Array,
) -> None:
    """Writes `d_entities`, and adds to `d_relations`."""
    width = entities.shape[1] if how < COMPLEX else entities.shape[1] // 2
    second = 4 * width
    for at in range(len(entities)):
        sign = splat(-1 if asks_head[at] else 1)
        swap = second if how == CROSS and asks_head[at] else 0
        for column in range(0, width, LANES):
            rest, offset = width - column, 4 * column
            e, r, g = (
                row_at(entities, at) + offset,
                row_at(relations, slots[at]) + offset,
                row_at(d_queries, at) + offset,
            )
            d_e, d_r = row_at(d_entities, at) + offset, row_at(d_relations, slots[at]) + offset
            e1, r1, g1 = load_part(e, rest), load_part(r + swap, rest), load_part(g, rest)
            if how < COMPLEX:
                store_part(d_e, g1 if how == ADD else g1 * r1, rest)
                _add_to(d_r, g1 * (sign if how == ADD else e1), rest)
                continue
            e2, r2, g2 = load_part(e + second, rest), load_part(r + second - swap, rest), load_part(g + second, rest)
            if how == COMPLEX:
                d_e1, d_e2 = fma(g1, r1, g2 * (sign * r2)), g2 * r1 - g1 * (sign * r2)
                d_r1, d_r2 = fma(g1, e1, g2 * e2), sign * (g2 * e1 - g1 * e2)
            else:
                g1, g2 = splat(0.5) * g1, splat(0.5) * g2
                d_e1, d_e2, d_r1, d_r2 = g2 * r1, g1 * r2, g2 * e1, g1 * e2
            store_part(d_e, d_e1, rest)
            store_part(d_e + second, d_e2, rest)
            _add_to(d_r + swap, d_r1, rest)
            _add_to(d_r + second - swap, d_r2, rest)
