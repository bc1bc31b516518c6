"""`train`, `predict`, `evaluate`, `explain` and `graph_features`: one entry for each, whatever the store or the run."""
