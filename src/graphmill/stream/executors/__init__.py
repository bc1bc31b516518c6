"""The work that is done on each slice, in the config's order."""
