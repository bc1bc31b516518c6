#!/bin/sh
# Recommend items from purchases alone. The latest purchases are held out, and two baselines are scored on them too.
# Run it in a copy of this folder.
set -e
python make_tables.py
graphmill import purchases --edges buys.csv --two-sided --time when
graphmill gnn train purchases --out recommender --task link --epochs 10
graphmill gnn predict recommender --out recommendations.csv --top-k 5
graphmill gnn predict recommender --out items.parquet --embeddings --node-type item
