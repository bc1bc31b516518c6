"""Knowledge graphs: tables of (head, relation, tail) to a graph with a relation column and held-out triples."""
