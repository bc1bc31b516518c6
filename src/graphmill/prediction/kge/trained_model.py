"""`gm.kge.load`: the predictor of triples, with the arguments that Python users give."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from graphmill.kernels.cpu.jit import Array
from graphmill.models.kge.scores.registry import CustomScore
from graphmill.prediction.kge.predictor import BLANK, TriplePredictor
from graphmill.prediction.opening import open_predictor, refuse_flags
from graphmill.runtime.hardware import HardwareRequest
from graphmill.settings.keywords import plain_value
from graphmill.sources.vocabularies import Vocabulary
from graphmill.stream.ledger import is_stream
from graphmill.support.errors import InputError
from graphmill.support.spreadsheets import Escaper
from graphmill.tasks.triple_evaluation import EvalOptions
from graphmill.training.kge.evaluation import evaluate_on

if TYPE_CHECKING:
    import pyarrow as pa


def load(
    run: str | Path, *, store: str | Path | None = None, score: CustomScore = None, version: int | None = None
) -> TrainedModel:
    """A run's best model, whose tables are mapped and not read into memory; or the latest in a stream's folder.

    Args:
        store: Where the run's store is, if it has moved. Only `evaluate` and `exclude_known` need it.
        score: The function that the run was trained with, if it was one of your own.
        version: Of a stream, that one.
    """
    return TrainedModel(open_triples(Path(run), None if store is None else Path(store), score, version))


def open_triples(path: Path, store: Path | None, score: CustomScore, version: int | None = None) -> TriplePredictor:
    if not is_stream(path):
        refuse_flags(path, "no stream's folder", version=version)
        return TriplePredictor.of_run(path, store, score)  # It refuses a run of `gnn train` before torch is loaded.
    if not isinstance(predictor := open_predictor(path, store=store, score=score, version=version), TriplePredictor):
        raise InputError(f"{path}: its stream trains no knowledge-graph embeddings. Try `gnn predict` or `serve`.")
    return predictor


class TrainedModel:
    """Get one from `load`. Wherever a name is taken, so is a list of names."""

    def __init__(self, predictor: TriplePredictor) -> None:
        self._predictor, self._embeddings, self._names = predictor, predictor.decoder, predictor.names

    @property
    def entities(self) -> list[Any]:
        """Their names, in the order of the rows."""
        return list(self._names.entities.arrow.to_pylist())

    @property
    def relations(self) -> list[Any]:
        """Their names, in the order of the rows."""
        return list(self._names.relations.arrow.to_pylist())

    @property
    def entity_embeddings(self) -> Array:
        """[entities, dim], read-only."""
        return self._embeddings.entities.rows

    @property
    def relation_embeddings(self) -> Array:
        """A row for each relation. With reciprocal relations, the one that asks for tails."""
        return self._predictor.relation_rows

    def evaluate(
        self,
        split: str = "test",
        *,
        filtered: bool = True,
        triples: int | None = None,
        candidates: int | None = None,
        same_type: bool = False,
        by_relation: bool = False,
        seed: int = 0,
        mode: str | None = None,
    ) -> dict[str, Any]:
        """What `graphmill kge eval --json` prints. `triples` and `candidates` are the sizes of samples."""
        options = EvalOptions(
            split, filtered, plain_value(triples), plain_value(candidates), same_type, by_relation, seed
        )
        tested = self._predictor.before_refit() if self._predictor.before_refit else self._predictor
        return evaluate_on(HardwareRequest(mode), tested.decoder, tested.known.graph, options)

    def score(self, head: Any, relation: Any, tail: Any) -> Array:
        """The score of each triple; higher is likelier, and it is no probability.

        With reciprocal relations, it is the score when the tail is asked for.
        """
        if head is None or relation is None or tail is None:
            raise InputError("a score needs a head, a relation and a tail. To find one of them, use predict.")
        return self._predictor.scores(self._queries(head, relation, tail))

    def predict(
        self,
        head: Any = None,
        relation: Any = None,
        tail: Any = None,
        *,
        k: int = 10,
        exclude_known: bool = False,
        candidates: Iterable[Any] | None = None,
        candidate_type: Any = None,
    ) -> pa.Table:
        """The `k` best values for the part that is left out, as rows of query, rank, head, relation, tail and score.

        Args:
            exclude_known: Leave out what the store has in any split.
            candidates: The names that may be answers.
            candidate_type: The type, or types, of the entities that may be.
        """
        if [head is None, relation is None, tail is None].count(True) != 1:
            raise InputError("a query gives two of the head, the relation and the tail, and asks for the third.")
        among = self._among(
            self._names.relations if relation is None else self._names.entities, candidates, candidate_type
        )
        return self._predictor.complete(self._queries(head, relation, tail), k, exclude_known, among)

    def similar(
        self,
        entity: Any = None,
        *,
        relation: Any = None,
        k: int = 10,
        similarity: str = "cosine",
        candidates: Iterable[Any] | None = None,
        candidate_type: Any = None,
    ) -> pa.Table:
        """The `k` other entities, or relations, that are most alike, as rows of query, rank, id, similar and score.

        Args:
            similarity: cosine, dot, l2, l1 (distances, negated) or jaccard.
        """
        if (entity is None) == (relation is None):
            raise InputError("give an entity or a relation to compare the others with, and not both.")
        names = self._names.relations if entity is None else self._names.entities
        rows = names.numbers(listed(relation if entity is None else entity))
        return self._predictor.similar(names, rows, k, similarity, self._among(names, candidates, candidate_type))

    def export(
        self, out: str | Path, *, format: str | None = None, force: bool = False, verbatim: bool = False
    ) -> list[Path]:
        """Write the embeddings into a folder, as "npy" with id maps or as "parquet". Returns the files.

        In the maps, a name that a spreadsheet would run gets an apostrophe, unless `verbatim`.
        """
        from graphmill.prediction.kge.export import export

        return export(self._embeddings, self._names, Path(out), format, force, Escaper(verbatim))

    def _queries(self, *parts: Any) -> Array:
        return numbered(parts, self._predictor.part_names)

    def _among(self, names: Vocabulary, candidates: Iterable[Any] | None, kinds: Any) -> Array | None:
        numbers = None if candidates is None else names.numbers(listed(candidates))
        return self._predictor.among(names, numbers, None if kinds is None else listed(kinds))


def numbered(parts: Sequence[Any], vocabularies: Sequence[Vocabulary]) -> Array:
    """[queries, 3], of a head, a relation and a tail that are each a name, a list of them, or None."""
    columns = [
        [BLANK] if part is None else names.numbers(listed(part))
        for part, names in zip(parts, vocabularies, strict=True)
    ]
    if len({len(column) for column in columns} - {1}) > 1:
        raise InputError(f"lists of {' and '.join(str(len(c)) for c in columns if len(c) != 1)} names do not pair up.")
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.int64)


def listed(names: Any) -> list[Any]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        return [names]
    return list(names.to_pylist() if hasattr(names, "to_pylist") else names)
