"""The strategies of graph neural networks."""
