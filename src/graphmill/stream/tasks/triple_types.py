"""The types of a stream's entities. They are a table of its model, so a delta has those of the new entities."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from graphmill.ingest.triples.entity_types import USUAL_PREFIX, has_usual_prefixes, listed_types, open_types
from graphmill.ingest.workspace import Workspace
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.keyed_columns import Ids
from graphmill.store import ENTITY_TYPE, NODE, Categories, Graph, Text, open_store
from graphmill.store.row_columns import texts_of
from graphmill.stream.config import EARLIER, Config
from graphmill.stream.executors.base import Context, Slice
from graphmill.stream.feeds.arrivals import HISTORY
from graphmill.stream.feeds.meanings import spell_ids
from graphmill.stream.feeds.remote import Location
from graphmill.stream.feeds.wording import in_config_words
from graphmill.stream.model import ModelState
from graphmill.stream.subscriber import PublishedModel

TYPES = "entity_types"  # a table of their numbers; and in the notes, their names

_PREFIX = "type_prefix"  # in the state: what the first entities showed it to be


def note_types(slice: Slice, context: Context) -> None:
    """Of the slice's entities. Each keeps the first that it is given."""
    model, config, ids = context.model, context.config, slice.ids
    if not len(ids):
        return
    is_store = slice.label == HISTORY and config.data.history != EARLIER
    stored = _of_store(open_store(config.locate(str(config.data.history))), slice) if is_store else {}
    if _PREFIX not in model.state:
        agrees = not is_store or all(stored.get(name) == name.partition(USUAL_PREFIX)[0] for name in ids)
        model.state[_PREFIX] = USUAL_PREFIX if agrees and has_usual_prefixes(slice.records.ids) else ""
    if TYPES not in context.history.derived:
        context.history.derived[TYPES] = _of_file(config, slice) if config.data.types else {}
    listed, prefix = context.history.derived[TYPES], config.data.type_prefix
    prefix = prefix if prefix is not None else "" if config.data.types else model.state[_PREFIX]
    found = {
        name: kind
        for name in (ids[types_of(model, ids) < 0] if stored or listed or prefix else ())
        if (kind := listed.get(name) or stored.get(name) or (prefix and prefix in name and name.partition(prefix)[0]))
    }
    if found:
        names, table = model.notes.setdefault(TYPES, []), model.table(TYPES, 1, limited=False)
        names += sorted(set(found.values()) - set(names))
        numbers = {name: at for at, name in enumerate(names)}
        table.write(table.admit(list(found), now=0), np.array([[numbers[kind]] for kind in found.values()], np.float32))


def types_of(model: ModelState | PublishedModel, ids: Ids) -> Array:
    """-1 is none."""
    if TYPES not in model.notes:
        return np.full(len(ids), -1, np.int32)
    return np.where(model.find(TYPES, ids) < 0, -1, model.lookup(TYPES, ids)[:, 0]).astype(np.int32)


def with_types(graph: Graph, model: ModelState | PublishedModel) -> Graph:
    if TYPES not in model.notes:
        return graph
    types = Categories(types_of(model, texts_of(graph.ids).to_pylist()), Text.of(model.notes[TYPES]))
    return replace(graph, node_sets={NODE: replace(graph.nodes, columns={ENTITY_TYPE: types})})


def _of_store(graph: Graph, slice: Slice) -> dict[str, str]:
    if not isinstance(types := graph.columns.get(ENTITY_TYPE), Categories) or types.codes.ndim != 1:
        return {}
    typed = np.flatnonzero(types.codes >= 0)
    return _by_id(texts_of(graph.ids).take(typed), texts_of(types.names).take(types.codes[typed]), slice)


@in_config_words()
def _of_file(config: Config, slice: Slice) -> dict[str, str]:
    with Location(config.locate(str(config.data.types)), config.data.storage_options).local([""]) as [path]:
        return _by_id(*listed_types(open_types(Path(path), config.data.options(), Workspace())), slice)


def _by_id(ids: pa.Array, types: pa.Array, slice: Slice) -> dict[str, str]:
    """With ids spelled as the stream's are. Of several types, the first."""
    ids = spell_ids(slice.reading, [ids])[1][0] if slice.reading else ids
    return dict(zip(ids.to_pylist()[::-1], types.to_pylist()[::-1], strict=True))
