#!/bin/sh
# Classify users in a graph of users, items and sellers.
# Run it in a copy of this folder.
set -e
python make_tables.py
graphmill import shop --from schema.yaml
graphmill gnn train shop --out tastes --model rgcn --fanout 10,10 --fanout follows=5,5 --epochs 40
graphmill gnn predict tastes --out tastes.csv
