"""Rules and embeddings on a stream of triples."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.models.completion.facts import Facts
from graphmill.store.tensors import read_tensors
from tests.serving import serving
from tests.streams import KGE, configure, day, latest, put, put_days, triples
from tests.streams_of_tables import mean, run

TRAIN = {"class": "train", "budget": "3s"}


def test_rules_and_embeddings_take_in_each_slice_and_answer_for_new_entities(tmp_path, cli):
    put_days(tmp_path, 8, drift=1)
    executor = TRAIN | {"refit_every": "never", "model": ["rules", "distmult"]}
    slices = run(tmp_path, 7, {"start": day(5), "history": "earlier"}, executor)
    assert mean(slices, "mrr") > 2 * mean(slices, "frequency_mrr") and mean(slices, "recurrence_mrr") > 0.3
    assert all(0.1 < entry["metrics"]["unknown"] < 0.4 for entry in slices[1:])
    before, after = (gm.stream.Subscriber(out := tmp_path / "published", version=at).model for at in (3, 4))
    earlier, later = (one.lookup("rules.counts", before.ids("rules.counts")) for one in (before, after))
    assert (later >= earlier).all() and later.sum() > earlier.sum()
    delta = read_tensors(out / "deltas/00000004.safetensors", "graphmill-stream-delta", remedy="")[0]
    assert len(delta["tables/rules.counts/rows"]) and not [name for name in delta if name.startswith("fitted/")]
    [table] = [name for name in after.tables if name.endswith(".entities")]
    head, relation, tail = max(triples(7, drift=1), key=lambda triple: int(triple[0][1:]))
    assert before.find(table, head) < 0 <= after.find(table, head)

    assert gm.predict(out, head=head, relation=relation)["tail"][0].as_py() == tail
    assert head in cli("predict", out, "--head", head, "--relation", relation, "--version", 3).error
    assert gm.evaluate(out, version=3)["test_mrr"] == pytest.approx(slices[-1]["metrics"]["mrr"])
    assert gm.evaluate(out, examples=put(tmp_path / "apart", "", triples(7, drift=1)))["test_mrr"] > 0.7
    assert gm.explain(out, head=head, relation=relation, tail=tail)["run"] == str(out)
    assert len(gm.export(out, version=3)) < len(gm.export(out)) == len(after.ids(table))
    with serving(out) as client:
        answer = client.ask("complete", triples=[{"head": head, "relation": relation}])
        assert (answer["version"], answer["results"][0]["matches"][0]["id"]) == (4, tail)
        np.testing.assert_array_equal(np.float32(client.vectors(ids=[head])), after.lookup(table, head))


def test_a_run_without_times_starts_a_stream_that_a_restart_does_not_change(tmp_path, cli):
    old = put(tmp_path / "old", "", triples(100, 400))
    cli("import", tmp_path / "store", "--triples", old)
    gm.train(tmp_path / "store", tmp_path / "run", budget="3s", model=["rules", "distmult"])
    put_days(tmp_path, 4, drift=2)
    executor = {"class": "train", "warm_start": "run", "refit_every": 3}
    slices = run(tmp_path, 3, {}, executor)
    assert "recurrence_mrr" not in slices[-1]["metrics"] and mean(slices, "mrr") > mean(slices, "frequency_mrr")
    for last in 0, 2, 3:
        run(tmp_path, last, {}, executor, out="restarted")
    assert latest(tmp_path / "restarted") == latest(tmp_path / "published")


def _events(number):
    """Drugs treat a few diseases, and cause effects. New drugs and a new relation come on later days."""
    random = np.random.default_rng(number)
    drugs, kinds = random.integers(30 + 3 * number, size=90), random.integers(2 + (number > 4), size=90)
    others = (drugs % 5 * 3 + random.geometric(0.4, 90)) % 16
    relations, types = ["treats", "causes", "eases"], ["Disease", "Effect", "Effect"]
    return [(f"Drug::{d}", relations[k], f"{types[k]}::{o}") for d, k, o in zip(drugs, kinds, others, strict=True)]


@pytest.mark.parametrize("keys", [{}, {"store": {"expire_after": 5}}])
def test_facts_and_their_ranker_follow_the_slices_as_a_restart_rebuilds_them(tmp_path, monkeypatch, keys):
    for number in range(8):
        put(tmp_path, day(number), _events(number))
    added, add = [], Facts.add
    monkeypatch.setattr(Facts, "add", lambda facts, new, *more: added.append(len(new)) or add(facts, new, *more))
    data, executor = {"start": day(4), "history": "earlier"}, TRAIN | {"refit_every": "never", "model": "rules"}
    slices = run(tmp_path, 7, data, executor, **keys)
    assert keys or [count for count in added if count][-5:] == [360, 90, 90, 90, 90]
    for last in 4, 5, 6, 7:
        again = run(tmp_path, last, data, executor, out="restarted", **keys)
    assert latest(tmp_path / "restarted") == latest(tmp_path / "published")
    assert [entry["metrics"] for entry in again] == [entry["metrics"] for entry in slices]
    before, after = (gm.stream.Subscriber(out := tmp_path / "published", version=at).model for at in (4, 5))
    assert (before.weights["ranker/first"] != after.weights["ranker/first"]).any()
    answers = gm.predict(out, head="Drug::3", relation="treats", top_k=100)["tail"].to_pylist()
    assert len(answers) > 10 and all(name.startswith("Disease::") for name in answers)


def test_types_come_from_the_history_and_from_a_file_and_evaluate_takes_few_candidates(tmp_path, cli):
    days = [[tuple(part.replace("::", "") for part in triple) for triple in _events(at)] for at in range(4)]
    old = {name for head, _, tail in days[0] for name in (head, tail)}
    for name, ids in ("old.csv", old), ("new.csv", {f"Drug{at}" for at in range(40)} - old):
        (tmp_path / name).write_text("entity,type\n" + "".join(f"{one},{one.rstrip('0123456789')}\n" for one in ids))
    cli("import", tmp_path / "store", "--triples", put(tmp_path / "old", "", days[0]), "--types", tmp_path / "old.csv")
    for number in 1, 2, 3:
        put(tmp_path, day(number), days[number])
    executors = [{"class": "evaluate", "candidates": 3, "examples": 5}, TRAIN | {"model": "rules", "refit_every": 2}]
    slices = gm.stream.run(configure(tmp_path, {"history": "store", "types": "new.csv"}, executors), until=day(3))
    assert all(3 < entry["metrics"]["candidates"] <= 13 for entry in slices["slices"][1:])
    found = gm.predict(tmp_path / "published", head="Drug3", relation="causes", candidate_type="Drug", top_k=100)
    assert set(found["tail"].to_pylist()) == {head for rows in days for head, _, _ in rows}
    assert "data.types" in cli("stream", configure(tmp_path, {"types": "new.csv"}, [KGE], out="other")).error


def test_embeddings_alone_stand_beside_recurrence(tmp_path):
    random = np.random.default_rng(0)
    days = [[(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random.integers([8, 2, 8], size=(25, 3))] for _ in range(4)]
    for number, rows in enumerate(days):
        put(tmp_path, day(number), rows)
    metrics, ranks = run(tmp_path, 3, {}, KGE)[-1]["metrics"], []
    last = {triple: number for number, rows in enumerate(days[:3]) for triple in rows}
    for head, relation, tail in days[3]:
        for others in [(head, relation, f"e{at}") for at in range(8)], [(f"e{at}", relation, tail) for at in range(8)]:
            scores, own = np.array([last.get(one, -1) for one in others]), last.get((head, relation, tail), -1)
            ranks.append((1 + (scores > own).sum() + (scores >= own).sum()) / 2)
    assert metrics["recurrence_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
