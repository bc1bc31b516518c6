"""No label among the features, and nothing of held-out rows in how the others are encoded."""

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.ingest.encoding import store_encodings
from graphmill.ingest.recoding import refit_encodings, with_encodings
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.settings.gnn import GnnSettings
from graphmill.tasks.examples.edges import EdgeExamples
from tests.ingest.helpers import features_of

N = 900
EDGES = pd.DataFrame({"from": np.arange(N), "to": np.roll(np.arange(N), 1)})
RNG = np.random.default_rng(5)
COIN, RARE, FIVE = RNG.integers(0, 2, N), (RNG.random(N) < 0.06).astype(int), RNG.integers(0, 5, N)
NOISE, CHANCE, PRICE = RNG.normal(size=N), RNG.random(N), np.exp(RNG.normal(12, 0.5, N)).round()


def left_out(graph):
    return [entry["column"] for entry in graph._report.get("columns_left_out", [])]


def with_column(label, values, **flags):
    columns = values if isinstance(values, dict) else {"suspect": values}
    return gm.from_pandas(EDGES, pd.DataFrame({"id": range(N), "x": CHANCE[::-1], **columns, "label": label}), **flags)


LEAKS = {
    "copy": (COIN, COIN),
    "other names": (FIVE, np.array(list("vwxyz"))[FIVE]),
    "other numbers": (FIVE, np.array([40, 7, 19, 3, 88])[FIVE]),
    "near copy": (COIN, np.where(COIN ^ (CHANCE < 0.015), "shut", "open")),
    "near copy of a rare class": (RARE, RARE ^ (CHANCE < 0.01)),
    "finer states": (COIN, np.array(["new", "live", "lost", "gone"])[2 * COIN + (CHANCE < 0.5)]),
    "copy with gaps": (COIN, np.where(CHANCE < 0.5, COIN, np.nan)),
    "a model's probability": (COIN, np.abs(COIN - CHANCE / 10)),
    "filled for one class": (COIN, np.where(COIN, PRICE, np.nan)),
    "filled for some of one class": (COIN, np.where(COIN & (CHANCE < 0.3), PRICE, np.nan)),
    "filled for one class of five": (FIVE, np.where(FIVE == 3, np.array(["late", "dear"])[COIN], "")),
    "zero but for one class": (RARE, RARE * PRICE),
    "the amount": (PRICE, PRICE),
    "the amount in cents, mostly": (PRICE, np.where(CHANCE < 0.02, 1, PRICE * 100)),
    "its logarithm": (PRICE, np.log(PRICE)),
    "its band": (PRICE, np.array(list("abcd"))[np.digitize(PRICE, [1e5, 2e5, 3e5])]),
}
HONEST = {
    "strong": (COIN, NOISE + 4 * COIN),
    "separates the classes": (COIN, 900 * COIN + 99 * CHANCE),
    "a threshold made the label": ((NOISE > 0).astype(int), NOISE),
    "a good flag": (COIN, np.where(COIN ^ (CHANCE < 0.1), "y", "n")),
    "a screen for a rare class": (RARE * (CHANCE < 0.3), RARE),
    "nearly constant, as the label is": (RARE * (CHANCE < 0.3), (NOISE > 2.3).astype(int)),
    "more often blank in one class": (COIN, np.where(CHANCE < 0.3 + 0.5 * COIN, NOISE, np.nan)),
    "filled thrice": (COIN, np.where(COIN & (np.cumsum(COIN) < 4), NOISE, np.nan)),
    "a trait of one class": (FIVE, FIVE == 2),
    "many towns": (COIN, np.char.add("t", (RNG.integers(0, 30, N) * 2 + COIN).astype(str))),
    "a good estimate": (PRICE, PRICE * (1 + 0.05 * NOISE)),
    "groups far apart": (100 * FIVE + NOISE, np.array(list("abcde"))[FIVE]),
    "both mostly zero": (np.where(CHANCE < 0.1, PRICE, 0), np.where(CHANCE < 0.1, NOISE, 0)),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_column_that_gives_the_label_away_is_left_out_unless_a_flag_names_it(name):
    graph = with_column(*LEAKS[name])
    assert (left_out(graph), features_of(graph).shape) == (["suspect"], (N, 1))
    assert features_of(with_column(*LEAKS[name], feature_columns=["x", "suspect"])).shape[1] > 1


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_column_stays(name):
    assert left_out(with_column(*HONEST[name])) == []


def test_the_label_one_hot_and_copies_of_one_of_several_labels():
    assert left_out(with_column(FIVE, {f"is_{n}": n == FIVE for n in range(5)})) == [f"is_{n}" for n in range(5)]
    nodes = pd.DataFrame(
        {"id": range(N), "a": COIN, "b": RARE, "was_b": np.where(RARE, "y", "n"), "x": NOISE + 3 * COIN}
    )
    assert left_out(gm.from_pandas(EDGES, nodes, label="a,b")) == ["was_b"]


def test_leaks_are_named_on_edges_and_in_a_table_of_features(imported):
    frame = EDGES.assign(fee=NOISE, refund=np.where(COIN, PRICE, np.nan), fraud=COIN)
    assert imported("--edge-label", "fraud", edges=frame.to_csv(index=False)).edges.columns["feat"].shape == (N, 1)
    entry = {"column": "refund", "of": "edges", "reason": "is filled for one class only"}
    assert imported.summary["report"]["columns_left_out"] == [entry]
    assert "column 'refund': is filled for one class only" in imported.notices
    tables = {"nodes": {"label": COIN}, "features": {"x": NOISE, "y": 1 - COIN}}
    files = {name: pd.DataFrame(table).to_csv(index_label="id") for name, table in tables.items()}
    assert left_out(imported(edges=EDGES.to_csv(index=False), **files)) == ["y"]


def test_only_training_rows_are_judged_and_few_are_no_evidence():
    split = np.where(np.arange(N) < 30, "train", np.where(CHANCE < 0.5, "valid", "test"))
    assert left_out(with_column(COIN, {"suspect": np.where(split == "train", FIVE % 2, COIN), "split": split})) == []
    assert left_out(with_column(COIN, {"suspect": np.where(split == "train", COIN, FIVE % 2), "split": split})) == [
        "suspect"
    ]
    assert left_out(with_column(np.where(np.arange(N) < 8, COIN, np.nan), COIN)) == []


def test_no_column_of_noise_is_left_out():
    rng = np.random.default_rng(0)
    for rows in (12, 40, 200):
        cells = np.where(rng.random((rows, 300)) < rng.random(300), rng.integers(0, 3, (rows, 300)), np.nan)
        nodes = pd.DataFrame(cells).add_prefix("c").assign(id=range(rows), label=rng.integers(0, 2, rows))
        assert left_out(gm.from_pandas(EDGES[:1].clip(0, 1), nodes)) == []


def random_columns(rng, count=N, wild=False):
    columns = {
        "size": rng.normal(size=count) * (1e9 if wild else 1),
        "age": np.where(rng.random(count) < 0.2 * wild, np.nan, rng.integers(18, 90, count)),
        "plan": rng.choice(["free", "pro", *(["new", ""] if wild else [])], count),
    }
    return pd.DataFrame(columns)


def changed(table, rows, seed):
    table = table.copy()
    for name, values in random_columns(np.random.default_rng(seed), len(table), wild=True).items():
        if name in table:
            table[name] = table[name].where(~rows, values)
    return table


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [["size", "age"], ["size", "age", "plan"]])
@pytest.mark.parametrize("flags", [{}, {"time": "day"}, {"as_of": "day"}])
def test_held_out_nodes_do_not_change_the_others(seed, columns, flags):
    rng = np.random.default_rng(seed)
    nodes = random_columns(rng)[columns].assign(
        id=range(N), day=rng.integers(0, 99, N), label=np.where(CHANCE < 0.8, COIN, np.nan)
    )
    before = gm.from_pandas(EDGES, nodes, **flags)
    hidden = np.isin(np.arange(N), np.r_[before.splits["valid"], before.splits["test"]])
    if flags:
        hidden |= nodes.day > nodes.day[before.splits["train"]].max()
    after = gm.from_pandas(EDGES, changed(nodes, hidden, seed), **flags)
    assert store_encodings(after) == store_encodings(before)
    assert np.array_equal(features_of(after)[~hidden], features_of(before)[~hidden])
    assert "plan" not in columns or np.abs(features_of(after)).max() < 100
    seen = {"node": np.flatnonzero(~hidden)}
    assert with_encodings(after, refit_encodings(after, seen, {})) is after


