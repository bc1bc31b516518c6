"""Graph neural networks: layers, models, the node classification task and layer-wise inference."""
