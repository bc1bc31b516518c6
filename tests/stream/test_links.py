"""A recommender as a stream."""

import shutil

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.features.tables import Tables
from graphmill.models.correction import Correction
from graphmill.retrieval.content import read_content
from graphmill.retrieval.index import LinkIndex
from graphmill.runtime.keyed import AdmissionPolicy
from graphmill.sources.segment_rows import SegmentRows
from graphmill.store.row_columns import texts_of
from graphmill.stream.model import ModelState
from graphmill.stream.tasks.base import StreamTask
from graphmill.stream.versions import OpenVersion
from graphmill.tasks.examples.link_snapshots import all_links
from tests.serving import eventually, listed, serving
from tests.stream.test_databases import write_schema
from tests.streams import configure, day, latest, published
from tests.streams_of_tables import LINKS, mean, payments, put_payments, put_table, run

COLUMNS = ["user", "shop", "time"]
DATA = {"kind": "edges", "two_sided": True}


@pytest.fixture(scope="module")
def _streamed(tmp_path_factory):
    """Six days, and two small ones, after which nothing is counted again."""
    put_payments(folder := tmp_path_factory.mktemp("links"), 6, COLUMNS)
    for number in 6, 7:
        put_table(folder, number, payments(number + 20)[COLUMNS][:20].assign(time=payments(number).time[:20]))
    return folder, run(folder, 7, DATA, LINKS)


@pytest.fixture
def streamed(_streamed, tmp_path):
    shutil.copytree(_streamed[0], tmp_path, dirs_exist_ok=True)
    return _streamed[1]


def test_each_slice_is_scored_on_the_lists_that_the_version_before_it_wrote(streamed, tmp_path):
    assert mean(streamed, "mrr") > 2 * mean(streamed, "most_popular_mrr")
    assert {"recently_popular_mrr", "item_neighbors_mrr", "most_recent_mrr", "auc"} <= streamed[5]["metrics"].keys()
    for number in 5, 7:
        rows = pd.read_csv(tmp_path / "slices" / day(number) / "part.csv", dtype=str)
        wanted = rows.groupby("user").shop.agg(set)
        top = gm.predict(tmp_path / "published", ids=wanted.index, version=number).to_pandas()
        lists = top.groupby("id").prediction.agg(set)
        recall = np.mean([len(wanted[user] & lists[user]) / len(wanted[user]) for user in wanted.index])
        assert recall == pytest.approx(streamed[number]["metrics"]["recall@10"])


