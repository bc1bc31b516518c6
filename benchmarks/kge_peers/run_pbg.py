"""PyTorch-BigGraph 1.0, with a worker on each core. It has no RotatE.

Its training times are those that it reports for computing, without reading edges or writing checkpoints.
"""

import logging
import re
import time

import attr
import h5py
import numpy as np
import torch
from torchbiggraph.config import parse_config
from torchbiggraph.eval import do_eval_and_report_stats
from torchbiggraph.filtered_eval import FilteredRankingEvaluator
from torchbiggraph.model import make_model
from torchbiggraph.train import train_and_report_stats
from workload import BATCH, FLOATS, NEGATIVES, SPLITS, Snapshots, main, triples

OPERATORS = {
    "complex": ("complex_diagonal", "dot"),
    "distmult": ("diagonal", "dot"),
    "transe_l2": ("translation", "l2"),
}
# It corrupts both ends in every step, so there are two ways to give a triple the same number of negatives.
VARIANTS = {
    "both ends": {"num_uniform_negs": NEGATIVES // 2},
    "tails": {"num_uniform_negs": NEGATIVES, "disable_lhs_negs": True},
}
WINDOW, RANKING_BATCH = 80_000, 250


def edge_folder(job, split, count=None):
    """Written once, straight in its HDF5 format: its own importer takes minutes."""
    rows = triples(job, split)
    rows = rows if count is None else np.random.default_rng(0).permutation(rows)[: max(2 * job.threads, int(count))]
    folder = job.folder / "pbg" / f"{split}-{len(rows)}"
    if not (folder / "edges_0_0.h5").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / "partial", "w") as file:
            file.attrs["format_version"] = 1
            for name, column in zip(("lhs", "rel", "rhs"), rows.T, strict=True):
                file[name] = column
        (folder / "partial").rename(folder / "edges_0_0.h5")
    return str(folder)


def configure(job, edges, **more):
    (job.scratch / "entity_count_all_0.txt").write_text(f"{job.entities}\n")
    (job.scratch / "dynamic_rel_count.txt").write_text(f"{job.relations}\n")
    operator, comparator = OPERATORS[job.model]
    values = {"entity_path": str(job.scratch), "checkpoint_path": str(job.scratch / "model"), "edge_paths": [edges]}
    values |= {"entities": {"all": {"num_partitions": 1}}, "dynamic_relations": True, "global_emb": False}
    values |= {"relations": [{"name": "all", "lhs": "all", "rhs": "all", "operator": operator}]}
    values |= {"dimension": FLOATS, "comparator": comparator, "loss_fn": "logistic", "lr": 0.1, "batch_size": BATCH}
    values |= {"num_batch_negs": 0, "workers": job.threads, "eval_fraction": 0.0, "hogwild_delay": 0.0}
    return parse_config(values | more)


def epochs(config, model=None):
    """The triples and the seconds of each."""
    lines, logger, handler = [], logging.getLogger("torchbiggraph"), logging.Handler()
    handler.emit = lambda record: lines.extend(re.findall(r"Processed (\d+) edges in ([\d.]+) s", record.getMessage()))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for _ in train_and_report_stats(config, model=model):
        yield int(lines[-1][0]), float(lines[-1][1])


def train(job):
    config = configure(job, edge_folder(job, "train", WINDOW * job.effort), num_epochs=4, **VARIANTS[job.variant])
    rates = [count / seconds for count, seconds in epochs(config)]
    return {"triples_per_second": np.median(rates[1:])}  # The first epoch waits for the workers to start.


def rank(job):
    config = configure(job, edge_folder(job, "train", BATCH), num_epochs=1, **VARIANTS["both ends"])
    list(epochs(config))
    whole = len(triples(job, "test"))
    ranked = min(whole, int(whole * job.effort))
    config = attr.evolve(
        config,
        edge_paths=[edge_folder(job, "test", 4 * job.threads), edge_folder(job, "test", ranked)],  # a warm-up first
        relations=[attr.evolve(config.relations[0], all_negs=True)],
        num_uniform_negs=0,
        batch_size=RANKING_BATCH,
    )
    known = [edge_folder(job, split) for split in SPLITS]
    started = time.perf_counter()
    evaluator = FilteredRankingEvaluator(config, known)
    filter_seconds = time.perf_counter() - started
    ends = {path: time.perf_counter() for path, _, _ in do_eval_and_report_stats(config, evaluator=evaluator)}
    seconds = (ends[1] - ends[0]) * whole / ranked
    return {"seconds": filter_seconds + seconds, "filter_seconds": filter_seconds, "share": ranked / whole}


def quality(job):
    """With the loss and the learning rate of its recipe for FB15k."""
    edges = edge_folder(job, "train", len(triples(job, "train")) * job.effort)
    config = configure(job, edges, loss_fn="softmax", num_uniform_negs=NEGATIVES, num_epochs=1_000_000)
    model, snapshots = make_model(config), Snapshots(job)

    def tables():
        operators = model.lhs_operators[0], model.rhs_operators[0]
        relations = [torch.cat([operator.real, operator.imag], 1) for operator in operators]
        return [table.detach().numpy() for table in (model.lhs_embs["emb_all"].weight, *relations)]

    for _ in epochs(config, model):
        snapshots.offer(tables)


if __name__ == "__main__":
    main(train, rank, quality)
