"""Graphs from and to PyG, SciPy, NetworkX, pandas and Arrow. Each library is imported only when it is needed."""