@pytest.mark.parametrize("flags", [{}, {"undirected": True}, {"time": "day"}, {"edge_split": "part"}])
def test_held_out_edges_do_not_change_the_others(flags):
    rng = np.random.default_rng(0)
    edges = pd.concat([EDGES, random_columns(rng)], axis=1).assign(
        day=rng.integers(0, 99, N), y=np.where(CHANCE < 0.8, COIN, np.nan)
    )
    edges = edges.assign(part=rng.choice(["train", "valid", "test"], N))
    before = gm.from_pandas(edges, edge_label="y", **flags)
    rule = "time" if "time" in flags else "given" if "edge_split" in flags else "random"
    settings = GnnSettings(task="edge", split=rule, split_fractions=(0.8, 0.1, 0.1))
    trained = EdgeExamples(before, "edge", settings).splits["train"]
    hidden = ~np.isin(np.arange(N), before.edges.columns["row"][trained])
    after = gm.from_pandas(changed(edges, hidden, 1), edge_label="y", **flags)
    assert np.array_equal(after.edges.columns["feat"][trained], before.edges.columns["feat"][trained])
    assert with_encodings(after, refit_encodings(after, {}, {"edge": trained})) is after


def test_what_is_dated_after_the_cut_of_links_does_not_change_the_rest():
    rng, late = np.random.default_rng(0), np.arange(N) >= 0.85 * N
    edges = pd.concat([EDGES, random_columns(rng)], axis=1).assign(day=range(N))
    nodes = random_columns(rng).assign(id=range(N), day=range(N))
    flags = {"time": "day", "edge_features": "size,age,plan"}
    before, after = (
        gm.from_pandas(edges, nodes, **flags),
        gm.from_pandas(changed(edges, late, 1), changed(nodes, late, 2), **flags),
    )
    assert store_encodings(after) == store_encodings(before)
    assert store_encodings(gm.from_pandas(changed(edges, np.roll(late, -1), 1), nodes, **flags)) != store_encodings(
        before
    )


