"""PyKEEN 1.11. It cannot share negatives, so it draws them for each triple; and its Adagrad is dense."""

import time
from functools import partial

import numpy as np
import torch
from pykeen import models
from pykeen.evaluation import RankBasedEvaluator
from pykeen.losses import CrossEntropyLoss, SoftplusLoss
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop
from pykeen.training.callbacks import TrainingCallback
from pykeen.triples import CoreTriplesFactory
from workload import BATCH, FLOATS, LEARNING_RATES, NEGATIVES, SPLITS, Snapshots, main, triples

MODELS = {
    "complex": partial(models.ComplEx, embedding_dim=FLOATS // 2, regularizer=None),
    "distmult": partial(models.DistMult, embedding_dim=FLOATS, regularizer=None, entity_constrainer=None),
    "transe_l2": partial(models.TransE, embedding_dim=FLOATS, scoring_fct_norm=2, entity_constrainer=None),
    "rotate": partial(models.RotatE, embedding_dim=FLOATS // 2),
}
PIECE, RANKED_SHARE = 100, 0.01  # A step adds up its gradient from pieces, whose temporaries are smaller.


class AfterEachStep(TrainingCallback):
    def __init__(self, work):
        super().__init__()
        self.work, self.started = work, None

    def pre_batch(self, **_):
        self.started = self.started or time.perf_counter()

    def post_batch(self, *_, **__):
        self.work(time.perf_counter() - self.started)


def build(job, rows, inverse=False, **options):
    torch.set_num_threads(job.threads)
    factory = CoreTriplesFactory.create(torch.from_numpy(rows), job.entities, job.relations, inverse)
    return MODELS[job.model](triples_factory=factory, random_seed=0, **options), factory


def fit(loop, job, model, factory, work, epochs, piece=None, **options):
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATES[job.model])
    trainer = loop(model=model, triples_factory=factory, optimizer=optimizer, **options)
    trainer.automatic_memory_optimization = False
    quiet = {"use_tqdm": False, "pin_memory": False}
    trainer.train(factory, epochs, BATCH, sub_batch_size=piece, callbacks=AfterEachStep(work), **quiet)


def train(job):
    rows = np.random.default_rng(0).permutation(triples(job, "train"))[: BATCH * max(2, round(3 * job.effort))]
    ends, negatives = [], {"num_negs_per_pos": NEGATIVES}
    model, factory = build(job, rows, loss=SoftplusLoss())
    fit(SLCWATrainingLoop, job, model, factory, ends.append, 1, PIECE, negative_sampler_kwargs=negatives)
    return {"triples_per_second": BATCH / np.median(np.diff(ends))}


def rank(job):
    known = [torch.from_numpy(triples(job, split)) for split in SPLITS]
    model, test = build(job, triples(job, "train"))[0], known[-1][torch.randperm(len(known[-1]))]
    count = max(17, round(len(test) * RANKED_SHARE * job.effort))

    def seconds(rows):
        started = time.perf_counter()
        RankBasedEvaluator().evaluate(model, rows, batch_size=16, additional_filter_triples=known, use_tqdm=False)
        return time.perf_counter() - started

    fixed = min(seconds(test[:1]) for _ in range(2))  # for its filter and its report, however many are ranked
    return {"seconds": fixed + (seconds(test[:count]) - fixed) * len(test) / (count - 1), "share": count / len(test)}


def quality(job):
    """Softmax over all entities, with reciprocal relations: what studies with it found best for ComplEx."""
    small = partial(torch.nn.init.normal_, std=0.01)
    options = {"loss": CrossEntropyLoss(), "entity_initializer": small, "relation_initializer": small}
    model, factory = build(job, triples(job, "train"), inverse=True, **options)
    snapshots = Snapshots(job)

    def tables():
        both = (kind[0]().detach() for kind in (model.entity_representations, model.relation_representations))
        entities, relations = (torch.cat([table.real, table.imag], 1).numpy() for table in both)
        return entities, relations[0::2], relations[1::2]

    fit(LCWATrainingLoop, job, model, factory, lambda _: snapshots.offer(tables), 1_000_000)


if __name__ == "__main__":
    main(train, rank, quality)
