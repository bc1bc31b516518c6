"""The flags of `graphmill gnn train` that choose a sampler, a layer's options, embedding tables and a link task."""

import argparse
from typing import Any

from graphmill.cli.command import real, whole
from graphmill.cli.import_ import fractions
from graphmill.settings.gnn import MAX_BINS, MAX_HIDDEN, MAX_NEGATIVES, MAX_TOP_K, MAX_WALK

_ON: dict[str, Any] = {"action": "store_const", "const": True}  # Left out, it is None: not given.


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    width, not_negative = whole(1, MAX_HIDDEN), real("of at least 0", lambda value: value >= 0)
    share = real("of at least 0 and below 1", lambda value: 0 <= value < 1)

    add = parser.add_argument_group("examples").add_argument
    positive = "of two classes, the one that f1, ap and probability are about (default: 1, true or yes; else the rarer)"
    add("--positive", metavar="CLASS", help=positive)
    as_of = "when the labels hold; later edges are not seen (default: each example's own time, if it has one)"
    add("--as-of", metavar="COLUMN|TIME|end", help=as_of)
    edge_features = "whether a node reads the features of its edges (default: if they have any)"
    add("--edge-features", action=argparse.BooleanOptionalAction, help=edge_features)

    add = parser.add_argument_group("sampling").add_argument
    add("--sampler", choices=["uniform", "labor"], help="labor has a batch's nodes agree on their neighbours")
    add("--replace", **_ON, help="draw with replacement")
    add("--weighted", **_ON, help="draw edges in proportion to their weights")
    add("--temporal", choices=["uniform", "recent"], help="only edges from before an example: any, or the latest")

    add = parser.add_argument_group("layers").add_argument
    add("--aggregation", choices=["mean", "sum", "max"], help="of sage (default mean)")
    add("--edge-weights", **_ON, help="weigh each message by its edge's weight")
    add("--residual", **_ON, help="add each hidden layer's input to its output")
    add("--norm", choices=["layer", "batch"], help="normalise the hidden layers")
    add("--heads", type=width, metavar="N", help="of gat and gatv2; they share --hidden")
    add("--attention-dropout", type=share, metavar="P", help="of gat and gatv2, on the attention weights")
    add("--bases", type=width, metavar="N", help="of rgcn: the edge types' weights are mixtures of N")

    add = parser.add_argument_group("inputs", "The others need the first.").add_argument
    add("--encode-columns", **_ON, help="an encoder for numbers, degrees, ages and text ahead of the graph layers")
    add("--bins", type=whole(1, MAX_BINS), metavar="N", help="the pieces of a number (default 16)")
    add("--known-labels", **_ON, help="read the labels of other training examples")
    add("--reverse-edges", **_ON, help="pass messages against the edges' direction too")
    add("--edge-rows", **_ON, help="make a node of each edge that has features, a time or a label to tell")
    add("--lr-schedule", choices=["constant", "linear"], help="linear warms up, and falls to 0 by the last step")

    add = parser.add_argument_group("embedding tables").add_argument
    add("--learn-rows", choices=["featureless", "all", "none"], help="the node types whose nodes each learn a row")
    add("--embedding-dim", type=width, metavar="N", help="the width of a row")
    add("--embedding-lr", type=not_negative, metavar="X", help="Adagrad's learning rate for the rows")

    add = parser.add_argument_group("links and edges").add_argument
    add(
        "--split",
        choices=["random", "time", "last", "given"],
        help="default: as imported, else by time; `last`: each source's last link",
    )
    add("--split-fractions", type=fractions, metavar="A,B,C", help="default 0.85,0.05,0.1; for edges 0.8,0.1,0.1")
    add("--negatives", type=whole(1, MAX_NEGATIVES), metavar="N", help="for each link; a batch shares them")
    add("--loss", choices=["softmax", "logistic"], help="softmax adds a term for the rank among the negatives")
    add("--recency", type=not_negative, metavar="X", help="train on later links more often; 0 for all alike")
    repeats = "whether a held-out link may repeat an earlier one (default: if training links often do)"
    add("--repeats", action=argparse.BooleanOptionalAction, help=repeats)
    add("--top-k", type=whole(1, MAX_TOP_K), metavar="K", help="of Hits, Recall and NDCG (default 10)")
    cool = real("from 0.01 to 100", lambda value: 0.01 <= value <= 100)
    add("--temperature", type=cool, metavar="X", help="of lightgcn and sasrec: a score is a cosine divided by it")
    add(
        "--decoder",
        choices=["dot", "pair"],
        help="pair scores the dot product's best again, by their paths",
    )

    add = parser.add_argument_group("node2vec").add_argument
    bias = real("from 1e-9 to 1e9", lambda value: 1e-9 <= value <= 1e9)
    add("--walk-length", type=whole(1, MAX_WALK), metavar="N", help="steps (default 20)")
    add("--window", type=whole(1, MAX_WALK), metavar="N", help="nodes this many steps apart belong together (5)")
    add("--p", type=bias, metavar="X", help="above 1, a walk seldom turns back")
    add("--q", type=bias, metavar="X", help="above 1, it stays near; below, it roams")
