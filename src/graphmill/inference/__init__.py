"""Exact inference, over every neighbour of every node. `exact` is the entry, and the other modules are its engines."""