def test_later_links_extend_the_counts_as_a_new_count_would(streamed, tmp_path):
    version = OpenVersion.read(tmp_path / "published")
    task = StreamTask.of(version.model, version.segments())
    (links, ids), plan = task.numbering(), task.found.plan
    assert len(links) == 40
    graph = SegmentRows.of(task.history).graph(first_ids=ids)
    assert texts_of(graph.node_sets["user"].ids).equals(ids["user"])
    content = read_content(Tables(graph), plan, np.arange(len(ids["shop"])))
    anew, extended = LinkIndex.build(all_links(graph, plan.link.name, plan.order), plan, content), task.recommender()[1]
    users = np.arange(len(ids["user"]))
    for found, wanted in zip(*(one.histories(plan.link, users) for one in (extended, anew)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
    for name in anew.statistics.keys() - {"sources' degree", "share of latest", "since first"}:
        np.testing.assert_allclose(extended.statistics[name], anew.statistics[name], rtol=1e-4, atol=1e-6, err_msg=name)
    np.testing.assert_allclose(extended.popularity, anew.popularity, rtol=1e-4)
    assert 5 * streamed[7]["delta_bytes"] < streamed[5]["delta_bytes"]


def test_a_base_with_its_deltas_is_the_trainers_model_and_later_slices_change_no_version(streamed, tmp_path):
    version, model = OpenVersion.read(tmp_path / "published"), ModelState(AdmissionPolicy(), 0)
    model.restore(version.folder, version.ledger.checkpoints, version.entry.checkpoint)
    arrays = model.fitted | model.weights
    assert published(version.model)[1] == {name: (one.shape, one.tobytes()) for name, one in arrays.items()}
    assert version.model.weights["correction/weights"].any()
    run(tmp_path, 3, DATA, LINKS, out="shorter")
    assert latest(tmp_path / "shorter") == latest(tmp_path / "published", 4)
    assert gm.predict(tmp_path / "shorter") == gm.predict(tmp_path / "published", version=4)


def test_every_command_takes_the_folder_and_the_server_follows_it(streamed, tmp_path, cli):
    out = tmp_path / "published"
    assert cli("eval", out, "--version", 6, "--json").json["examples"]["test"] in range(30, 41)
    assert "Give an earlier --version" in cli("eval", out).error
    path = put_table(tmp_path / "apart", 9, payments(9)[COLUMNS])
    assert gm.evaluate(out, examples=path)["test_recall@10"] > 0.7
    assert gm.explain(out, 3)["recommendations"][0]["prediction"] == gm.predict(out, ids=[3])["prediction"][0].as_py()
    assert cli("report", out, "--out", tmp_path / "report.html").status == 0
    assert "does not apply" in cli("predict", out, "--split", "test", "--out", tmp_path / "x.csv").error
    with serving(out) as client:
        ids, scores = listed(client.ask("links", ids=[3], k=5)["results"][0])
        written = gm.predict(out, ids=[3], top_k=5)
        assert (ids, scores) == (written["prediction"].to_pylist(), pytest.approx(written["score"].to_pylist()))
        assert client.ask("links", ids=["newcomer"])["unknown"] == ["newcomer"]
        assert client.ask("predict", edges=[{"source": 3, "target": 24}])["predictions"][0]["prediction"]
        assert client.ask("explain", ids=[3])["explanations"]
        assert "`model: [trees, sage]`" in client.refusal("embed", ids=[3])
        put_table(tmp_path, 8, pd.DataFrame({"user": "newcomer", "shop": [8, 9, 10], "time": payments(8).time[:3]}))
        run(tmp_path, 8, DATA, LINKS)
        answer = eventually(lambda: (found := client.ask("links", ids=["newcomer"], k=5))["version"] == 9 and found)
        assert not answer.get("unknown") and {int(one) // 8 for one in listed(answer["results"][0])[0]} == {1}


def test_links_without_times_are_in_the_order_of_their_slices(tmp_path):
    random = np.random.default_rng(0)
    items = random.integers(150, size=300)
    for number in range(7):  # Each user goes on by one, two or three items. To know that is an MRR of 0.61.
        items = (items + random.integers(1, 4, 300)) % 150
        put_table(tmp_path, number, pd.DataFrame({"user": range(300), "item": items}))
    assert mean(run(tmp_path, 6, DATA, LINKS)[5:], "mrr") > 0.5


@pytest.mark.parametrize("count", [3, 150])  # The counts are extended, or counted anew.
def test_links_that_are_sent_again_are_neither_scored_nor_counted_again(streamed, tmp_path, count):
    shutil.copytree(tmp_path / "published", tmp_path / "once")
    put_table(tmp_path, 8, payments(8)[COLUMNS][:count])
    once = run(tmp_path, 8, DATA, executor := LINKS | {"refit_every": "never"}, out="once")[-1]["metrics"]
    put_table(tmp_path, 8, pd.concat([payments(5)[:count], payments(8)[:count]])[COLUMNS])
    assert run(tmp_path, 8, DATA, executor)[-1]["metrics"] == once
    assert gm.predict(tmp_path / "published") == gm.predict(tmp_path / "once")


@pytest.mark.parametrize("of_database", [False, True])
def test_earlier_links_with_the_same_id_or_that_a_row_refers_to_are_not_new(tmp_path, of_database):
    data, executor = {"start": day(2), "history": "earlier"}, LINKS | {"refit_every": "never", "repeats": True}
    rows = pd.concat(payments(number)[["id", *COLUMNS]] for number in range(3))
    if of_database:
        tables = {name: pd.DataFrame({"id": range(50)}) for name in ("users", "shops")}
        references = {"user": "users", "shop": "shops", "follows": "orders"}
        keys = {name: {"id": "id"} for name in tables}
        keys |= {"orders": {"id": "id", "time": "time", "references": references}}
        write_schema(tmp_path, tables | {"orders": rows.assign(follows=rows.id.shift(150))}, keys)
        data, executor = data | {"path": "schema.yaml"}, executor | {"for": "users", "over": "orders.shop"}
    else:
        rows.assign(id=rows.index).to_csv(tmp_path / "all.csv", index=False)
        data |= DATA | {"path": "all.csv", "edge_id": "id"}
    slices = run(tmp_path, 2, data, executor)
    assert slices[-1]["metrics"]["examples"] == len(payments(2)[["user", "shop"]].drop_duplicates())


def test_a_correction_finds_the_signal_that_a_ranker_has_missed():
    random = np.random.default_rng(0)
    signals = random.lognormal(size=(9, 400 * 10, 3)).astype(np.float32)
    signals[..., 2] = np.where(signals[..., 2] > 1, np.nan, signals[..., 2])
    sizes, scores = np.full(400, 10), np.zeros(4000, np.float32)
    correction, seen = Correction.none(signals[0], scores, [1]), np.zeros((4, 4))
    np.testing.assert_array_equal(correction.corrected(signals[0], scores), scores)
    for own in signals:
        logits = np.arcsinh(own[:, 0] / correction.scales[0]).reshape(400, 10)
        right = (logits + random.gumbel(size=logits.shape)).argmax(1)[:, None] == np.arange(10)
        correction, seen = correction.learned(own, scores, sizes, right.ravel(), seen)
    assert (correction.weights / correction.spreads).tolist() == pytest.approx([1, 0, 0, 0], abs=0.12)


def test_a_rollback_takes_out_the_links_since(streamed, tmp_path):
    gm.stream.rollback(out := tmp_path / "published", version=3)
    assert gm.predict(out) == gm.predict(out, version=3) and gm.open(out / "store").num_edges == 2 * 450
    put_payments(tmp_path, [8], COLUMNS)
    assert run(tmp_path, 8, DATA, LINKS)[-1]["metrics"]["recall@10"] > 0.6


def test_a_run_starts_a_stream_whose_embeddings_learn_from_each_slice(cli, tmp_path):
    pd.concat(map(payments, range(5)))[COLUMNS].to_csv(tmp_path / "old.csv", index=False)
    cli("import", tmp_path / "store", "--edges", tmp_path / "old.csv", "--two-sided", "--time", "time")
    gm.train(tmp_path / "store", trained := tmp_path / "run", task="link", model=["trees", "lightgcn"], budget="5s")
    folder = gm.training.links.files.RecommenderFolder(trained)
    record = folder.read_record()  # Whether validation chose the blend is chance, on so little.
    record.model["search"]["spec"]["blend"] = {"ranker": 1.0, "lightgcn": 0.5}
    folder.write_record(record)
    put_payments(tmp_path, [5, 6], COLUMNS)
    executor = {"class": "train", "warm_start": "run", "refit_every": "never"}
    bad = put_table(tmp_path, 5, payments(5)[COLUMNS].assign(time="soon"))
    with pytest.raises(gm.InputError, match=bad.name):  # The start after this one still takes the run's store.
        run(tmp_path, 5, {}, executor)
    put_payments(tmp_path, [5], COLUMNS)
    assert [entry["label"] for entry in run(tmp_path, 5, {}, executor)] == ["history", day(5)]
    shutil.rmtree(trained), shutil.rmtree(tmp_path / "store")
    slices = run(tmp_path, 6, {}, executor)
    assert mean(slices, "recall@10") > 0.8 and slices[-1]["metrics"]["train_loss"] > 0
    first, last = (gm.stream.Subscriber(tmp_path / "published", version=number).model for number in (1, 3))
    [table] = [name for name in last.tables if name.endswith(".sources")]
    new = sorted({*last.ids(table)} - {*first.ids(table)})
    assert new and last.lookup(table, new).any(1).all() and (last.lookup(table, "3") != first.lookup(table, "3")).any()
    assert len(gm.predict(tmp_path / "published", embeddings=True, node_type="shop")) == 40


def test_the_gate_holds_back_a_refit_that_is_worse_on_the_next_slice(tmp_path, monkeypatch, caplog):
    from graphmill.stream.tasks.links import LinkTask

    put_payments(tmp_path, 3, COLUMNS)
    keys = {"gate": {"metric": "ndcg@10", "max_drop": 0.2}}
    run(tmp_path, 1, DATA, LINKS | {"refit_every": "never"}, **keys)
    before, search = gm.stream.Subscriber(tmp_path / "published").model.notes["run"], LinkTask.search

    def spoiled(*arguments):
        folder = gm.training.links.files.RecommenderFolder(search(*arguments))
        record = folder.read_record()
        record.model["search"]["spec"]["blend"] = {"ranker": -1.0}
        folder.write_record(record)
        return folder.path

    monkeypatch.setattr(LinkTask, "search", spoiled)
    assert run(tmp_path, 2, DATA, LINKS | {"refit_every": 1}, **keys)[-1]["published"]
    assert gm.stream.Subscriber(tmp_path / "published").model.notes["run"] == before
    assert "the model that was refitted is held back" in caplog.text


@pytest.mark.parametrize(
    ("data", "executor", "message"),
    [
        ({"kind": "edges"}, LINKS, "add `data.two_sided: true`"),
        (DATA | {"undirected": True}, LINKS, "is for one type of node"),
        (DATA | {"two_sided": "a,b,c"}, LINKS, "two names such as user,item"),
        (DATA, LINKS | {"refit_every": "soon"}, "is not a length of time"),
        (DATA, LINKS | {"warm_start": "nowhere"}, "does not exist"),
        (DATA, {"class": "kge"}, "use `train`"),
    ],
)
def test_what_cannot_work_is_refused(cli, tmp_path, data, executor, message):
    put_payments(tmp_path, 1, COLUMNS)
    assert message in cli("stream", configure(tmp_path, data, [executor]), "--until", day(0)).error


def test_edges_that_are_taken_for_triples_name_the_key_to_set(cli, tmp_path):
    put_payments(tmp_path, 1, ["user", "shop"])
    error = cli("stream", configure(tmp_path, {"kind": "triples"}, ["train"]), "--until", day(0)).error
    assert "plain edges with `data.kind: edges`" in error
