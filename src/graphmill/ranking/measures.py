"""How a query's vector is compared with candidates. Higher is better, so a distance counts as its negative."""

from collections.abc import Callable
from typing import NamedTuple

from graphmill.kernels.cpu.embedding import distances, measures, narrow_distances, narrow_products, octagons, products
from graphmill.kernels.cpu.embedding.modulus_gradients import modulus_backward


class Passes(NamedTuple):
    """Kernels of the forms that `kernels.cpu.embedding.measures` describes."""

    forward: Callable[..., None]
    backward: Callable[..., None]


class Measure(NamedTuple):
    code: int
    exact: Callable[..., None]  # the forward kernel of all scores that are reported
    screen: Callable[..., None]  # a narrow one, whose error `screening` can bound
    full: Passes  # for training in float32
    narrow: Passes


DOT = Measure(
    measures.DOT,
    products.product_scores,
    narrow_products.narrow_product_scores,
    Passes(products.product_scores, products.product_backward),
    Passes(narrow_products.narrow_product_scores, narrow_products.narrow_product_backward),
)
EUCLIDEAN = DOT._replace(code=measures.EUCLIDEAN)
MANHATTAN = Measure(
    measures.L1,
    distances.l1_scores,
    narrow_distances.narrow_l1_scores,
    Passes(distances.l1_scores, distances.l1_backward),
    Passes(narrow_distances.narrow_l1_scores, narrow_distances.narrow_l1_backward),
)
MODULI = Measure(  # The sum of the moduli of a complex difference.
    measures.MODULUS,
    distances.modulus_scores,
    narrow_distances.narrow_modulus_scores,
    Passes(distances.rough_modulus_scores, modulus_backward),
    Passes(octagons.octagon_scores, modulus_backward),
)
