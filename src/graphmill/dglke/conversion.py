"""From a model that DGL-KE saved, and its data, to a store and a run that `graphmill kge` opens."""

from pathlib import Path
from typing import Any

import msgspec

from graphmill.dglke.data import DataFiles
from graphmill.dglke.saved import SavedModel
from graphmill.runtime.run_folder import NAMES, RunFolder, RunRecord
from graphmill.sources.vocabularies import Vocabularies
from graphmill.store import open_store
from graphmill.training.kge.run_files import TASK

STORE = "store"


def to_run(saved: SavedModel, data: DataFiles, out: Path, force: bool) -> dict[str, Any]:
    """The store goes inside the run. The run has no optimiser state, so it can give a warm start but not resume."""
    folder, store = RunFolder(out), out / STORE
    folder.check_free(force)
    with data.opened() as graph:
        saved.check_fits(graph, data.is_raw)
        with folder.writing():
            new = folder.start_replacement()
            try:
                Vocabularies.of(graph).write(new.path / NAMES)
                new.write_model({name: table.rows for name, table in saved.embeddings.tables.items()})
                graph.graph.save(store, force=force)  # Last of the large files, since the old run needs its own.
                settings = msgspec.structs.replace(saved.embeddings.model.settings, loss="logistic")
                model = {"entities": graph.entities, "relations": graph.relations, "score": None, "warm_start": None}
                used = folder.describe_store(open_store(store))
                new.write_record(RunRecord(TASK, used, msgspec.to_builtins(settings), model, "finished"))
                folder.accept_replacement()
            finally:
                folder.discard_replacement()
    return {"run": str(out), "store": str(store), "entities": graph.entities, "relations": graph.relations}
