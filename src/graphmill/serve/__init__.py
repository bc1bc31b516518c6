"""The HTTP service. Its public surface is the routes of docs/serving.md, and no Python name."""
