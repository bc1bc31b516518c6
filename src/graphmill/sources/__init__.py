"""Where a model's neighbours and rows come from: a store, a partition or a stream's segments."""
