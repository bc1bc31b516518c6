"""Knowledge-graph completion by rules, embeddings, and a ranker that blends them."""
