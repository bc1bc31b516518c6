"""Pooling that is not a fixed weighted sum: attention and the maximum. Also the layer norm that may follow."""
