"""`graphmill train` for the labels of whole graphs."""
