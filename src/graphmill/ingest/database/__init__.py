"""A relational database to a store: a row is a node, and a reference an edge each way."""
