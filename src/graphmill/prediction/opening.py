"""From a path to its `Predictor`. Each kind is loaded on demand, since a knowledge graph's does without torch."""

from pathlib import Path

from graphmill.prediction.base import Predictor
from graphmill.sources.segment_reader import SegmentReader
from graphmill.stream.ledger import STORE, read_ledger
from graphmill.stream.subscriber import Subscriber
from graphmill.support.errors import InputError


def open_predictor(path: Path) -> Predictor:
    from graphmill.prediction.gnn.published import PublishedPredictor

    ledger, segments = read_ledger(path), SegmentReader(path / STORE)
    segments.show(ledger.published_store)
    model = Subscriber(path, version=ledger.versions[-1].number).model
    if not (
        found := PublishedPredictor.of_version(
            model, segments, ledger.cursor.features.encoding if ledger.cursor.features else None
        )
    ):
        raise InputError("no model")
    return found
