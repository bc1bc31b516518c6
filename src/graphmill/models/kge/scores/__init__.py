"""CustomScore functions of triples: a file for each family, and a registry of their names."""
