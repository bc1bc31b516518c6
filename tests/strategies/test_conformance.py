"""Under every strategy, three real ranks reach the weights, the figures and the predictions of one process.

Starting ranks takes far longer than these cases do, so one job runs them all, and the tests read its results.
"""

import os
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import graphmill as gm
from graphmill.ingest.synthetic_molecules import molecule_tables
from graphmill.partition.writer import write_partition
from graphmill.runtime.ranks import run_job
from graphmill.runtime.run_folder import AUTO, COMPLETION, RunFolder
from graphmill.store import NODE, Categories
from graphmill.training.auto.files import AutoFolder
from tests import databases
from tests.completion.conftest import by_time, events, saved, world
from tests.graphs import learnable_graph, to_sparse
from tests.sources.contract import reference_graph
from tests.strategies import table
from tests.strategies.cases import CASES, EVALUATED, GRAPHS, SEARCHED, SEARCHES, Request, as_in_tests, run_cases

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def _every_rank_finds_the_cases_and_the_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("GRAPHMILL_MODELS", ",".join(map(str, (ROOT / "examples/models").glob("*.py"))))
        yield


def labelled(graph, labels):
    return replace(graph, node_sets={NODE: replace(graph.nodes, columns=graph.columns | {"label": labels})})


@pytest.fixture(scope="module")
def stores(shop):
    return stores_of(shop)


@cache  # The tests across machines use them too.
def stores_of(shop):
    dense = learnable_graph()
    dense.edges.columns["weight"] = np.random.default_rng(0).random(dense.num_edges, np.float32)
    columns = dense.columns | {"feat": to_sparse(dense.columns["feat"].clip(0))}
    graphs = {
        "dense": (dense, 2, 3),
        "sparse": (replace(dense, node_sets={NODE: replace(dense.nodes, columns=columns)}), 2, 3, 5),
        "bare": (replace(dense, node_sets={NODE: replace(dense.nodes, columns={"label": columns["label"]})}), 2, 3),
        "numbers": (labelled(dense, dense.columns["feat"][:, 0] * 3), 4),
        "several": (labelled(dense, Categories((dense.columns["feat"][:, :3] > 0).astype(np.int8), np.arange(3))), 2),
        "reference": (reference_graph(), 2),
        "sparse reference": (reference_graph(sparse=True), 5),
    }
    for name, (graph, *counts) in graphs.items():
        graph.save(shop.folder / name)
        for parts in counts:
            write_partition(shop.folder / name, shop.folder / f"{name}-{parts}", parts)
    shutil.move(databases.store_of(databases.shop(customers=150), shop.folder / "tables"), shop.folder / "database")
    tables, flags = molecule_tables(0.06, 0), {"graph_id": "molecule", "label": "active", "undirected": True}
    gm.from_arrow(tables["bonds"], tables["atoms"], graphs=tables["molecules"], **flags).save(shop.folder / "molecules")
    saved(shop.folder / "world", *world(), typed=True)
    saved(shop.folder / "events", *by_time(events()))
    wanted = {(case.store, case.parts) for case in CASES.values()}
    wanted |= {(SEARCHES[name].store, parts) for name, parts in SEARCHED}
    for name, parts in sorted(one for one in wanted if one[0] not in GRAPHS):
        store = shop.folder / name if (shop.folder / name).exists() else shop[name]
        if parts:
            write_partition(store, shop.folder / f"{name}-{parts}", parts)
    return shop.folder


