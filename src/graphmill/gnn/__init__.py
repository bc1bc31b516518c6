"""Graph neural networks: layers, models, tasks and layer-wise inference, behind `training` and `prediction`."""
