"""The executor `kge`, and the evaluation of its model."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from graphmill.models.kge.embeddings import Embeddings
from graphmill.models.kge.scores.base import ENTITIES, ScoreFunction
from graphmill.models.kge.scores.registry import built_in
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import CHECKPOINT, NAMES, RunFolder
from graphmill.settings.kge import KgeSettings, make_settings, model_name
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store.records import ALL, Records, join
from graphmill.store.tensors import Arrays, ArraySource, pieces
from graphmill.strategies.kge.choice import make_trainer
from graphmill.stream.config import Config
from graphmill.stream.config_file import Key
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.executors.learner import SETTINGS, TRAINED, Epochs, Learner
from graphmill.stream.executors.working_set import WorkingSet, table_names
from graphmill.stream.feeds.arrivals import HISTORY
from graphmill.stream.model import ModelState
from graphmill.support.errors import InputError
from graphmill.tasks.metrics import rank_metrics
from graphmill.tasks.triples import TripleQueries, sample
from graphmill.training.kge.defaults import slice_settings
from graphmill.training.kge.run_files import read_record, read_weights

_FEWEST_OTHERS, _FIRST_EPOCHS = 4096, 10
_REPLAY = 0  # A stream of draws


class KgeOptions(Struct):
    epochs: Epochs = 4
    first_epochs: Epochs | None = None
    replay: Annotated[float, Meta(ge=0, le=1e4)] = 0.5
    inertia: Annotated[float, Meta(ge=0, le=1)] = 0.99
    warm_start: str | None = None


class TrainKge(Learner):
    kind, own_options = "kge", KgeOptions
    shapes_the_model = ("model", "dim", "relation_dim", "reciprocal", "gamma")
    task_settings = (
        *shapes_the_model,
        *("init_scale", "loss", "margin", "temperature", "regularizer", "regularization", "regularize_negatives"),
        *("dropout", "use_weights", "negatives", "in_batch", "self_negatives", "typed_negatives"),
        *("batch_size", "chunk_size", "lr", "relation_lr", "deterministic"),
    )

    def __init__(self, config: Config, options: dict[str, Any], key: Key) -> None:
        super().__init__(config, options, key)
        self.options = self.convert(KgeOptions)
        self.given = {"deterministic": config.written.deterministic} | self.given
        try:
            if "model" in self.given:
                self.given["model"] = model_name(str(self.given["model"]))
        except InputError as error:
            raise self.fault(str(error), "model") from None
        if self.convert(KgeSettings, self.given).model == "custom":
            raise self.fault("a score of your own needs an executor of your own. Choose a built-in one.", "model")

    def start(self, context: Context) -> None:
        model, stored = context.model, self.claim(context, self.given)
        run = Path(context.config.locate(self.options.warm_start)) if self.options.warm_start and not stored else None
        if run:
            model.notes[SETTINGS] = read_record(RunFolder(run)).settings
            stored = self.claim(context, self.given)
        self._inherited = {name: stored[name] for name in self.shapes_the_model} if stored else {}
        settings = self._settings(context)
        if settings.model == "custom":
            raise self.fault(f"{run} has a score of its own, which a stream cannot train.", "warm_start")
        if run or not stored:
            model.notes[SETTINGS] = {name: getattr(settings, name) for name in self.shapes_the_model}
        self._inherited, score = model.notes[SETTINGS], built_in(settings)
        make_tables(model, score)
        if run:
            copy_run(run, score, model)

    def run(self, slice: Slice, context: Context) -> dict[str, float]:
        model, options, records = context.model, self.options, slice.records.select(edges=ALL)
        is_first = not model.state.get(TRAINED)
        first_epochs = options.epochs and max(options.epochs, _FIRST_EPOCHS)
        first_epochs = first_epochs if options.first_epochs is None else options.first_epochs
        if not (epochs := first_epochs if is_first else options.epochs):
            return {}
        admit_triples(context, records, _score(model))
        if slice.label == HISTORY and not is_first:  # The warm start has learned it.
            return {}
        settings = msgspec.structs.replace(self._settings(context), decay_epochs=epochs if is_first else 0)
        return learn_triples(self, context, records, settings, epochs, options)

    def _settings(self, context: Context) -> KgeSettings:
        entities = len(context.model.tables.get(ENTITIES, ()))
        try:
            return slice_settings(self._inherited | self.given, entities, context.history.edges)
        except InputError as error:
            raise self.fault(str(error).replace("--", "")) from None


def make_tables(model: ModelState, score: ScoreFunction, prefix: str = "") -> None:
    """A `prefix` sets apart the tables of one among several embeddings."""
    for name, width in score.widths().items():
        for own in table_names(score, name, prefix):
            model.table(own, width, scale=score.initial_scale(name), limited=name == ENTITIES)


def admit_triples(context: Context, records: Records, score: ScoreFunction, prefix: str = "") -> None:
    context.admit(prefix + ENTITIES)
    for own in (own for name in score.widths() if name != ENTITIES for own in table_names(score, name, prefix)):
        context.admit(own, records.relation_names.to_pylist())


def learn_triples(
    learner: Learner,
    context: Context,
    records: Records,
    settings: KgeSettings,
    epochs: float,
    options: KgeOptions,
    prefix: str = "",
) -> dict[str, float]:
    """With older ones, replayed."""
    count = round(options.replay * len(records.sources))
    records = join([records, context.history.sample("edges", count, context.key(_REPLAY), context.slice_start)])
    others = max(_FEWEST_OTHERS, len(records.ids))
    if (work := WorkingSet(context.model, records, others, context.seed, context.ranks, prefix)).graph is None:
        return {}
    score = built_in(msgspec.structs.replace(settings, seed=context.seed, evaluate=False))
    trainer = make_trainer(score, work.graph)
    # Adagrad's sums only grow, and a model that has seen much would stop following its data.
    accumulators = {name: options.inertia * sums for name, sums in work.read(score, "accumulators").items()}
    trainer.load(work.read(score, "rows"), accumulators)
    figures = learner.take_steps(trainer.steps, math.ceil(epochs * trainer.steps_per_epoch), context)
    rows, accumulators = (
        _on_every_rank(part, context.ranks) for part in (trainer.weights(), trainer.optimizer_state())
    )
    work.write(score, learner.finite(rows), accumulators)
    return figures


def rank_triples(
    records: Records, model: ModelState, team: Ranks, examples: int | None, candidates: int | None, seed: int
) -> dict[str, float]:
    """Raw ranks, in both directions. A triple with an id that has no row gets the middle one, as a guess would."""
    chosen = sample(len(records.sources), examples, seed, 0)
    records = join([records.select(edges=ALL if chosen is None else chosen)])
    work, score = WorkingSet(model, records, candidates, seed, Ranks()), _score(model)
    if not len(records.sources) or len(work.entities) < 2:
        return {}
    ranks = np.full((work.unknown, 2), (len(work.entities) + 1) / 2)
    if work.graph:
        triples = work.graph.train[team.local_slice(len(work.graph.train))]
        own = TripleQueries(work.graph, triples, False, None).ranks(Embeddings.of(score, work.read(score, "rows")))
        ranks = np.concatenate([ranks, *team.all_gather(own)])
    return rank_metrics(ranks) | {"unknown": work.unknown / len(ranks), "candidates": len(work.entities)}


def _score(model: ModelState) -> ScoreFunction:
    settings = make_settings(model.notes[SETTINGS])
    return built_in(settings)


def _on_every_rank(arrays: dict[str, ArraySource], ranks: Ranks) -> Arrays:
    whole = {name: a if isinstance(a, np.ndarray) else np.concatenate([*pieces(a)]) for name, a in arrays.items()}
    return ranks.broadcast_arrays(whole)


def copy_run(run: Path, score: ScoreFunction, model: ModelState, prefix: str = "") -> None:
    folder = RunFolder(run)
    weights, names = read_weights(folder), Vocabularies.read(run / NAMES)
    checkpoint = folder.read_checkpoint() if (run / CHECKPOINT).exists() else None
    accumulators = checkpoint.optimizer if checkpoint else {}
    for name in score.widths():
        ids, tables = (names.entities if name == ENTITIES else names.relations).text, table_names(score, name, prefix)
        for side, own in enumerate(tables):
            slots, rows = model.tables[own].admit(ids.to_pylist(), now=0), np.s_[side :: len(tables)]
            model.tables[own].write(slots, weights[name][rows], accumulators[name][rows] if accumulators else None)
    model.state[TRAINED] = True
