"""The kernels of embedding tables and of knowledge-graph models. Each works on one thread, and checks nothing."""
