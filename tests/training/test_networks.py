"""The networks of `graphmill train`: what they may see, what they find, and that each trial is an ordinary run."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import graphmill as gm
from graphmill.cli.main import main
from graphmill.models.gnn.known_labels import training_labels
from graphmill.models.registry import PLUGINS
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.runtime.loop import Loop
from graphmill.runtime.run_folder import RunFolder
from graphmill.sources.edge_rows import given_edges
from graphmill.sources.examples import ExampleRows, Subject
from graphmill.store import Categories, open_store
from graphmill.support.errors import InputError
from graphmill.tasks.targets import Target
from graphmill.training.auto.network import Network
from graphmill.training.auto.networks import fit_network, plan_networks
from graphmill.training.auto.problem import Fit, Problem, Trial
from tests.graphs import learnable_graph

FIRST, DAY, CUT = np.datetime64("2025-01-01"), 86400e6, 30


def make_problem(graph, subject, rows, labels, times=None, delay=0.0, **more):
    """The examples are split 60/20/20 in the order given."""
    labels, count = np.asarray(labels), len(rows)
    target = Target.of(labels if labels.dtype.kind == "f" else Categories(labels.astype(np.int32), np.unique(labels)))
    splits = dict(
        zip(("train", "valid", "test"), np.split(np.arange(count), [count * 3 // 5, count * 4 // 5]), strict=True)
    )
    target.fit(splits["train"])
    known = training_labels(target, np.arange(count))
    known = replace(known, rows=np.asarray(rows), known_at=None if times is None else times + delay)
    return Problem(
        graph, subject, ExampleRows(np.asarray(rows), times), splits, target, target.metrics[0], known, **more
    )


def short(problem, steps=4, models=(), at=0, **changes):
    trials = [one for one in plan_networks(problem, 1000, models) if "encode_columns" in one.settings]
    lengths = {"max_steps": steps, "validate_every": math.ceil(steps / 2), "hidden": 8, "lr": 0.03, "dropout": 0.1}
    return Trial("short", "network", trials[at].settings | lengths | changes)


def fit(problem, trial, folder, **options):
    return fit_network(problem, trial, Fit(folder, **{"deadline": math.inf} | options))


def weights(folder):
    return {name: rows.tobytes() for name, rows in RunFolder(folder).read_model().items()}


def auc(problem, logits, split="valid"):
    some = problem.splits[split]
    return problem.target.score(problem.target.condense(logits, some), some)["auc"]


# Without times.


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    learnable_graph(300, signal=0.05).save(path := tmp_path_factory.mktemp("plain") / "store")
    graph = open_store(path)
    rows = np.concatenate(list(graph.splits.values()))
    problem = make_problem(graph, Subject("node", "node"), rows, graph.columns["label"].codes[rows], own_labels=True)
    places = np.argsort(rows)
    return replace(problem, splits={name: places[nodes] for name, nodes in graph.splits.items()})


def with_labels(problem, positions, codes):
    labels = problem.target.codes.copy()
    labels[positions] = codes
    examples = problem.examples
    changed = make_problem(problem.graph, problem.subject, examples.rows, labels, examples.times)
    return replace(changed, splits=problem.splits, labels=replace(changed.labels, known_at=problem.labels.known_at))


def test_the_default_trial_is_the_network_of_gnn_train(plain, tmp_path):
    (trial,) = [one for one in plan_networks(plain, 100) if one.name == "network-default"]
    fitted = fit(plain, Trial("default", "network", trial.settings | {"epochs": 6}), tmp_path / "auto")
    run = gm.train(plain.graph.path, tmp_path / "gnn", epochs=6)
    assert weights(tmp_path / "auto") == weights(tmp_path / "gnn")
    assert fitted.rounds == run["best_epoch"]
    assert (fitted.valid_logits.argmax(1) == plain.target.codes[plain.splits["valid"]]).mean() == run["valid_accuracy"]


@pytest.mark.parametrize("fanout", [[-1, -1], [4, 4]])
def test_neighbours_labels_are_read_and_an_examples_own_never_is(plain, tmp_path, fanout, caplog):
    caplog.set_level("INFO")
    fitted = fit(plain, short(plain, 40, fanout=fanout), tmp_path / "run")
    assert not caplog.records
    # The features are noise. A network that had seen its examples' own labels would have learned to copy those.
    assert (fitted.valid_logits.argmax(1) == plain.target.codes[plain.splits["valid"]]).mean() > 0.75

    def network(problem):
        return Network(tmp_path / "run", problem.graph, problem.subject, problem.labels_for("train"))

    before, own = network(plain).logits(plain.examples), plain.splits["train"][0]
    np.testing.assert_allclose(before[plain.splits["valid"]], fitted.valid_logits, atol=1e-5)
    other = network(with_labels(plain, own, (plain.target.codes[own] + 1) % 3))
    after = other.logits(plain.examples)
    assert np.array_equal(after[own], before[own]) and not np.array_equal(after, before)
    np.testing.assert_allclose(other.logits(plain.examples.take([own, 200])), after[[own, 200]], atol=1e-5)
    # The run by itself has its labels, and answers alike.
    inferred = gm.infer(gm.load_model(tmp_path / "run"), plain.graph).numpy()
    np.testing.assert_allclose(inferred[plain.examples.rows], before, atol=1e-5)


@pytest.mark.parametrize("rounds", [None, 1])
def test_a_fit_reads_no_test_label_and_only_a_refit_learns_from_validation(plain, tmp_path, rounds):
    default = Trial("default", "network", {"epochs": 1})
    for number, trial in enumerate([short(plain, 2, validate_every=2), default]):
        found = {}
        for split in "none", "valid", "test":
            some = plain.splits.get(split, [])
            fit(with_labels(plain, some, 0), trial, tmp_path / f"{split}{number}", rounds=rounds)
            found[split] = weights(tmp_path / f"{split}{number}")
        assert found["test"] == found["none"]
        assert (found["valid"] == found["none"]) == (rounds is None)


def test_a_fit_keeps_its_deadline_resumes_and_can_be_moved(plain, tmp_path, monkeypatch):
    trial, end_round = short(plain, 6, validate_every=2), Loop._end_round
    whole = fit(plain, trial, tmp_path / "whole")
    late = fit(plain, trial, tmp_path / "late", deadline=0)
    assert late.cut_short and not whole.cut_short and late.valid_logits.shape == whole.valid_logits.shape

    def fail_in_the_second(loop):
        if loop.position.step == 4:
            raise KeyboardInterrupt
        end_round(loop)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_end_round", fail_in_the_second)
        fit(plain, trial, tmp_path / "a" / "run")
    assert RunFolder(tmp_path / "a" / "run").read_checkpoint().position.step == 2
    moved = shutil.move(tmp_path / "a", tmp_path / "b") / "run"
    for _ in "resumed", "finished":
        assert np.array_equal(fit(plain, trial, moved).valid_logits, whole.valid_logits)
        assert weights(moved) == weights(tmp_path / "whole")


def test_a_plan_keeps_to_its_seconds_and_to_the_models_that_were_named(plain, tmp_path, monkeypatch):
    for seconds in 0, 1, 3, 10, 1000:
        assert sum(trial.seconds for trial in plan_networks(plain, seconds)) <= min(seconds, 30)
    assert plan_networks(plain, 100) == plan_networks(plain, 100)
    examples = Path(__file__).parents[2] / "examples" / "models"
    monkeypatch.setenv(PLUGINS, ",".join(map(str, examples.glob("*.py"))))
    monkeypatch.setattr("graphmill.models.registry._registered", {})
    monkeypatch.setattr("graphmill.models.registry._files", {})
    models = ["gcn", "gat", "jknet", "ridge"]
    assert [trial.settings["model"] for trial in plan_networks(plain, 0, models)] == models
    for trial in plan_networks(plain, 100, models):
        lengths = {} if trial.name == "ridge" else {"max_steps": 1}
        fitted = fit(plain, Trial("", "network", trial.settings | lengths), tmp_path / trial.name)
        network = Network(tmp_path / trial.name, plain.graph, plain.subject, plain.labels_for("train"))
        np.testing.assert_allclose(
            network.logits(plain.examples.take(plain.splits["valid"])), fitted.valid_logits, atol=1e-4
        )
    with pytest.raises(InputError, match="--model node2vec: does not suit"):
        plan_networks(plain, 100, ["node2vec"])


def test_gnn_train_has_the_same_inputs_by_flags(plain, tmp_path, cli):
    flags = "--fanout=-1,-1 --hidden 8 --epochs 10 --dropout 0.1 --residual --norm batch --lr 0.03"
    words = "gnn", "train", plain.graph.path, "--out", tmp_path / "run", *flags.split(), "--known-labels", "--json"
    assert "only with --encode-columns" in cli(*words).error
    run = cli(*words, "--encode-columns", "--lr-schedule", "linear", "--reverse-edges").json
    assert run["test_accuracy"] > 0.85
    assert cli("gnn", "predict", tmp_path / "run", "--out", tmp_path / "p.csv", "--split", "test").status == 0
    table, labels = pd.read_csv(tmp_path / "p.csv"), plain.graph.columns["label"]
    assert (table.prediction == np.array(labels.names.tolist())[labels.codes[table.id]]).mean() == run["test_accuracy"]


# A database.


def dates(days):
    return FIRST + np.asarray(days).astype("timedelta64[D]")


def shop(seed=0):
    """Lines have no id, and take the time of their order. Many rows share a day."""
    random, words = np.random.default_rng(seed), ["red", "green", "blue", "quick", "slow", "late", "broken", "fine"]
    customers = pd.DataFrame({"id": [f"c{at}" for at in range(60)], "spent": random.lognormal(size=60)})
    customers = customers.assign(age=random.integers(18, 80, 60), upgraded=dates(random.integers(0, 60, 60)))
    orders = pd.DataFrame({"id": [f"o{at}" for at in range(500)], "customer": random.choice(customers.id, 500)})
    notes = [" ".join(random.choice(words, 4)) + f" parcel {at}" for at in range(500)]
    orders = orders.assign(placed=dates(random.integers(0, 50, 500)), total=random.normal(size=500), note=notes)
    lines = pd.DataFrame({"order": random.choice(orders.id, 900), "price": random.lognormal(size=900).round(2)})
    return {"customers": customers, "orders": orders, "lines": lines}


def with_another_future(tables, day):
    """What is later than `day` changes, and comes first in its file."""
    random, (customers, orders, lines) = np.random.default_rng(1), tables.values()
    early = orders[orders.placed <= dates(day)]
    later = shop(2)["orders"].assign(id=lambda rows: "a" + rows.id, placed=dates(random.integers(day + 1, 70, 500)))
    new_lines = pd.DataFrame({"order": random.choice(later.id, 300), "price": 1e6})
    upgraded = customers.upgraded.where(customers.upgraded <= dates(day), dates(99))
    return {
        "customers": customers.assign(upgraded=upgraded, spent=1e3 * random.random(60))[::-1],
        "orders": pd.concat([later.assign(total=1e5), early]),
        "lines": pd.concat([new_lines, lines[lines.order.isin(early.id)]]),
    }


def imported(tables, folder):
    folder.mkdir()
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    entries = {
        "customers": {"id": "id"},
        "orders": {"id": "id", "time": "placed", "references": {"customer": "customers"}},
        "lines": {"references": {"order": "orders"}},
    }
    schema = {"tables": {name: {"file": f"{name}.csv", **entry} for name, entry in entries.items()}}
    (folder / "schema.yaml").write_text(yaml.safe_dump(schema))
    assert main(["import", str(folder / "store"), "--from", str(folder / "schema.yaml")]) == 0
    return open_store(folder / "store")


def numbers(graph, kind, ids):
    return pd.Index(graph.node_sets[kind].ids.tolist()).get_indexer(ids)


def microseconds(column):
    return np.asarray(column, "datetime64[us]").view(np.int64).astype(np.float64)


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("shops"), shop()
    return tables, imported(tables, folder / "now"), imported(with_another_future(tables, CUT), folder / "other")


def about_customers(graph, label=None):
    asked = pd.MultiIndex.from_product([range(3, CUT + 1, 3), shop()["customers"].id]).to_frame(name=["day", "id"])
    labels = np.random.default_rng(0).integers(2, size=len(asked)) if label is None else label(asked)
    rows, times = numbers(graph, "customers", asked.id), microseconds(dates(asked.day))
    subject = Subject("node", "customers")
    return make_problem(graph, subject, rows, labels, times, 5 * DAY, left_out={"customers": ["spent"]})


def about_orders(graph, until=CUT + 1, label=lambda orders: np.random.default_rng(0).normal(size=len(orders))):
    orders = shop()["orders"].sort_values("placed", kind="stable")
    orders = orders[orders.placed < dates(until)]
    rows, times = numbers(graph, "orders", orders.id), microseconds(orders.placed)
    subject = Subject("node", "orders", strict=True)
    return make_problem(graph, subject, rows, label(orders), times, left_out={"customers": ["spent"]})


def answers(folder, problem, some=slice(None)):
    return Network(folder, problem.graph, problem.subject, problem.labels).logits(problem.examples.take(some))


@pytest.mark.parametrize("about", [about_customers, about_orders])
def test_later_rows_later_dates_and_left_out_columns_change_no_answer(shops, tmp_path, about):
    ours, theirs = about(shops[1]), about(shops[2])
    assert not np.array_equal(ours.examples.rows, theirs.examples.rows)
    fitted = fit(ours, short(ours, at=1), tmp_path / "run")
    expected = answers(tmp_path / "run", ours)
    np.testing.assert_allclose(expected[ours.splits["valid"]], fitted.valid_logits, atol=1e-5)
    np.testing.assert_allclose(answers(tmp_path / "run", theirs), expected, atol=1e-4)
    np.testing.assert_allclose(answers(tmp_path / "run", ours, [250, 7]), expected[[250, 7]], atol=1e-5)
    # Labels count from when they are known, and not before.
    middle, labels = np.median(ours.examples.times), ours.labels
    late = labels.known_at >= middle if ours.subject.strict else labels.known_at > middle
    changed = answers(tmp_path / "run", replace(ours, labels=replace(labels, values=labels.values + late[:, None])))
    early = ours.examples.times <= middle
    assert np.allclose(changed[early], expected[early], atol=1e-5) and not np.allclose(changed, expected, atol=1e-3)
    # The check can fail: after the cut, the two stores do differ.
    after = [
        replace(one, examples=ExampleRows(one.examples.rows, one.examples.times + 40 * DAY)) for one in (ours, theirs)
    ]
    assert not np.allclose(*(answers(tmp_path / "run", one) for one in after), atol=1e-3)


def test_a_row_sees_what_it_refers_to_at_its_own_time_and_nothing_else_of_that_time(shops, tmp_path):
    tables, graph, _ = shops
    lines, day = tables["lines"].merge(tables["orders"], "left", left_on="order", right_on="id"), dates(20)
    rows = np.argsort(lines.placed, kind="stable").to_numpy()
    subject, times = Subject("node", "lines", strict=True), microseconds(lines.placed)[rows]
    problem = replace(make_problem(graph, subject, rows, lines.price.to_numpy()[rows], times), labels=None)
    fit(problem, short(problem, at=1), tmp_path / "run")
    at = int(np.flatnonzero(times == microseconds(day))[0])
    own_order, orders = lines.order[rows[at]], tables["orders"]

    def answer(name, **changed):
        return answers(tmp_path / "run", replace(problem, graph=imported(tables | changed, tmp_path / name)), [at])

    expected = answers(tmp_path / "run", problem, [at])
    others = (orders.placed == day) & (orders.id != own_order)
    siblings = (lines.placed == day) & (lines.index != rows[at])
    same_day = {
        "orders": orders.assign(
            total=orders.total + others, customer=orders.customer.mask(others, lines.customer[rows[at]])
        ),
        "lines": tables["lines"].assign(price=lines.price + siblings, order=lines.order.mask(siblings, own_order)),
    }
    np.testing.assert_allclose(answer("others", **same_day), expected, atol=1e-4)
    assert not np.allclose(
        answer("own", orders=orders.assign(total=orders.total + (orders.id == own_order))), expected, atol=1e-3
    )


def test_an_answer_in_a_date_or_in_a_text_is_found(shops, tmp_path):
    def upgraded_lately(asked):
        age = dates(asked.day) - shop()["customers"].set_index("id").upgraded[asked.id].to_numpy()
        return (age >= np.timedelta64(0)) & (age < np.timedelta64(6, "D"))

    by_date = about_customers(shops[1], upgraded_lately)
    by_text = about_orders(shops[1], 50, lambda orders: orders.note.str.contains("broken"))
    for name, problem in {"date": by_date, "text": by_text}.items():
        problem = replace(problem, labels=None)
        assert auc(problem, fit(problem, short(problem, 30, fanout=[2]), tmp_path / name).valid_logits) > 0.95


def test_a_table_whose_columns_are_all_left_out_is_known_by_its_neighbours(shops, tmp_path):
    left_out = {"customers": ["spent", "age", "upgraded"]}
    problem = make_problem(shops[1], Subject("node", "customers"), np.arange(60), np.arange(60) % 2, left_out=left_out)
    trial = Trial("default", "network", {"epochs": 1})
    fit(problem, trial, tmp_path / "first")
    fit(problem, trial, tmp_path / "warm", warm_start=tmp_path / "first")
    assert RunFolder(tmp_path / "warm").read_record().model["network"]["nodes"]["customers"]["features"] == 0


def test_a_label_that_its_own_example_would_see_is_refused(shops, tmp_path):
    problem = about_customers(shops[1])
    problem = replace(problem, labels=replace(problem.labels, known_at=problem.examples.times))
    with pytest.raises(ValueError, match="its own label"):
        fit(problem, short(problem), tmp_path / "run")


def test_a_warm_start_goes_on_from_the_earlier_weights_on_another_store(shops, tmp_path):
    ours, theirs = about_customers(shops[1]), about_customers(shops[2])
    first = fit(ours, short(ours, learn_rows="all"), tmp_path / "first")
    still = short(theirs, 1, learn_rows="all")
    record = RunFolder(tmp_path / "first").read_record()
    record.settings |= {"lr": 1e-9, "embedding_lr": 0.0}
    RunFolder(tmp_path / "first").write_record(record)
    warm = fit(theirs, still, tmp_path / "warm", warm_start=tmp_path / "first")
    # The lines have no ids, so their rows are others. The customers', in reverse order now, are their own.
    rows = [RunFolder(tmp_path / name).read_model()["inputs.0.rows"] for name in ("first", "warm")]
    assert np.array_equal(rows[0][ours.examples.rows], rows[1][theirs.examples.rows])
    cold = fit(
        replace(theirs, left_out={"customers": ["age"]}), still, tmp_path / "cold", warm_start=tmp_path / "first"
    )
    distances = [np.abs(one.valid_logits - first.valid_logits).mean() for one in (warm, cold)]
    assert distances[0] < distances[1] / 3
    predictor = RunPredictor.open(tmp_path / "warm")
    predictor.keep_layers()
    assert {kind: len(table.rows) for kind, table in predictor.tables.items()} == {
        kind: nodes.count for kind, nodes in shops[2].node_sets.items()
    }


# Edges.


def ratings(seed=0, size=900, days=(0, 50)):
    """A few traders get the bad ones."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"src": random.integers(40, size=size), "dst": random.integers(40, size=size)})
    table = table.assign(day=random.integers(*days, size), amount=random.normal(size=size), bad=table.dst % 4 == 0)
    return table.assign(src="t" + table.src.astype(str), dst="t" + table.dst.astype(str)).sort_values(
        "day", kind="stable"
    )


