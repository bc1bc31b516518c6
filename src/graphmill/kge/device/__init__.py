"""Knowledge-graph embeddings on the GPU. The tables keep the CPU's form, so every format is the CPU's."""
