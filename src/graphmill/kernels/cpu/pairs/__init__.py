"""What recommenders and decoders compute for pairs of nodes."""
