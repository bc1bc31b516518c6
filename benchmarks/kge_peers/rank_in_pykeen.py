"""PyKEEN's own score functions and evaluator, on weights that graphmill trained."""

import numpy as np
import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ERModel
from pykeen.nn import Embedding, modules
from pykeen.triples import CoreTriplesFactory
from workload import SPLITS, main, triples

METRICS = {"mrr": "inverse_harmonic_mean_rank", "mr": "arithmetic_mean_rank"}
METRICS |= {f"hits@{k}": f"hits_at_{k}" for k in (1, 3, 10)}


class RotatE(modules.RotatEInteraction):
    """The paper's, which sums moduli. PyKEEN's takes their Euclidean norm, whatever `p` it is given."""

    def forward(self, h, r, t):
        return -(h * r - t).abs().sum(-1)


class SimplE(modules.SimplEInteraction):
    """The paper's, in which a head's first half meets a tail's second. In PyKEEN's it meets the first."""

    def forward(self, h, r, t):
        return super().forward(h, r, t[::-1])


def as_complex(rows):
    return torch.complex(*rows.chunk(2, 1))


def layout(model, entities, relations, projections=None):
    """Its interaction, and the tables of entities and of relations as that takes them."""
    dim = entities.shape[1]
    if model.startswith("transe"):
        return modules.TransEInteraction(p=int(model[-1])), [entities], [relations]
    if model == "complex":
        return modules.ComplExInteraction(), [as_complex(entities)], [as_complex(relations)]
    if model == "rotate":
        return RotatE(), [as_complex(entities)], [torch.exp(1j * relations)]
    if model == "rescal":
        return modules.RESCALInteraction(), [entities], [relations.unflatten(1, (dim, dim))]
    if model == "simple":
        return SimplE(), entities.chunk(2, 1), relations.chunk(2, 1)
    if model == "transr":
        interaction = modules.TransRInteraction(p=1, power_norm=False, max_projection_norm=1e30)
        return interaction, [entities], [relations, projections.unflatten(1, (dim, -1))]
    return modules.DistMultInteraction(), [entities], [relations]


def embedding(table):
    made = Embedding(max_id=len(table), shape=table.shape[1:], dtype=table.dtype)
    made.initializer = lambda _: (torch.view_as_real(table) if table.is_complex() else table).flatten(1).clone()
    return made


def rank(job):
    known, results = [torch.from_numpy(triples(job, split)) for split in SPLITS], []
    for number, (name, reciprocal) in enumerate(job.models):
        weights = {key: torch.from_numpy(rows) for key, rows in np.load(job.scratch / f"{number}.npz").items()}
        interaction, entities, relations = layout(name, **weights)
        model = ERModel(
            triples_factory=CoreTriplesFactory.create(known[0], job.entities, job.relations, reciprocal),
            interaction=interaction,
            entity_representations=list(map(embedding, entities)),
            relation_representations=list(map(embedding, relations)),
            random_seed=0,
        )
        model.reset_parameters_()
        found = RankBasedEvaluator().evaluate(
            model, known[-1], batch_size=64, additional_filter_triples=known[:-1], use_tqdm=False
        )
        results.append(
            {
                side: {key: found.get_metric(f"{side}.realistic.{theirs}") for key, theirs in METRICS.items()}
                for side in ("head", "tail")
            }
        )
    return results


if __name__ == "__main__":
    main(rank)
