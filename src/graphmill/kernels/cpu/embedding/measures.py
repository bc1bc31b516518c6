"""The numbers by which kernels know the measures.

Each measure has kernels of these two forms. Scores are [queries, candidates], with rows padded to whole vectors.

    forward(measure, queries, candidates, scores, work, again)
    backward(measure, queries, candidates, scores, d_scores, d_queries, d_candidates, work, upcoming)

The candidates are read-only. `again` says that `work` still holds what the same kernel made of the same queries.
`backward` comes after `forward` on the same `work`, and may spoil `d_scores`. Where it leaves the memory idle, it
brings the rows at the `upcoming` addresses into the cache.
"""

DOT, EUCLIDEAN, L1, MODULUS = range(4)
