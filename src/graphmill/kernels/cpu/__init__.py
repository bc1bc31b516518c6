"""The CPU kernels, in Numba. They release the GIL, and their results do not depend on the thread count."""
