"""Filling the kernel cache, by small jobs of every kind."""
