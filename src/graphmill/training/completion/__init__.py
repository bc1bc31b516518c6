"""`graphmill train` on triples: a search among baselines, rules, embeddings and their blend."""
