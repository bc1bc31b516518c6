"""Dividing a graph into parts, and finding its rows again."""
