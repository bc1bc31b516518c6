"""Predicting, evaluating and explaining for whole graphs."""
