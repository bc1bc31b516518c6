"""A slice that the gate held back, or that was rolled back, leaves no trace."""

import numpy as np
import pytest

import graphmill as gm
from graphmill.stream.leader import Leader
from graphmill.stream.publisher import Publisher
from tests.serving import listed, serving
from tests.stream.test_dates import as_format_1
from tests.stream.test_nodes import EDGES, GNN, put_communities
from tests.streams import KGE, configure, day, latest, put, put_days, stored, triples

GATE = {"metric": "mrr", "max_drop": 0.4}
POISON = [(f"e{head}", "r0", f"e{(head + 25) % 60}") for head in range(60)]


def share_served(out):
    """Of the poisoned triples, those whose tail is among the server's first two answers."""
    with serving(out) as client:
        asked = [{"head": head, "relation": relation} for head, relation, _ in POISON]
        results = client.ask("complete", triples=asked, k=2)["results"]
    return np.mean([tail in listed(result)[0] for (*_, tail), result in zip(POISON, results, strict=True)])


def without_days(folder, numbers, last, **keys):
    """The stream in which those slices never came."""
    for number in numbers:
        (folder / "slices" / day(number)).rename(folder / day(number))
    gm.stream.run(configure(folder, out="clean", **keys), until=day(last))
    return folder / "clean"


@pytest.mark.parametrize("how", ["gate", "three in a row", "rollback", "nothing"])
def test_a_poisoned_slice_is_never_served(tmp_path, how):
    put_days(tmp_path, 10)
    bad = [5, 6, 7] if how == "three in a row" else [5]
    for number in bad:
        put(tmp_path, day(number), POISON * 8)
    keys = {"publish": {"base_every": 2, "keep_bases": 9}} | ({} if how in ("rollback", "nothing") else {"gate": GATE})
    out, config = tmp_path / "published", configure(tmp_path, **keys)
    gm.stream.run(config, until=day(bad[-1]))
    if how == "nothing":
        assert share_served(out) > 0.3
        return
    if how == "rollback":
        gm.stream.rollback(out)
    assert not set(POISON) & set(stored(out))
    slices = gm.stream.run(config, until=day(9))["slices"]
    assert [at for at, one in enumerate(slices) if one["held_back"]] == (bad if "gate" in keys else [])
    assert share_served(out) == 0
    clean = without_days(tmp_path, bad, 9, **keys)
    assert latest(out) == latest(clean) and stored(out) == stored(clean)
    assert gm.stream.run(config, until=day(9))["segments"] < len(list((out / "store").iterdir()))
    assert len(list((out / "store").iterdir())) < 9


@pytest.mark.parametrize("first", [False, True])
def test_a_gate_on_a_fixed_table_holds_back_the_slice_that_did_the_harm(tmp_path, first):
    put_days(tmp_path, 6)
    put(tmp_path, day(4), POISON * 30)
    put(tmp_path, "..", [row for row in triples(99) if row[1] == "r0"], "fixed.tsv")
    executor = [KGE, {"class": "evaluate", "data": "fixed.tsv"}][:: -1 if first else 1]
    slices = gm.stream.run(configure(tmp_path, None, executor, gate=GATE | {"max_drop": 0.25}), until=day(5))["slices"]
    assert [one["published"] for one in slices] == [True] * 4 + [False, True]
    assert share_served(tmp_path / "published") == 0


def test_a_change_that_lasts_is_learned_in_the_end(tmp_path):
    put_days(tmp_path, 4)
    for number in range(4, 12):
        put(tmp_path, day(number), POISON * 8)
    slices = gm.stream.run(configure(tmp_path, gate=GATE), until=day(11))["slices"]
    assert [one["published"] for one in slices[4:7]] == [False] * 3 and slices[-1]["published"]
    assert share_served(tmp_path / "published") > 0.9


