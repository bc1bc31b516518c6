out: published
interval: 1d
train_thread_num: 1
executor:
- evaluate
- class: gnn
  hidden: 4
data:
  path: slices
  settle: 0
  kind: edges
  undirected: true
publish:
  base_every: 3
