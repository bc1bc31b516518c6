"""`graphmill export`: embeddings with their ids, and a network that runs without graphmill."""
