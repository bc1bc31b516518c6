"""What a stream's executor of the user's own publishes: tables of embeddings, and nothing that predicts."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from graphmill.prediction.base import Predictor
from graphmill.prediction.id_tables import IdTable
from graphmill.support.errors import InputError


class TablesOnly(Predictor):
    summary = "tables of embeddings"

    def __init__(self, version: int, tables: Mapping[str, IdTable]) -> None:
        self._version, self._tables = version, tables

    @property
    def version(self) -> int:
        return self._version

    @property
    def tables(self) -> Mapping[str, IdTable]:
        return self._tables

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        raise InputError(f"version {self._version} has only {self.summary}. Ask for those.")
