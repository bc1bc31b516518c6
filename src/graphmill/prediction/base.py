"""`Predictor`: a run or a published version, asked by id. The command line, Python and the server all call it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import xxhash

from graphmill.kernels.cpu.jit import Array
from graphmill.prediction.id_tables import IdTable
from graphmill.store.arrays import gather_mapped
from graphmill.support.errors import InputError, suggest


class Predictor(ABC):
    """It never changes, so any number of threads may ask at once."""

    @property
    @abstractmethod
    def version(self) -> int | str:
        """A published version's number, or a run's `run_version`."""

    def lacks_embeddings(self, *models: str) -> str:
        """What to say where a search has tried none of the `models` that give any."""
        if isinstance(self.version, int):
            return f"has no embeddings. Give its executor `model: [{', '.join(models)}]`, and the next refit adds them."
        tried = "no embeddings" if "embeddings" in models else "no network, and so has no embeddings"
        return f"has tried {tried}. Train with --model {' '.join(models)}."

    @property
    @abstractmethod
    def summary(self) -> str:
        """What model it is, in a few words."""

    @property
    @abstractmethod
    def tables(self) -> Mapping[str, IdTable]:
        """By type. Ids belong to the first, unless a call names another."""

    @abstractmethod
    def predictions(self, ids: Iterable[object]) -> pa.Table:
        """A row for each id, with `id`, `prediction` and, but for a regression, `score`."""

    def embeddings(self, ids: Iterable[object], type: str | None = None) -> Array:
        """float32 [ids, width]"""
        table = self.table(type)
        numbers = table.numbers(ids)  # First, since a table that is computed on demand grows by it.
        return gather_mapped(table.rows, numbers)

    def table(self, type: str | None = None) -> IdTable:
        if type is None:
            return next(iter(self.tables.values()))
        if type not in self.tables:
            raise InputError(f"the model has no type {type[:80]!r}. {suggest(type[:80], self.tables)}")
        return self.tables[type]


def run_version(weights: Mapping[str, Array], store_digest: str = "") -> str:
    """A digest of all that decides the answers, so that servers of the same model agree on it."""
    digest = xxhash.xxh3_64(store_digest.encode())
    for name, array in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
