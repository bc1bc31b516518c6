#!/bin/sh
# Learn which transactions are fraud, and then score a new store of them, whose labels are not read.
# Run it in a copy of this folder.
set -e
python make_tables.py
graphmill import labelled --edges buys.csv --two-sided --time when --edge-label fraud
graphmill gnn train labelled --out detector --batch-size 128 --epochs 10
graphmill import today --edges buys.csv --two-sided --time when --encoding-from detector
graphmill gnn predict detector --store today --out suspects.csv
