out: published
interval: 1d
train_thread_num: 1
executor:
- evaluate
- class: train
  task: link
  model: trees
  budget: 1s
  refit_every: never
data:
  path: slices
  settle: 0
  two_sided: true