def test_a_refit_equals_an_import_of_those_rows_and_loses_nothing_of_the_others():
    early = np.arange(N) < 300
    nodes = changed(random_columns(np.random.default_rng(0)), ~early, 1).assign(id=range(N))
    nodes["size"] = nodes["size"].clip(-1e3, 1e3)
    whole = gm.from_pandas(EDGES, nodes)
    narrow = gm.from_pandas(EDGES, nodes.assign(label=COIN, split=np.where(early, "train", "test")))
    refitted = with_encodings(whole, refit_encodings(whole, {"node": np.flatnonzero(early)}, {}))
    np.testing.assert_allclose(features_of(refitted), features_of(narrow), atol=1e-3)
    np.testing.assert_allclose(
        features_of(with_encodings(narrow, store_encodings(whole))), features_of(whole), atol=1e-5
    )


def test_small_values_survive_beside_huge_ones_and_are_rounded_alike_whatever_is_held_out():
    nodes = pd.DataFrame({"id": range(N), "x": NOISE, "plan": FIVE.astype(str), "label": COIN})
    nodes["split"] = np.where(np.arange(N) < 800, "train", "test")

    def translated(x):
        return features_of(with_encodings(gm.from_pandas(EDGES, nodes.assign(x=x), categorical="plan"), ours))

    graph = gm.from_pandas(EDGES, nodes, categorical="plan")
    ours, huge = store_encodings(graph), CHANCE < 0.3
    assert "uncoded" not in graph.columns
    np.testing.assert_allclose(translated(np.where(huge, 1e7, NOISE))[~huge], features_of(graph)[~huge], atol=1e-5)
    assert np.array_equal(translated(NOISE + 1)[:-1], translated(np.r_[NOISE[:-1] + 1, 1e9])[:-1])