@pytest.fixture(scope="module")
def found(stores, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphmill.support.threads._chosen", None)
        return run_job(run_cases, Request(stores, tmp_path_factory.mktemp("together")), procs=3, timeout=120)


@pytest.mark.parametrize("name", ["dense-3", "sparse-5", "dense-2", "sparse"])
def test_samples_rows_and_inference_are_the_whole_graphs_and_the_cache_saves_bytes(found, name):
    (without_cache, with_cache), on_disk = found[name]
    assert with_cache < 0.75 * without_cache
    assert on_disk == [False, False, True, False, True]


@pytest.mark.parametrize("name", CASES)
def test_it_reaches_the_weights_and_figures_of_one_process(found, stores, tmp_path, monkeypatch, name):
    monkeypatch.setattr("graphmill.training.gnn.strategy.is_large", lambda _: name == "sampled validation")
    case, three = CASES[name], found["runs"][name]
    one, near = gm.train(stores / case.store, tmp_path / "one", **case.settings), 1e-4 if case.store in GRAPHS else 2e-3
    assert (three["ranks"], three["strategy"], three["steps"]) == (3, case.strategy, one["steps"])
    assert (three["settings"], three.get("baselines", {})) == (one["settings"], one["baselines"])
    for key in ["loss", "valid_loss", *(key for key in one if key.startswith("test_") and one[key] is not None)]:
        assert three[key] == pytest.approx(one[key], abs=near), key
    runs = [RunFolder(Path(results["run"])) for results in (three, one)]
    for ours, theirs in zip(*(run.read_log() for run in runs), strict=True):
        assert ours == pytest.approx(theirs, abs=near)
    ours, theirs = (run.read_checkpoint() for run in runs)
    for key in theirs.weights:
        np.testing.assert_allclose(ours.weights[key], theirs.weights[key], atol=min(near, 2e-4), err_msg=key)
    histories = [key for key in theirs.optimizer if "history" in key]
    assert ours.optimizer.keys() == theirs.optimizer.keys() and bool(histories) == case.strategy.endswith("History")
    for key in histories:
        np.testing.assert_allclose(ours.optimizer[key], theirs.optimizer[key], atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_it_predicts_what_one_process_does_on_the_store(found, stores, tmp_path, name):
    case, run = CASES[name], found["runs"][name]["run"]
    for number, query in enumerate(case.queries):
        gm.predict(run, out := tmp_path / f"{number}.parquet", store=stores / case.store, **query)
        one, three = pq.read_table(out), pq.read_table(f"{run} {number}.parquet")
        assert three.schema == one.schema and three["id"] == one["id"]
        for column in {"score", "embedding"} & set(one.column_names):
            np.testing.assert_allclose(three[column].to_pylist(), one[column].to_pylist(), atol=1e-4)


@pytest.mark.parametrize("name", EVALUATED)
def test_it_evaluates_a_run_as_its_training_did(found, name):
    trained = found["runs"][name]
    metric = f"test_{trained['settings']['metric']}"
    assert trained["evaluated"][metric] == pytest.approx(trained[metric], abs=1e-6)


@pytest.fixture(scope="module")
def searched_alone(stores, tmp_path_factory):
    @cache
    def search(name):
        with pytest.MonkeyPatch.context() as patch:
            as_in_tests(patch)
            return gm.train(stores / SEARCHES[name].store, tmp_path_factory.mktemp("one"), **SEARCHES[name].flags)

    return search


@pytest.mark.parametrize(("name", "parts"), SEARCHED)
def test_a_search_on_ranks_finds_what_one_process_does_on_the_store(found, searched_alone, name, parts):
    case, three, one = SEARCHES[name], found["searches"][name, parts], searched_alone(name)
    assert (three["ranks"], three["model"], three["examples"]) == (3, one["model"], one["examples"])
    for ours, theirs in zip(three["tried"], one["tried"], strict=True):
        near, key = 0.01 if "network" in {line["kind"] for line in one["tried"]} else 1e-9, f"valid_{one['metric']}"
        near = 0 if ours["kind"] in ("trees", "baseline") else near
        assert (ours["model"], ours[key]) == (theirs["model"], pytest.approx(theirs[key], abs=near))
    metric = "mrr" if case.task == COMPLETION else f"test_{one['metric']}"
    assert three["evaluated"][metric] == three[metric] == pytest.approx(one[metric], abs=0.01)
    assert three["baselines"] == one["baselines"]
    paths = [Path(results["run"]) for results in (three, one)]
    if case.task == AUTO:
        ours, theirs = map(AutoFolder, paths)
        assert ours.read_features()[0] == theirs.read_features()[0]
        assert pq.read_table(ours.examples) == pq.read_table(theirs.examples)
        return
    for trial in (line["model"] for line in one["tried"] if case.task == "graphs" and line["kind"] == "network"):
        ours, theirs = (RunFolder(path / "trials" / trial).read_model() for path in paths)
        for key in theirs:  # The fused step adds the same terms in the same order.
            np.testing.assert_allclose(ours[key], theirs[key], 0, 0 if trial == "gin" else 1e-4, err_msg=key)
    ours, theirs = (RunFolder(path).read_model() for path in paths)  # the counts, or the rules and their rankers
    assert ours.keys() == theirs.keys()
    for key in theirs:
        if key.endswith("vectors/low rank"):  # Their signs mean nothing.
            ours[key], theirs[key] = ours[key] @ ours[key].T, theirs[key] @ theirs[key].T
        np.testing.assert_allclose(ours[key], theirs[key], atol=1e-3 if "networks" in key else 1e-5, err_msg=key)


@pytest.mark.parametrize(("name", "parts"), SEARCHED)
def test_a_search_predicts_on_ranks_what_one_process_does(found, stores, name, parts):
    case, run = SEARCHES[name], found["searches"][name, parts]["run"]
    for number, query in enumerate(case.queries):
        together = pq.read_table(f"{run} {number}.parquet").to_pydict()
        for source in [None, stores / case.store][: 1 + bool(parts and not number)]:  # A lone process joins the parts.
            alone = gm.predict(run, store=source, **query).to_pydict()
            near = {key: pytest.approx(alone[key], abs=1e-4) for key in alone.keys() & {"score", "probability"}}
            assert together == alone | near and together["score"]


def test_the_manual_has_the_table_of_what_is_tested():
    assert table.markdown() in table.PAGE.read_text(), "Run `python -m tests.strategies.table`."


def test_the_ranks_say_what_they_divided_and_fetched(found):
    own_choices = {"a part a rank": "layers", "uneven parts": "seeds", "history on parts": "layers"}
    for name, case in CASES.items():
        results, divided = found["runs"][name], case.divided or own_choices.get(name)
        assert divided is None or results["divided"] == divided, name
        if case.strategy.startswith("Partitioned"):
            assert results["fetched_bytes_per_step"] > 0, name
            cached = case.strategy in ("PartitionedStack", "PartitionedPlain") and case.resources.cache != 0
            assert bool(results["cache_hit_rate"]) == cached, name


@pytest.mark.parametrize("name", ["a part a rank", "history on parts", "rows and features"])
def test_a_checkpoint_reopens_at_another_number_of_ranks_and_parts(found, stores, tmp_path, cli, name):
    run = shutil.copytree(found["runs"][name]["run"], tmp_path / "run")
    assert cli("info", run, "--json").json["store_problem"] is None
    gm.train(stores / "dense-2", run, resume=True, max_steps=8)
    resumed = gm.train(stores / "dense", run, resume=True, max_steps=10)
    unbroken = gm.train(stores / "dense", tmp_path / "unbroken", **CASES[name].settings | {"max_steps": 10})
    assert resumed["steps"] == 10 and resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-4)
    assert "holds other data" in cli("gnn", "train", stores / "sparse-2", "--out", run, "--resume").error
    assert cli("info", stores / "dense-2", "--verify", "--json").json["parts"] == 2
