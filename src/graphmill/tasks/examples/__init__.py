"""Which nodes, edges or links are examples, at what times and in which split, and what each may see."""
