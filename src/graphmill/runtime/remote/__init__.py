"""A graph that is divided among ranks: what this one holds, and how it gets the rest from the others.

Whatever takes `Ranks` here is a collective. A rank that needs nothing still calls it, to serve those that do.
"""
