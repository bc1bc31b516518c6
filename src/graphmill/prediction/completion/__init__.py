"""What a run of `graphmill train` on triples predicts, and why."""
