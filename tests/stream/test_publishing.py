import json

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

import graphmill as gm
from graphmill.stream.leader import Leader
from tests.streams import KGE, configure, contents, day, latest, published, put, put_days, triples


def noise(number):
    rng = np.random.default_rng(number)
    return [(f"e{h}", "r0", f"e{t}") for h, t in rng.integers(0, 60, (300, 2))]


@pytest.fixture
def compared(monkeypatch):
    """After each slice, a subscriber that follows and one that starts anew must both have the trainer's model."""
    commit, followers, models = Leader.commit, {}, []

    def commit_and_compare(leader, entry, executors_done, final):
        commit(leader, entry, executors_done, final)
        if not entry.held_back:
            out, model = leader.config.out, leader.model
            own = contents({name: (table.ids, table.rows) for name, table in model.tables.items()}, model.weights)
            followers.setdefault(out, gm.stream.Subscriber(out)).refresh()
            assert own == published(followers[out].model) == latest(out)
            models.append(own)

    monkeypatch.setattr(Leader, "commit", commit_and_compare)
    return models


def test_base_and_deltas_are_the_trainers_model_deletions_included(tmp_path, compared):
    put_days(tmp_path, 14, drift=1)
    put(tmp_path, day(9), triples(0), "returning.tsv")
    config = configure(tmp_path, embedding={"max_age": 2}, publish={"base_every": "4d", "keep_bases": 2})
    gm.stream.run(config, until=day(5))
    summary = gm.stream.run(config, until=day(13))
    assert ["e0" in rows["entities"] for rows, _ in compared] == [True] * 2 + [False] * 7 + [True] * 2 + [False] * 3
    assert max(entry["rows"] for entry in summary["slices"]) <= 130
    out = tmp_path / "published"
    assert len(list((out / "bases").iterdir())) == 2
    assert len(list((out / "deltas").iterdir())) == len(summary["versions"]) - 1 <= 8
    assert len(list((out / "checkpoints").iterdir())) <= 10
    assert load_file(max((out / "bases").iterdir()))["tables/entities/rows"].shape[1] == 16


def test_the_least_config_learns_and_reports(tmp_path, cli):
    put_days(tmp_path, 8)
    slices = cli("stream", configure(tmp_path), "--until", day(7), "--json").json["slices"]
    assert [(one["label"], one["examples"], one["published"]) for one in slices] == [
        (day(n), 120, True) for n in range(8)
    ]
    assert "mrr" not in slices[0]["metrics"] and slices[-1]["metrics"]["mrr"] > 0.3  # A guess scores 0.08.
    out = tmp_path / "published"
    assert [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()] == slices
    assert cli("stream", tmp_path / "config.yaml", "--until", day(3), "--json").json["slices"] == slices
    assert f"{day(7)}: 120 examples, mrr" in cli("info", out, "--verify").stdout
    samples = [
        s for family in text_string_to_metric_families((out / "metrics.prom").read_text()) for s in family.samples
    ]
    values = {
        (sample.name.removeprefix("graphmill_stream_"), *sample.labels.values()): sample.value for sample in samples
    }
    assert values["examples_total",] == 960 and values["metric", "mrr"] == slices[-1]["metrics"]["mrr"]
    assert values["state", "finished"] == 1 and values["lag_seconds",] > 0
    store = cli("info", out / "store", "--json").json
    assert (store["nodes"], store["edges"], store["relations"]) == (60, 960, 2)
    assert cli("kge", "train", out / "store", "--out", tmp_path / "run", "--max-steps", 2, "--json").json["steps"] == 2


def test_an_executor_that_asks_gets_a_delta_of_its_own(tmp_path, compared):
    put_days(tmp_path, 2)
    twice = [KGE, KGE | {"is_dump_all_model": False, "name": "again"}]
    assert [one["versions"] for one in gm.stream.run(configure(tmp_path, executor=twice), until=day(1))["slices"]] == [
        [1, 2],
        [3, 4],
    ]
    once = configure(tmp_path, executor=[KGE, "evaluate"], out="once")
    assert [one["versions"] for one in gm.stream.run(once, until=day(1))["slices"]] == [[1], [2]]


