"""`gnn train`."""
