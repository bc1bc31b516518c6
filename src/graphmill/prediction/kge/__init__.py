"""Answers of a knowledge graph's model."""
