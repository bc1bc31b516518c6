"""A stream over a long life: rotated logs, folders put back from a copy, a gate that stays shut, many rollbacks."""

import json
import shutil

import numpy as np
import pytest

import graphmill as gm
from graphmill.strategies.kge.trainer import KgeTrainer
from graphmill.stream import publisher
from graphmill.stream.appending import Compactor
from graphmill.stream.config import load_config
from graphmill.stream.feeds.arrivals import Arrival
from graphmill.stream.feeds.folders import FolderFeed
from graphmill.stream.feeds.reading import SliceReader
from graphmill.stream.feeds.remote import Location
from graphmill.stream.ledger import Cursor, read_ledger
from graphmill.support import documents
from tests.streams import configure, day, latest, published, put, put_days, triples


@gm.stream.register("counting")
class Counting(gm.stream.Executor):
    """Adds 1 to the row of each id. `leaves` are set in the model besides."""

    leaves = {}  # noqa: RUF012

    def start(self, context):
        context.model.table("counts", 1, scale=0)

    def run(self, slice, context):
        context.admit("counts")
        table = context.model.tables["counts"]
        table.write(slots := table.find(slice.ids), table.gather(slots) + 1)
        for part, value in self.leaves.items():
            getattr(context.model, part)["left"] = value
        return {"edges": len(slice.edges)}


def count(folder, last, **keys):
    return gm.stream.run(configure(folder, None, ["counting"], **keys), until=day(last))


def test_a_log_that_is_rotated_doubles_no_slice(tmp_path):
    put_days(tmp_path, 4)
    count(tmp_path, 2)
    (log := tmp_path / "published/log.jsonl").rename(tmp_path / "old.jsonl")
    for last in 2, 2, 3:
        labels = [day(number) for number in range(2, last + 1)]
        assert [entry["label"] for entry in count(tmp_path, last)["slices"]] == labels
        assert [json.loads(line)["label"] for line in log.read_text().splitlines()] == labels


def test_a_subscriber_notices_that_the_folder_was_put_back_from_a_copy(tmp_path):
    put_days(tmp_path, 2)
    count(tmp_path, 0)
    shutil.copytree(out := tmp_path / "published", tmp_path / "copy")
    count(tmp_path, 1)
    subscriber = gm.stream.Subscriber(out)
    shutil.rmtree(out)
    (tmp_path / "copy").rename(out)
    put(tmp_path, day(1), triples(1, drift=9))
    count(tmp_path, 1)
    assert subscriber.refresh() and published(subscriber.model) == latest(out)


def test_ids_that_came_and_went_behind_a_shut_gate_are_not_kept(tmp_path):
    for number in range(8):
        put(tmp_path, day(number), triples(number, 120 if number in (0, 7) else 100, drift=6))
    keys = {"embedding": {"max_age": 1}, "gate": {"metric": "edges", "limit": 110}}
    count(tmp_path, 3, **keys)
    versions = count(tmp_path, 7, **keys)["versions"]
    assert [version["label"] for version in versions] == [None, day(0), day(7)]
    assert versions[2]["delta"]["bytes"] < 2 * versions[1]["delta"]["bytes"]
    assert set(latest(tmp_path / "published")[0]["counts"]) == {
        name for row in triples(7, drift=6) for name in row[::2]
    }


def test_rollbacks_do_not_push_out_the_versions_that_are_kept(tmp_path):
    put_days(tmp_path, 5)
    for last, restored in (2, 2), (3, 1), (4, 3):
        count(tmp_path, last, publish={"keep_bases": 1, "base_every": 100_000})
        assert gm.stream.rollback(tmp_path / "published", version=restored)["restores"] == restored


def test_the_store_stays_readable_if_its_manifest_cannot_follow_a_merge(tmp_path, monkeypatch):
    put_days(tmp_path, 6)
    show, apply = publisher.show_to_readers, Compactor.apply

    def show_unless_merged(store, appended):
        if len(appended.files) < read_ledger(store.parent).totals.get("slices", 0):
            raise gm.InputError("No space left on device")
        show(store, appended)

    with monkeypatch.context() as patch, pytest.raises(gm.InputError, match="No space"):
        patch.setattr(publisher, "show_to_readers", show_unless_merged)
        patch.setattr(Compactor, "apply", lambda *arguments, **_: apply(*arguments, wait=True))
        count(tmp_path, 5)
    assert gm.open(store := tmp_path / "published/store").num_edges == 4 * 120
    assert count(tmp_path, 5)["segments"] + 1 == len(list(store.iterdir()))


def test_a_file_that_grew_while_the_trainer_caught_up_is_not_taken_as_settled(tmp_path):
    put(tmp_path, "", triples(0), f"{day(0)}.tsv")
    put(tmp_path, "", triples(1), f"{day(1)}.tsv")
    config = load_config(configure(tmp_path, {"settle": 0.3}))
    items = FolderFeed(config, Location(str(tmp_path / "slices"), {}), SliceReader(config.data)).arrivals(
        Cursor(), None
    )
    next(item for item in items if isinstance(item, Arrival))
    path = put(tmp_path, "", triples(1, 130), f"{day(1)}.tsv")
    second = next(item for item in items if isinstance(item, Arrival))
    assert second.cursor.taken[second.index] == {path.name: path.stat().st_size}


def test_a_listing_has_times_in_seconds_and_parts_in_order(monkeypatch):
    """WebHDFS gives milliseconds."""
    location = Location("memory://slices", {})
    listed = [
        {"name": f"/slices/part.{n}", "type": "file", "size": 1, "modificationTime": 1_700_000_000_500} for n in (10, 2)
    ]
    monkeypatch.setattr(location._system, "ls", lambda path, detail: listed)
    assert [(one.name, one.modified) for one in location.list("")] == [
        ("part.2", 1.7e9 + 0.5),
        ("part.10", 1.7e9 + 0.5),
    ]


def test_a_manifest_that_could_not_be_read_again_is_not_written(tmp_path, monkeypatch):
    put_days(tmp_path, 3)
    count(tmp_path, 0)
    monkeypatch.setattr(documents, "MAX_BYTES", (tmp_path / "published/stream.json").stat().st_size + 50)
    with pytest.raises(gm.InputError, match=r"lower `data\.late`"):
        count(tmp_path, 2)
    assert gm.stream.Subscriber(tmp_path / "published").model.label == day(0)


@pytest.mark.parametrize(("part", "value"), [("notes", np.float32(1)), ("state", object()), ("weights", [1.0])])
def test_what_cannot_be_saved_is_refused_with_the_executors_place(tmp_path, monkeypatch, part, value):
    put_days(tmp_path, 1)
    monkeypatch.setattr(Counting, "leaves", {part: value})
    with pytest.raises(gm.InputError, match=rf"config\.yaml.*model\.{part}"):
        count(tmp_path, 0)


def test_weights_that_the_last_step_spoiled_are_not_published(tmp_path, monkeypatch):
    put_days(tmp_path, 1)
    weights = KgeTrainer.weights
    monkeypatch.setattr(
        KgeTrainer, "weights", lambda task: {name: rows * np.nan for name, rows in weights(task).items()}
    )
    with pytest.raises(gm.InputError, match="a weight is no longer finite"):
        gm.stream.run(configure(tmp_path), until=day(0))
    assert gm.stream.Subscriber(tmp_path / "published").model.version == 0
