"""A fitted network, asked about examples."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphmill.inference.base import InferenceOptions
from graphmill.inference.layerwise import room_for_layers
from graphmill.kernels.cpu.jit import Array
from graphmill.models.base import Model
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder
from graphmill.settings.gnn import END
from graphmill.sources.base import GraphSource, Sampling, SnapshotSource
from graphmill.sources.examples import ExampleRows, KnownLabels, Subject
from graphmill.sources.message_graph import Histories
from graphmill.sources.opening import source_of
from graphmill.sources.sharding import ALONE
from graphmill.sources.times import dated_types, end_of_time, period_of
from graphmill.store import Graph
from graphmill.store.times import time_columns
from graphmill.support.errors import InputError
from graphmill.support.progress import quietly
from graphmill.tasks.examples.base import ExampleQuery
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.examples.nodes import NodeExamples, node_messages
from graphmill.training.gnn.runs import as_trained, fit_to_source, read_gnn_record, restore_on_ranks


class Network:
    """On the run's store, or on another with the same tables. Any number of threads may ask it.

    Without times, the first question costs one inference. From the second on, every row's answer is kept.
    """

    def __init__(
        self,
        folder: Path,
        graph: Graph,
        subject: Subject,
        labels: KnownLabels | None,
        memory: int | None = None,
        ranks: Ranks = ALONE,
        histories: Histories | None = None,
    ) -> None:
        run = RunFolder(Path(folder))
        record = read_gnn_record(run)
        self._model = model = restore_on_ranks(record, run, graph, ranks)
        settings = model.settings
        if settings.temporal and (undated := set(model.spec.dated) - set(dated_types(graph))):
            raise InputError(
                f"{graph.name}: has no times for {', '.join(sorted(undated))}, by which {run.path} keeps the future "
                "out. Import it as that run's store was."
            )
        with quietly():
            self.graph = graph = as_trained(record, graph, run)
            source = replace(source_of(graph, ranks), sampling=Sampling.of(settings))
            self._examples: NodeExamples | EdgeExamples
            if subject.kind == "edge":
                self._examples = EdgeExamples(graph, subject.name, settings)
                source, self._count = (
                    replace(source, graph=self._examples.graph.with_histories(histories)),
                    len(self._examples.pairs),
                )
            else:
                if model.spec.head != "none":
                    source = replace(
                        source, graph=node_messages(graph, subject.name, settings).with_histories(histories)
                    )
                self._examples, self._count = NodeExamples(source, subject.name), graph.node_sets[subject.name].count
            # A copy of the store with a column changed has no digest, and its nodes are matched by their ids.
            fit_to_source(model, source, run, graph.digest == record.store.digest, with_labels=False)
        if isinstance(model, EncoderModel):
            model.read_labels(source.graph, labels)
        self._source: SnapshotSource = source
        self._options, self._memory = InferenceOptions(room_for_layers(graph, memory, 1)), memory
        self._lock, self._was_asked = threading.Lock(), False
        self._kept: Array | None = None

    @property
    def reading(self) -> tuple[EncoderModel, Graph]:
        assert isinstance(self._model, EncoderModel)
        return self._model, self._source.graph

    def logits(self, examples: ExampleRows) -> Array:
        """float32 [examples, outputs]"""
        outputs = self._model.spec.outputs
        if not len(examples):
            return np.zeros((0, outputs), np.float32)
        with self._lock:
            if self._model.settings.temporal:
                return self._computed(examples)
            self._check_sees_all(examples)
            if self._kept is None and self._was_asked and 16 * self._count * outputs < (self._memory or np.inf):
                self._kept = self._computed(ExampleRows(np.arange(self._count)))
            self._was_asked = True
            return self._computed(examples) if self._kept is None else self._kept[examples.rows]

    def new_edge_logits(self, sources: Array, targets: Array, features: Array | None, times: Array) -> Array:
        """Of a temporal network. `features` are in the encoding of its `graph`."""
        assert isinstance(self._examples, EdgeExamples) and isinstance(self._model, EncoderModel)
        seeds = self._examples.new_batches(sources, targets, features, times, self._source.sampling.batch_size)
        with self._lock:
            return self._model.sampled_logits(self._source, seeds, len(times))

    def _computed(self, examples: ExampleRows) -> Array:
        return example_logits(self._model, self._source, self._examples, examples, self._options)

    def _check_sees_all(self, examples: ExampleRows) -> None:
        is_timed = examples.times is not None and self._model.settings.as_of == END and time_columns(self.graph)
        if is_timed and np.min(np.asarray(examples.times)) < period_of(self.graph, None)[1]:
            raise InputError("this network was trained on labels that hold after all the data. Leave the time out.")


def example_logits(
    model: Model,
    source: GraphSource,
    subject: NodeExamples | EdgeExamples,
    examples: ExampleRows,
    options: InferenceOptions,
) -> Array:
    out = np.empty((len(examples), model.spec.outputs), np.float32)
    folds = model.by_fold(examples.rows) if isinstance(model, EncoderModel) else [(np.arange(len(examples)), model)]
    for positions, one in folds:
        some = examples.take(positions)
        if isinstance(one, EncoderModel) and one.settings.temporal:
            times = np.full(len(some), end_of_time(source.graph)) if some.times is None else some.times
            seeds = subject.batches(some.rows, source.sampling.batch_size, times=times)
            out[positions] = one.sampled_logits(source, seeds, len(some))
        else:
            out[positions] = one.predict(source, ExampleQuery(subject, {"": some.rows}, lambda rows, _: rows), options)[
                ""
            ]
    return out
