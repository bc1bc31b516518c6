"""Asking a run of `graphmill train`: predictions, evaluation on new labels, and explanations."""
