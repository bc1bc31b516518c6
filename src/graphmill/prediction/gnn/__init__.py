"""Predictions for nodes, edges and links."""
