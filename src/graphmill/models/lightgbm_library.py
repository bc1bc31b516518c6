"""LightGBM, loaded so that it cannot abort a process that has PyTorch.

On macOS each brings an OpenMP runtime, and the threads of the one that was loaded second run the first one's code and
crash. So where runtimes clash, PyTorch comes first and LightGBM starts no threads.
"""

import torch  # noqa: F401

from graphmill.support.errors import InputError
from graphmill.support.systems import openmp_runtimes_clash

__all__ = ["lightgbm"]

try:
    import lightgbm
except OSError as error:
    remedy = "It needs OpenMP: `brew install libomp` on macOS, or the package libgomp1 on Linux"
    raise InputError(f"LightGBM cannot be loaded: {str(error).splitlines()[0]}. {remedy}.") from None

if openmp_runtimes_clash():
    # Unlike `num_threads`, it holds for loading and saving a model too.
    lightgbm.basic._LIB.LGBM_SetMaxThreads(1)  # type: ignore[attr-defined]
