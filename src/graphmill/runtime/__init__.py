"""The one training loop, and what it needs: run folders, checkpoints, ranks, signals and the trace recorder."""
