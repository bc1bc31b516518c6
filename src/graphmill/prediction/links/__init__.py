"""A recommender's run, asked for lists, scores and reasons."""
