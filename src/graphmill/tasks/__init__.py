"""What is learned: its examples, its loss and its metrics. A task knows no model, and not where the graph lies."""
