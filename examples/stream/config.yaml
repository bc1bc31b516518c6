# A stream of shop events, with a slice for each hour. In a copy of this folder:
#   python make_slices.py
#   graphmill stream config.yaml --until 20260302/1100
#   python follow.py
# Paths are relative to this file. docs/stream.md describes every key.
out: published
interval: 1h
train_thread_num: 2

data:
  path: slices              # slices/20260301/0900/events.tsv; or s3://..., or one table with a time column
  kind: triples
  ready_marker: _SUCCESS    # A slice is read once this file is beside it.
  wait: 10m                 # One that is still not ready this long after a later one is skipped.
  on_bad_slice: set_aside   # or stop

imports: [popularity]       # beside this file; it registers an executor
executor:                   # in this order, on every slice
  - class: evaluate         # judges the model on data that it has not learned
  - class: kge
    model: distmult
    dim: 32
    replay: 0.5             # older triples for each new one
    is_dump_all_model: true # publish at once, without waiting for what follows
  - class: popularity
    half_life: 6

embedding:
  admit_after: 2            # An id that is seen once gets no row.
  max_age: 1d
store:
  expire_after: 7d
publish:
  base_every: 1d
  keep_bases: 3
gate:
  metric: mrr
  max_drop: 0.5             # Undo a slice on which the model does half as well as on the last five.
