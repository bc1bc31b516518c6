"""Models of whole graphs: what they read of a graph, and the network."""
