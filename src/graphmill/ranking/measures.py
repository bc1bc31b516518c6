"""How a query's vector is compared with candidates. Higher is better, so a distance counts as its negative."""

from typing import NamedTuple, Protocol

from graphmill.kernels.cpu.embedding import distances, products, triple
from graphmill.kernels.cpu.jit import Array
from graphmill.ranking.scratch import Scratch


class Operands(NamedTuple):
    """The values of a comparison, or their gradients."""

    queries: Array  # [Q, W]
    candidates: Array  # [K, W]
    scores: Array  # [Q, K padded]


class Measure(Protocol):
    code: int  # for the kernels of `triple`

    def forward(self, x: Operands, scratch: Scratch, exact: bool = True) -> None:
        """Write the scores."""

    def backward(self, x: Operands, d: Operands, scratch: Scratch) -> None:
        """After `forward` on the same scratch: write `d.queries` and `d.candidates`. It may spoil `d.scores`."""


class Dot:
    code = triple.DOT

    def forward(self, x: Operands, scratch: Scratch, exact: bool = True) -> None:
        products.product(x.queries, False, x.candidates, True, x.scores)

    def backward(self, x: Operands, d: Operands, scratch: Scratch) -> None:
        addresses, size = scratch.upcoming
        products.product_and_prefetch(
            d.scores, True, x.queries, False, d.candidates, addresses[: len(addresses) // 2], size
        )
        products.product_and_prefetch(
            d.scores, False, x.candidates, False, d.queries, addresses[len(addresses) // 2 :], size
        )


class Euclidean(Dot):
    """‖q - c‖² = ‖q‖² + ‖c‖² - 2 q·c, so this too is three matrix products."""

    code = triple.EUCLIDEAN

    def forward(self, x: Operands, scratch: Scratch, exact: bool = True) -> None:
        super().forward(x, scratch)
        products.dots_to_distances(x.scores, *square_norms(x, scratch))

    def backward(self, x: Operands, d: Operands, scratch: Scratch) -> None:
        sums = scratch.array("row sums", len(x.queries)), scratch.array("column sums", len(x.candidates))
        products.distance_weights(x.scores, scratch.array("query norms", len(x.queries)), d.scores, *sums)
        super().backward(x, d, scratch)
        products.subtract_scaled(d.queries, sums[0], x.queries)
        products.subtract_scaled(d.candidates, sums[1], x.candidates)


class Manhattan:
    code = triple.L1

    def forward(self, x: Operands, scratch: Scratch, exact: bool = True) -> None:
        distances.l1_scores(*x)

    def backward(self, x: Operands, d: Operands, scratch: Scratch) -> None:
        distances.l1_backward(x.queries, x.candidates, d.scores, d.queries, d.candidates)


class Moduli:
    """The sum of the moduli of a complex difference."""

    code = triple.MODULUS

    def forward(self, x: Operands, scratch: Scratch, exact: bool = True) -> None:
        distances.modulus_scores(x.queries, x.candidates, exact, x.scores)

    def backward(self, x: Operands, d: Operands, scratch: Scratch) -> None:
        distances.modulus_backward(x.queries, x.candidates, d.scores, d.queries, d.candidates)


def square_norms(x: Operands, scratch: Scratch) -> tuple[Array, Array]:
    norms = scratch.array("query norms", len(x.queries)), scratch.array("candidate norms", len(x.candidates))
    products.square_norms(x.queries, norms[0])
    products.square_norms(x.candidates, norms[1])
    return norms
