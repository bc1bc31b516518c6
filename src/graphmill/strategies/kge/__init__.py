"""The strategies of knowledge-graph embeddings."""