def test_a_young_model_loses_nothing_while_it_grows_to_the_limit(tmp_path):
    put_days(tmp_path, 8, rows=30)
    executors = ["evaluate", KGE | {"epochs": 1, "first_epochs": 1}]
    slices = gm.stream.run(configure(tmp_path, None, executors, gate={"metric": "mrr", "limit": 0.25}), until=day(7))[
        "slices"
    ]
    first = next(at for at, one in enumerate(slices) if at and one["published"])
    gm.stream.run(configure(tmp_path, None, executors, out="open"), until=day(first))
    assert first > 2 and latest(tmp_path / "published", slices[first]["versions"][-1]) == latest(tmp_path / "open")


@pytest.mark.parametrize("where", [(Publisher, "commit"), (Leader, "_take_in")])
def test_a_failure_at_any_step_behind_the_gate_changes_nothing(tmp_path, monkeypatch, where):
    put_days(tmp_path, 9, rows=200)
    for number in 3, 4, 5, 6:
        put(
            tmp_path,
            day(number),
            [(f"e{h}", "r0", f"e{t}") for h, t in np.random.default_rng(number).integers(0, 60, (99, 2))],
        )
    keys, step, calls = {"gate": GATE, "publish": {"base_every": 3, "keep_bases": 1}}, getattr(*where), []
    unbroken = gm.stream.run(configure(tmp_path, out="unbroken", **keys), until=day(8))

    def fail_now_and_then(self):
        calls.append(1)
        if len(calls) % 3 == 0:
            raise gm.InputError("No space left on device")
        step(self)

    monkeypatch.setattr(*where, fail_now_and_then)
    for _ in range(20):
        try:
            broken = gm.stream.run(configure(tmp_path, **keys), until=day(8))
            break
        except gm.InputError as error:
            assert "No space" in str(error)
    assert [one["held_back"] for one in broken["slices"]] == [one["held_back"] for one in unbroken["slices"]]
    assert latest(tmp_path / "published") == latest(tmp_path / "unbroken")
    assert stored(tmp_path / "published") == stored(tmp_path / "unbroken")


@pytest.mark.parametrize("keys", [{"gate": GATE}, {}])
def test_what_the_release_held_or_rolled_back_goes(tmp_path, monkeypatch, keys):
    put_days(tmp_path, 7)
    put(tmp_path, day(5), POISON * 8)
    out, config = tmp_path / "published", configure(tmp_path, **keys)
    with monkeypatch.context() as patch:
        patch.setattr(Leader, "_undo", lambda *_: None)
        patch.setattr("graphmill.stream.rollbacks.truncated", lambda _, store, __: store)
        gm.stream.run(config, until=day(5))
        if not keys:
            gm.stream.rollback(out)
    as_format_1(out)
    assert POISON[0] in stored(out)
    gm.stream.run(config, until=day(6))
    assert latest(out) == latest(without_days(tmp_path, [5], 6))


def test_a_rollback_returns_the_served_graph_and_can_itself_be_undone(tmp_path):
    put_communities(tmp_path, 7)
    put(
        tmp_path,
        day(3),
        [("id", "label", "f0", "f1", "f2"), *((f"n{n}", "x", 9, 9, n) for n in range(80))],
        "nodes.tsv",
    )
    out, config, seen = tmp_path / "published", configure(tmp_path, EDGES, [GNN | {"epochs": 1}]), {}

    def answers():
        graph = gm.open(out / "store")
        with serving(out) as client:
            served = client.ask("predict", ids=["n1", "n50", "n90"])["predictions"]
        return served, graph.num_edges, graph.columns["feat"].tobytes(), graph.columns["label"].codes.tobytes()

    for last in 2, 6:
        version = gm.stream.run(config, until=day(last))["version"]
        seen[version] = answers()
    for version in seen:
        gm.stream.rollback(out, version=version)
        assert answers() == seen[version]


def test_a_users_own_files_in_the_folder_stay(tmp_path):
    put(tmp_path, day(0), triples(0))
    gm.stream.run(config := configure(tmp_path), until=day(0))
    names = "bases/best.safetensors", "deltas/00000001.safetensors.bak", "store/manifest.json.copy", "notes.txt"
    for name in names:
        (tmp_path / "published" / name).write_text("mine")
    gm.stream.run(config, until=day(0))
    assert all((tmp_path / "published" / name).read_text() == "mine" for name in names)
