"""Knowledge-graph embeddings on a GPU."""
