"""`eval` and `explain` for a stream's published version."""
