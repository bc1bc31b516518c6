#!/bin/sh
# Embed users by who follows whom, without labels.
# Run it in a copy of this folder.
set -e
python make_tables.py
graphmill import follows --edges follows.csv --undirected
graphmill gnn train follows --out walks --model node2vec --q 2 --batch-size 32 --epochs 10
graphmill gnn predict walks --out users.parquet
