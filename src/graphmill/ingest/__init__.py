"""Users' files in, a store out."""
