"""A recommender on held-out links: its own, or those of a newer store that it has not learned from."""

import time
from typing import Any

from graphmill.models.recommender import Recommender
from graphmill.prediction.learned import later_links, own_graph
from graphmill.prediction.links.predictor import LinkPredictor
from graphmill.store import Graph
from graphmill.support.errors import InputError, suggest
from graphmill.tasks.examples.link_snapshots import snapshot_of
from graphmill.tasks.examples.links import LinkExamples
from graphmill.training.links.planning import seen_nodes
from graphmill.training.links.scoring import HeldOutQueries, evaluation_of, score_test


def held_out(predictor: LinkPredictor, split: str) -> tuple[HeldOutQueries, Recommender, Graph]:
    """The split's sources as the run's test asks them, the model, and what it knows then."""
    graph, search, settings = predictor.graph, predictor.search, predictor.search.settings
    own = (
        graph
        if predictor.is_own_store
        else predictor.with_links(own_graph(predictor.folder, predictor.record, graph, predictor.ranks))
    )
    links = LinkExamples.split(own, search.plan.link.name, settings)
    links = links if predictor.is_own_store else later_links(graph, links, settings)
    if split not in (names := [name for name, pairs in links.held_out.items() if pairs.total()]):
        raise InputError(f"{graph.name}: has no held-out links in a split {split!r}. {suggest(split, names)}")
    known = snapshot_of(links, split).known
    evaluation = evaluation_of(links, split, settings, search.sizes, known)
    index = predictor.count(known, seen_nodes(links, search.plan.link.end))
    model = predictor.folder.recommender_on(search, graph, known, predictor.ranks)
    return HeldOutQueries(evaluation, index), model, known


def evaluate(predictor: LinkPredictor) -> dict[str, Any]:
    """The keys that differ from those of its training."""
    started = time.monotonic()
    asked, model, known = held_out(predictor, "test")
    results = score_test(asked, model, known, predictor.search.metric)
    return results | {"examples": {"test": asked.evaluation.count}, "eval_seconds": time.monotonic() - started}
