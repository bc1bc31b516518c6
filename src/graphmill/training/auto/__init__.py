"""`graphmill train`: it tries several kinds of model on one problem, and keeps what validates best."""
