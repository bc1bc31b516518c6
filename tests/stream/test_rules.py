"""Rules and embeddings on a stream of triples."""

import numpy as np
import pytest

import graphmill as gm
from tests.serving import serving
from tests.streams import KGE, day, latest, put, put_days, triples
from tests.streams_of_tables import mean, run

TRAIN = {"class": "train", "budget": "3s"}


def test_rules_and_embeddings_take_in_each_slice_and_answer_for_new_entities(tmp_path, cli):
    put_days(tmp_path, 8, drift=1)
    executor = TRAIN | {"refit_every": "never", "model": ["rules", "distmult"]}
    slices = run(tmp_path, 7, {"start": day(5), "history": "earlier"}, executor)
    assert mean(slices, "mrr") > 2 * mean(slices, "frequency_mrr") and mean(slices, "recurrence_mrr") > 0.3
    assert all(0.1 < entry["metrics"]["unknown"] < 0.4 for entry in slices[1:])
    before, after = (gm.stream.Subscriber(out := tmp_path / "published", version=at).model for at in (3, 4))
    assert (after.fitted["rule counts"] >= before.fitted["rule counts"]).all()
    assert after.fitted["rule counts"].sum() > before.fitted["rule counts"].sum()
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
