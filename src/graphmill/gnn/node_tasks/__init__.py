"""Labels on the nodes of one type that has features: the task that can divide its graph and layers among ranks.

`base` is the task of one process, the others are its subclasses, and `choice` picks. Any other task is in `gnn.tasks`.
"""