def test_the_gate_holds_back_a_model_that_fell_until_it_recovers(tmp_path, compared):
    put_days(tmp_path, 9)
    put(tmp_path, day(5), noise(0))
    put(tmp_path, day(6), [])
    config = configure(tmp_path, gate={"metric": "mrr", "max_drop": 0.4}, publish={"base_every": 1, "keep_bases": 9})
    before = gm.stream.run(config, until=day(4))["version"]
    held = gm.stream.run(config, until=day(6))
    assert held["version"] == before and "worse than the recent" in held["slices"][5]["held_back"]
    assert [one["published"] for one in gm.stream.run(config, until=day(8))["slices"][4:]] == [1, 0, 0, 1, 1]


def test_a_rollback_returns_trainer_and_subscribers_and_goes_further_each_time(tmp_path, cli, compared):
    put_days(tmp_path, 5)
    out, config = tmp_path / "published", configure(tmp_path)
    gm.stream.run(config, until=day(3))
    subscriber = gm.stream.Subscriber(out)
    assert [cli("rollback", out, "--json").json["restores"] for _ in range(2)] == [3, 2]
    assert subscriber.refresh() and published(subscriber.model) == compared[1] and not subscriber.refresh()
    assert "keeps the versions 0 to 6" in cli("rollback", out, "--version", 9).error
    assert "keeps no version of the slice" in cli("rollback", out, "--to", day(9)).error
    frozen = gm.stream.run(configure(tmp_path, executor=["evaluate"]), until=day(4))
    assert len(frozen["slices"]) == 5 and compared[-1] == compared[1]


def test_damage_is_named_and_a_subscriber_keeps_its_version(tmp_path, cli):
    put_days(tmp_path, 3)
    out, config = tmp_path / "published", configure(tmp_path)
    gm.stream.run(config, until=day(1))
    subscriber = gm.stream.Subscriber(out)
    gm.stream.run(config, until=day(2))
    for path in max((out / "deltas").iterdir()), max((out / "checkpoints").iterdir()):
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(gm.InputError, match=r"00000003\.safetensors: was altered"):
        subscriber.refresh()
    assert published(subscriber.model) == latest(out, 2)
    assert "was altered" in cli("info", out, "--verify").error
    assert "graphmill rollback" in cli("stream", config, "--until", day(2)).error
    assert cli("rollback", out).status == cli("stream", config, "--until", day(2)).status == 0


@pytest.mark.parametrize("model", ["complex", "rotate", "transr"])
def test_a_stream_goes_on_from_a_store_and_its_run(tmp_path, cli, model):
    source = put(tmp_path, "old", triples(50, 600))
    cli("import", tmp_path / "store", "--triples", source, "--split", "none")
    gm.kge.train(tmp_path / "store", tmp_path / "run", model=model, dim=8, epochs=3)
    put(tmp_path, day(0), triples(0))
    config = configure(tmp_path, {"history": "store"}, ["evaluate", {"class": "kge", "warm_start": "run"}])
    history, first = gm.stream.run(config, until=day(0))["slices"]
    assert (history["label"], history["metrics"], first["edges"]) == (
        "history",
        {},
        gm.open(tmp_path / "store").num_edges + 120,
    )
    trained, base = gm.kge.load(tmp_path / "run"), gm.stream.Subscriber(tmp_path / "published", version=1).model
    assert np.array_equal(base.lookup("entities", trained.entities), trained.entity_embeddings)
    assert np.array_equal(base.lookup("relations", trained.relations), trained.relation_embeddings)
    assert not base.lookup("entities", ["nobody"]).any()


def test_raw_mrr_is_that_of_plain_numpy_on_the_model_before_the_slice(tmp_path):
    put_days(tmp_path, 1)
    rows = [*triples(1), ("stranger", "r0", "e1")]
    put(tmp_path, day(1), rows)
    figures = gm.stream.run(configure(tmp_path), until=day(1))["slices"][1]["metrics"]
    model, ranks = gm.stream.Subscriber(tmp_path / "published", version=1).model, []
    entities = model.rows("entities")
    for head, relation, tail in rows:
        for given, answer, table in (head, tail, "relations"), (tail, head, "relations.inverse"):
            scores = entities @ (model.lookup("entities", [given]) * model.lookup(table, [relation]))[0]
            places = model.find("entities", [given, answer])
            ranks.append((scores >= scores[places[1]]).sum() if places.min() >= 0 else (len(entities) + 1) / 2)
    assert figures["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert figures["unknown"] > 0
