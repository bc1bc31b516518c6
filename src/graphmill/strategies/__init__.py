"""How the steps of training are taken: by one process, by several ranks, on a partition or on a GPU."""