def test_a_node_without_a_row_keeps_its_zeros_under_any_encoding():
    nodes = random_columns(np.random.default_rng(0)).assign(id=range(N))[:-1]
    ours, theirs = gm.from_pandas(EDGES, nodes), gm.from_pandas(EDGES, nodes.assign(age=nodes.age + 50))
    assert not features_of(with_encodings(theirs, store_encodings(ours)))[-1].any()
    assert with_encodings(ours, refit_encodings(ours, {"node": np.arange(N)}, {})) is ours


def test_a_held_out_outlier_does_not_flatten_narrow_features(imported, write):
    nodes = pd.DataFrame(
        {"id": range(N), "x": np.r_[1e8, NOISE[1:]], "label": COIN, "split": ["test"] + ["train"] * (N - 1)}
    )
    graph = imported("--feature-type", "int8", edges=EDGES.to_csv(index=False), nodes=nodes.to_csv(index=False))
    np.testing.assert_allclose(np.asarray(graph.columns["feat"])[1:, 0], NOISE[1:], atol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_columns_changes_no_store(imported, tmp_path, seed):
    rng = np.random.default_rng(seed)
    nodes = random_columns(rng, wild=seed > 1).assign(x10=NOISE, x2=CHANCE, id=range(N), label=COIN)
    nodes = nodes.drop(columns="plan") if seed % 2 else nodes
    edges, digests = pd.concat([EDGES, random_columns(rng)], axis=1).assign(y=RARE), set()
    for _ in range(3):
        nodes, edges = (table[rng.permutation(table.columns)] for table in (nodes, edges))
        gm.from_pandas(edges, nodes, edge_label="y").save(tmp_path / "frames", force=True)
        files = {"edges": edges.to_csv(index=False), "nodes": nodes.to_csv(index=False)}
        digests |= {gm.open(tmp_path / "frames").digest, imported("--edge-label", "y", **files).digest}
    assert len(digests) == 1


def test_a_run_reads_another_frame_by_name_or_refuses(tmp_path):
    nodes = pd.DataFrame({"id": range(N), "age": NOISE + 2 * COIN, "spend": CHANCE, "plan": FIVE, "label": COIN})

    def predictions(graph):
        graph.save(tmp_path / "other", force=True)
        return RunPredictor.open(tmp_path / "run", tmp_path / "other").predictions(range(N))["score"].to_numpy()

    first = gm.from_pandas(EDGES, nodes, categorical="plan")
    first.save(tmp_path / "store")
    gm.train(tmp_path / "store", tmp_path / "run", epochs=2)
    expected = predictions(first)
    for other in (nodes, nodes.assign(plan=[f"{code}.0" for code in FIVE])):
        graph = gm.from_pandas(EDGES, other, feature_columns="spend,age", categorical="plan", seed=3)
        np.testing.assert_allclose(predictions(graph), expected, atol=1e-5)
    for graph, cause in (
        (gm.from_pandas(EDGES, nodes.rename(columns={"age": "agf"}), categorical="plan"), "no number feature 'age'"),
        (gm.from_pandas(EDGES, nodes.assign(plan=FIVE + 10), categorical="plan"), "none of those that the run"),
        (gm.from_pandas(EDGES[1:], nodes, categorical="plan", undirected=True), "without --undirected"),
        (gm.from_arrays(EDGES["from"], EDGES["to"], features=features_of(first)), "came from an array"),
    ):
        with pytest.raises(gm.InputError, match=cause):
            predictions(graph)


def test_the_digest_covers_the_encoding(imported):
    digests = {imported(edges="0,1\n", nodes=f"id,{name}\n0,1\n1,2\n").digest for name in ("age", "spend")}
    assert len(digests) == 2
