"""The layers on a GPU."""
