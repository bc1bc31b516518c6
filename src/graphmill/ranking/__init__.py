"""Ranks and top-k lists among all candidates, for links and for triples."""