def about_edges(table, folder, asked, *flags):
    folder.mkdir()
    table.to_csv(folder / "edges.csv", index=False)
    words = "--edges", folder / "edges.csv", "--edge-label", "bad", "--edge-features", "amount", *flags
    assert main(["import", str(folder / "store"), *map(str, words)]) == 0
    graph, timed = open_store(folder / "store"), "--time" in flags
    rows, times = given_edges(graph, "edge")[asked], table.day.to_numpy(np.float64)[asked] if timed else None
    return make_problem(graph, Subject("edge", "edge", timed), rows, table.bad.to_numpy(int)[asked], times)


@pytest.mark.parametrize("flags", [(), ("--undirected",)])
def test_an_edge_reads_earlier_edges_labels_and_nothing_of_its_own_day_or_later(tmp_path, flags):
    table = ratings().drop_duplicates(["src", "dst"])
    table = table[table.src < table.dst] if flags else table
    early, flags = table[table.day < CUT], ("--time", "day", *flags)
    last = table[table.day == CUT][:1]
    later = ratings(1, 300, (CUT, 70)).assign(src=lambda rows: "a" + rows.src, amount=1e4)
    ours = about_edges(pd.concat([early, last, table[table.day > CUT]]), tmp_path / "a", slice(len(early) + 1), *flags)
    theirs = about_edges(pd.concat([later, early, last]), tmp_path / "b", slice(len(later), None), *flags)
    fitted = fit(ours, short(ours, 4 if "--undirected" in flags else 40, at=1), tmp_path / "run")
    assert "--undirected" in flags or auc(ours, fitted.valid_logits) > 0.9
    expected = answers(tmp_path / "run", ours)
    np.testing.assert_allclose(answers(tmp_path / "run", theirs), expected, atol=1e-4)
    day = ours.examples.times == CUT - 5
    changed = answers(tmp_path / "run", with_labels(ours, day, 1 - ours.target.codes[day]))
    assert np.allclose(changed[day], expected[day], atol=1e-5) and not np.allclose(changed, expected, atol=1e-3)
    assert set(RunPredictor.open(tmp_path / "run").tables) == {"node"}


def test_without_times_an_edge_reads_the_others_labels_and_never_its_own(tmp_path):
    problem = about_edges(ratings().drop(columns="day"), tmp_path / "a", slice(None))
    assert auc(problem, fit(problem, short(problem, 30), tmp_path / "run").valid_logits) > 0.9
    other = with_labels(problem, 0, 1 - problem.target.codes[0])
    before, after = (
        answers(tmp_path / "run", replace(one, labels=one.labels_for("train"))) for one in (problem, other)
    )
    assert np.array_equal(before[0], after[0]) and not np.array_equal(before, after)
    np.testing.assert_allclose(
        RunPredictor.open(tmp_path / "run").edge_logits(problem.examples.rows), before, atol=1e-4
    )
