out: published
interval: 1d
train_thread_num: 1
executor:
- evaluate
- class: train
  budget: 1s
  refit_every: never
data:
  path: slices
  settle: 0
  two_sided: true
  edge_label: fraud
  label_delay: 1
