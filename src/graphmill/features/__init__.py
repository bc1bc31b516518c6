"""Graph features: aggregates along references and edges, each exact for its example's time. No torch."""
