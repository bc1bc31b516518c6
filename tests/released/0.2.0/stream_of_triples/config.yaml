out: published
interval: 1d
train_thread_num: 1
executor:
- evaluate
- class: kge
  model: distmult
  dim: 4
data:
  path: slices
  settle: 0
publish:
  base_every: 3
