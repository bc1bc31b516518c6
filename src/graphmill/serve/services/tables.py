"""The tables that an executor of the user's own publishes."""

from __future__ import annotations

from typing import Any

from graphmill.prediction.id_tables import PublishedTable
from graphmill.serve.services.base import Service, Setup
from graphmill.sources.segment_reader import SegmentReader
from graphmill.stream.subscriber import PublishedModel


def of_stream(model: PublishedModel, history: SegmentReader, setup: Setup) -> TableService | None:
    tables = [PublishedTable(name, model, name) for name in model.tables if len(model.rows(name))]
    return TableService(model.version, "tables of embeddings", tables, setup) if tables else None


class TableService(Service):
    def examples(self) -> dict[str, list[dict[str, Any]]]:
        return dict.fromkeys(("embed", "similar"), [{"ids": [self.catalogue(None).example]}])  # noqa: RUF024
