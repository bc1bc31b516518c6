"""graphmill's filtered ranking against PyKEEN's evaluator and score functions, on the same weights.

    python benchmarks/kge_agreement.py --data UMLS --peers DIR [--work DIR]

DIR holds the environment `pykeen`. Its "realistic" rank is the mean over ties, as graphmill's is. Sums of floats in
another order may swap two nearly equal scores, which moves one rank by one; more than that fails the run.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from kge_peers.driving import prepare, run_peer

from graphmill import kge
from graphmill.models.kge.embeddings import Embeddings
from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.settings.kge import MODELS
from graphmill.tasks.metrics import RANK_METRICS
from graphmill.tasks.triple_evaluation import EvalOptions, evaluate

CASES = {model: (model, False) for model in MODELS}  # the model, and whether it has reciprocal relations
CASES |= {"complex, reciprocal": ("complex", True), "distmult, with ties": ("distmult", False)}


def trained(store, run, title, steps):
    model, reciprocal = CASES[title]
    settings = {"dim": 16, "batch_size": 256, "negatives": 64, "max_steps": steps, "evaluate": False}
    kge.train(store, run, model=model, reciprocal=reciprocal, force=True, **settings)
    embeddings = TriplePredictor.of_run(run).decoder
    weights = {name: np.array(table.rows) for name, table in embeddings.tables.items()}
    if title.endswith("ties"):  # Small whole numbers, whose sums are exact.
        weights = {name: np.round(rows / rows.std()) for name, rows in weights.items()}
    return Embeddings.of(embeddings.model, weights), weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of training, validation and test triples")
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "scratch")
    parser.add_argument("--steps", type=int, default=150, help="of training, for each model")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    folder = args.work.resolve() / args.data.resolve().name
    graph, ours = prepare(args.data, folder), []
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for number, title in enumerate(CASES):
            embeddings, weights = trained(folder / "store", Path(scratch, "run"), title, args.steps)
            np.savez(Path(scratch, f"{number}.npz"), **weights)
            ours.append(evaluate(embeddings, graph, EvalOptions()))
        python, job = args.peers / "pykeen/bin/python", {"task": "rank", "models": list(CASES.values())}
        theirs = run_peer(python, "rank_in_pykeen.py", graph, folder, scratch, **job)

    print(
        "| Model | MRR | PyKEEN's | MR | PyKEEN's | Largest difference, of any metric and side |\n" + "|---" * 6 + "|"
    )
    worst = 0.0
    for title, own, other in zip(CASES, ours, theirs, strict=True):
        mrr, mr = ((other["head"][name] + other["tail"][name]) / 2 for name in ("mrr", "mr"))
        difference = max(abs(own[side][name] - other[side][name]) for side in other for name in RANK_METRICS)
        print(f"| {title} | {own['mrr']:.6f} | {mrr:.6f} | {own['mr']:.4f} | {mr:.4f} | {difference:.1e} |")
        worst = max(worst, difference)
    if not worst <= 1.1 / len(graph.split("test")):
        sys.exit("The rankings differ.")


if __name__ == "__main__":
    main()
