"""Tasks on a `Network`, which embeds the nodes of any graph: with types, without features, or in time.

A graph of one type with features has a shorter path for its nodes, `gnn.node_tasks`, which also divides the graph.
"""
