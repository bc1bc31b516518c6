"""The HTTP service. Its public surface is the routes of docs/serve.md, and no Python name."""
