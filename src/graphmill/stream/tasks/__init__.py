"""The models of `graphmill train` on a stream: how each is fitted, scored on a slice, and kept up with it."""
