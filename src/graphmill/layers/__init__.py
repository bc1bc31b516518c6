"""The graph layers, one or two to a module, over the differentiable kernels of `ops`, `row_ops` and `pooling`."""
