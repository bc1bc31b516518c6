"""The errors and the map of a run of `kge train`."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from graphmill.models.completion.completer import Completer
from graphmill.models.completion.rules import no_rules
from graphmill.prediction.kge.predictor import TriplePredictor
from graphmill.report import groups
from graphmill.report.experiment import (
    Array,
    EmbeddingMap,
    ErrorAnalysis,
    Experiment,
    Outcome,
    ReportOptions,
    sample_of,
)
from graphmill.report.projection import map_sample, project
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.completion import FREQUENCY
from graphmill.sources.triples import KnowledgeGraph, Triples
from graphmill.sources.vocabularies import Vocabularies
from graphmill.support.errors import InputError
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleQueries, unseen_sample
from graphmill.training.completion.splits import facts_of, filtered_ranks, interval

_MAX_PRODUCTS, _LEAST_TRIPLES = 1 << 40, 1000  # of the ranking: under a minute on two cores
_MAX_COUNTED = 20_000_000  # training triples, which the baseline indexes


def examine(experiment: Experiment, folder: RunFolder, record: RunRecord, options: ReportOptions) -> None:
    predictor = add_map(experiment, folder, options, options.score if record.settings["model"] == "custom" else None)
    with experiment.optional("The errors are"):
        split = split_of(graph := predictor.known.graph, options)
        affordable = max(_LEAST_TRIPLES, _MAX_PRODUCTS // (2 * predictor.decoder.entities.rows.size))
        triples, seen = unseen_sample(graph, split, affordable, options.seed)
        ranks = TripleQueries(graph, triples, True, None).ranks(predictor.decoder, show=True)
        experiment.errors = errors_of(graph, split, triples, seen, ranks)
        if experiment.outcome and experiment.outcome.split == split and len(graph.train) <= _MAX_COUNTED:
            experiment.outcome = _against_frequency(graph, split, triples, ranks)


def _against_frequency(graph: KnowledgeGraph, split: str, triples: Triples, ranks: Array) -> Outcome:
    """The baseline answers with the entities that most often stand at that end of the relation."""
    counted = Completer(facts_of(graph, None), no_rules(graph.relations))
    simple = {FREQUENCY: rank_metrics(filtered_ranks(counted, FREQUENCY, graph, triples))}
    return Outcome(split, "mrr", rank_metrics(ranks), interval((1 / ranks).mean(1)), {**simple})


def add_map(experiment: Experiment, folder: RunFolder, options: ReportOptions, score: str | None) -> TriplePredictor:
    predictor = TriplePredictor.of_run(folder.path, options.store, score)
    rows, names = predictor.decoder.entities.rows, predictor.names
    chosen = map_sample(len(rows), options.seed)
    ids = [*map(str, names.entities.take(chosen).to_pylist())]
    experiment.map = drawn = EmbeddingMap(sample_of(len(chosen), len(rows), "entities"), project(rows[chosen]), ids)
    if names.entity_types is not None:
        types = [*map(str, names.types.arrow.to_pylist()), "none"]
        drawn.coloured_by, drawn.groups = "type", [types[code] for code in names.entity_types[chosen]]
    else:
        with suppress(InputError):  # Roles need the store, which the map does not. The errors say that it is gone.
            drawn.coloured_by, drawn.groups = "commonest role", _roles(predictor, chosen)
    return predictor


def split_of(graph: KnowledgeGraph, options: ReportOptions) -> str:
    return options.split or ("valid" if "test" not in graph.held_out else "test")


def errors_of(graph: KnowledgeGraph, split: str, triples: Triples, seen: int, ranks: Array) -> ErrorAnalysis:
    """`ranks` are [triples, (tail, head)]."""
    whole, names = graph.split(split), Vocabularies.of(graph).relations.text
    degrees = sum(np.bincount(ends, minlength=graph.entities) for ends in (graph.train.heads, graph.train.tails))
    answers = np.asarray(degrees)[np.stack([triples.tails, triples.heads], 1)].ravel()

    def both_ways(some: Array) -> dict[str, float | None]:
        tail, head = (1 / ranks[some]).mean(0).tolist()
        return {**groups.of_ranks(ranks[some]), "tail mrr": tail, "head mrr": head}

    by = {
        "degree of the answer": groups.by_degree(answers, lambda some: groups.of_ranks(ranks.ravel()[some])),
        "relation": groups.by_name(triples.relations, lambda code: names[code].as_py(), both_ways),
    }
    note = "Ranks are filtered. Each triple asks for its tail and its head, which count apart by degree."
    note += f" They are a sample of {len(whole):,}." * (len(triples) + seen < len(whole))
    note += f" Left out are {seen:,} that training has seen." * bool(seen)
    return ErrorAnalysis(split, len(triples), by, note=note)


def _roles(predictor: TriplePredictor, chosen: Array) -> list[str]:
    """The relation and the end at which each of these entities stands most often."""
    names, kinds, found = predictor.names.relations.text, 2 * predictor.known.graph.relations, []
    place = np.full(predictor.known.graph.entities, -1, np.int32)
    place[chosen] = np.arange(len(chosen))
    for piece in predictor.known.graph.train.pieces():
        for side, ends in enumerate((piece.heads, piece.tails)):
            mine = place[ends] >= 0
            found.append(place[ends[mine]].astype(np.int64) * kinds + 2 * piece.relations[mine] + side)
    keys, counts = np.unique(np.concatenate(found), return_counts=True)
    roles = dict(divmod(key, kinds) for key in keys[np.argsort(counts, kind="stable")].tolist())  # The last stays.
    return [
        f"{('head', 'tail')[roles[at] % 2]} of {names[roles[at] // 2].as_py()}"
        if at in roles
        else "in no training triple"
        for at in range(len(chosen))
    ]
