"""A run or a published version, asked by id."""
