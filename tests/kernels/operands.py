"""Random operands. A process that needs only these does not load PyTorch."""

import numpy as np
from hypothesis import strategies as st

ROWS = st.sampled_from([0, 1, 5, 6, 7, 95, 97, 200, 401, 1000])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
