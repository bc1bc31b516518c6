"""What a careful user gets with no flags: chance where nothing known tells the label, and what was given is used."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import graphmill as gm

N = 4000
CHANCE = pytest.approx(0.5, abs=0.1)
IDS = np.array([f"n{at}" for at in range(N)])


@pytest.fixture
def random():
    return np.random.default_rng(3)


@pytest.fixture
def job(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    class Job:
        def load(self, *flags, store="s", schema=None, **tables):
            for name, columns in tables.items():
                pd.DataFrame(columns).to_csv(f"{name}.csv", index=False)
            files = [word for name in tables for word in (f"--{name}", f"{name}.csv")]
            if schema:
                (tmp_path / "schema.yaml").write_text(schema)
            outcome = cli("import", store, "--force", *(["--from", "schema.yaml"] if schema else files), *flags)
            assert outcome.status == 0, outcome.stderr
            return self

        def train(self, *flags, store="s"):
            epochs = () if "--epochs" in flags else ("--epochs", 8)
            return cli("gnn", "train", store, "--out", "run", "--force", "--json", *epochs, *flags)

        def predict(self, **options):
            gm.predict("run", "out.parquet", force=True, **options)
            return pd.read_parquet("out.parquet")

    return Job()


def noise(random, count=N, each=3):
    return {"source": random.choice(IDS[:count], each * count), "target": random.choice(IDS[:count], each * count)}


def collections(random, delay=30, welcome=-1):
    """Every account is welcomed, and a collector calls on the bad ones `delay` days after their date."""
    joined, bad = random.integers(10, 900, N), random.random(N) < 0.5
    edges = {"source": ["desk"] * N + ["collector"] * bad.sum(), "target": [*IDS, *IDS[bad]]}
    edges["time"] = [*(joined + welcome), *(joined[bad] + delay)]
    nodes = {"id": [*IDS, "desk", "collector"], "time": [*joined, 0, 0], "x": [*random.normal(size=N).round(3), 0, 9]}
    return edges, nodes | {"label": [*bad.astype(int).astype(str), "", ""]}


@pytest.mark.parametrize(
    ("delay", "importing", "training"),
    [(30, [], []), (0, [], []), (30, ["--split", "random"], []), (30, ["--undirected"], ["--model", "gcn"])],
)
def test_later_edges_do_not_give_a_nodes_label_away(job, random, delay, importing, training):
    edges, nodes = collections(random, delay)
    job.load("--time", "time", *importing, edges=edges, nodes=nodes)
    assert job.train(*training).json["test_auc"] == CHANCE
    assert job.train(*training, "--as-of", "end").json["test_auc"] > 0.8


def test_edges_without_times_are_as_old_as_their_source(job, random):
    joined, bad = random.integers(10, 900, N), random.random(N) < 0.5
    notes = [f"note{at}" for at in range(2 * N)]
    nodes = {"id": [*IDS, *notes], "time": [*joined, *(joined - 5), *(joined + 5)], "x": [0] * (2 * N) + [*(9 * bad)]}
    nodes["label"] = [*bad.astype(int).astype(str), *[""] * len(notes)]
    job.load("--time", "time", edges={"source": notes, "target": [*IDS, *IDS]}, nodes=nodes)
    assert job.train().json["test_auc"] == CHANCE


@pytest.mark.parametrize(("importing", "training"), [(["--split", "time"], []), ([], ["--temporal", "recent"])])
def test_where_only_edges_have_times_it_asks_when_the_labels_hold(job, random, importing, training):
    edges, nodes = collections(random, 2000)
    del nodes["time"]
    job.load("--time", "time", *importing, edges=edges, nodes=nodes)
    assert "Say when the labels hold" in job.train(*training).error
    assert job.train(*training, "--as-of", 1500).json["test_auc"] == CHANCE
    rows = job.predict(as_of="end")
    assert (rows.probability != job.predict().probability).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("where", ["import", "train", "train, as numbers"])
def test_customers_dated_by_signing_up_need_a_time_for_their_labels(job, random, where):
    edges, nodes = collections(random, 30, welcome=1)
    nodes["reviewed"], nodes["closed"] = np.add(nodes["time"], 29), np.add(nodes["time"], 30)
    for columns, name in (
        () if "numbers" in where else [(edges, "time"), *((nodes, one) for one in [*nodes][1:2] + [*nodes][4:])]
    ):
        columns[name] = np.datetime64("2023-01-01") + np.array(columns[name])
    job.load("--time", "time", edges=edges, nodes=nodes)
    assert f"{N:,} of the {N:,} labelled nodes have no edge before their own time" in job.train().error
    for column, expected in ("reviewed", CHANCE), ("Closed", pytest.approx(1, abs=0.01)):  # That very day counts.
        if where == "import":
            job.load("--time", "time", "--as-of", column, edges=edges, nodes=nodes)
        assert job.train(*([] if where == "import" else ["--as-of", column])).json["test_auc"] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--as-of", "tim"], "no column of times 'tim'"),
        (["--as-of", "2024-01-01"], "some are dates and some are numbers"),
        (["--as-of", "01/02/2024"], "neither a number nor a date"),
        (["--model", "gcn_cv"], "gcn_cv cannot keep later edges from an example"),
    ],
)
def test_what_cannot_keep_the_future_out_is_refused(job, random, flags, message):
    edges, nodes = collections(random)
    assert message in job.load("--time", "time", edges=edges, nodes=nodes).train(*flags).error


def test_a_partition_keeps_later_edges_from_dated_nodes_as_its_store_does(job, random, cli):
    edges, nodes = collections(random)
    job.load("--time", "time", edges=edges, nodes=nodes)
    assert cli("partition", "s", "--parts", 2, "--out", "parts").status == 0
    assert job.train(store="parts").json["test_auc"] == pytest.approx(job.train().json["test_auc"], abs=0.01)
    assert job.train("--as-of", "end", store="parts").json["test_auc"] > 0.99


def test_nodes_that_are_all_dated_after_their_edges_do_not_train_without_a_graph(job, random):
    edges, nodes = collections(random)
    nodes["time"] = [2000] * len(nodes["id"])
    job.load("--time", "time", "--split", "random", edges=edges, nodes=nodes)
    assert f"only 0 of the {N:,} labelled nodes have an edge from a node that is dated before" in job.train().error


def test_a_new_store_without_the_times_is_refused(job, random):
    edges, nodes = collections(random)
    assert job.load("--time", "time", edges=edges, nodes=nodes).train("--epochs", 1).status == 0
    job.load("--node-time", "time", store="new", edges=edges, nodes=nodes)
    with pytest.raises(gm.InputError, match="has no times for edge"):
        job.predict(store="new")


@pytest.mark.parametrize("flags", [["--model", "gcn"], ["--split", "random"]])
def test_later_edges_do_not_give_an_edges_label_away(job, random, flags):
    edges, nodes = collections(random, welcome=0)
    edges["source"][:N] = random.choice(IDS, N)
    edges["fraud"] = nodes["label"][:N] + [""] * (len(edges["time"]) - N)
    job.load("--time", "time", "--edge-label", "fraud", edges=edges, nodes={"id": nodes["id"], "x": nodes["x"]})
    assert job.train(*flags).json["test_auc"] == CHANCE
    assert job.train(*flags, "--as-of", "end").json["test_auc"] > 0.75


def purchases(random):
    user, item = np.divmod(random.choice(300 * 300, N, replace=False), 300)
    return {"user": user, "item": item}


def test_a_table_that_holds_most_links_reversed_does_not_give_them_away(job, random):
    buys = purchases(random)
    schema = """edges:
      - {file: buys.csv, source: user, relation: buys, target: item}
      - {file: sold.csv, source: item, relation: sold_to, target: user}"""
    job.load(schema=schema, buys=buys, sold={"item": buys["item"][120:], "user": buys["user"][120:]})
    outcome = job.train("--task", "link", "--edge-type", "buys", "--epochs", 20)
    assert "edges between the ends of a held-out link (left out)" in outcome.stderr
    assert outcome.json["test_auc"] == pytest.approx(0.5, abs=0.06)


def test_nodes_dated_after_the_split_say_nothing_of_held_out_links(job, random):
    """Each purchase has a review, which is dated, and whose edges are not. Items to come are no candidates."""
    schema = """
    nodes: {review: {file: reviews.csv, time: day}, item: {file: items.csv, time: day}}
    edges:
      - {file: buys.csv, source: user, relation: buys, target: item, time: day}
      - {file: wrote.csv, source: review, relation: by, target: user}
      - {file: about.csv, source: review, relation: of, target: item}"""
    buys, found = purchases(random) | {"day": np.arange(N) // 40 + 1}, []
    for last_review, to_come in (N, 0), (N * 85 // 100, 50):
        reviews = pd.DataFrame(buys).assign(review=range(N), stars=np.arange(N) % 5)[:last_review]
        items = {"id": range(300 + to_come), "day": [0] * 300 + [999] * to_come, "size": np.arange(300 + to_come) % 7}
        tables = {"wrote": reviews[["review", "user"]], "about": reviews[["review", "item"]], "items": items}
        job.load(schema=schema, buys=buys, reviews=reviews[["review", "day", "stars"]], **tables)
        flags = "--task", "link", "--edge-type", "buys", "--learn-rows", "featureless", "--epochs", 1
        found.append({key: value for key, value in job.train(*flags).json.items() if key.startswith("test_")})
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_a_links_score_is_no_probability(job, random):
    buys = purchases(random)
    job.load("--two-sided", edges=buys | {"item": buys["item"] // 4 * 4 + buys["user"] % 4})
    assert job.train("--task", "link").status == 0
    scores = job.predict(top_k=300, keep_known=True).score
    assert scores.min() < 0 and scores.max() > 1


@pytest.mark.parametrize(
    ("importing", "training"),
    [([], []), (["--feature-type", "bfloat16"], []), ([], ["--preset", "large", "--epochs", 20])],
)
def test_one_wild_test_row_spoils_nothing(job, random, importing, training):
    label, split = random.integers(2, size=N), random.choice(["train", "valid", "test"], N, p=[0.6, 0.2, 0.2])
    edges, income = noise(random), random.normal(size=N) + 2 * label
    income[np.flatnonzero((split == "test") & np.isin(IDS, edges["source"]))[0]] = 1e8
    job.load(*importing, edges=edges, nodes={"id": IDS, "income": income, "label": label, "split": split})
    assert job.train(*training).json["valid_auc"] > 0.89


@pytest.mark.parametrize(
    ("rare", "common", "flags", "positive"),
    [
        ("abuse", "ok", [], "abuse"),
        ("no", "yes", [], "yes"),
        ("not paid", "paid", [], "paid"),
        ("0", "1", [], "1"),
        ("f", "m", [], "f"),
        ("abuse", "ok", ["--positive", "OK"], "ok"),
    ],
)
def test_the_positive_class_is_the_named_the_conventional_or_the_rarer_one(job, random, rare, common, flags, positive):
    x = random.normal(size=N)
    label = pd.Series(np.where(x + random.normal(size=N) > 1.8, rare, common), IDS)
    outcome = job.load(edges=noise(random), nodes={"id": IDS, "x": x, "label": label.to_numpy()}).train(*flags)
    assert str(outcome.json["positive"]) == positive and "the positive class is" in outcome.stderr
    rows = job.predict(split="test")
    truth = label[rows.id] == positive
    assert outcome.json["test_f1"] == pytest.approx(metrics.f1_score(truth, rows.prediction.astype(str) == positive))
    assert outcome.json["test_ap"] == pytest.approx(metrics.average_precision_score(truth, rows.probability), abs=1e-3)
    assert outcome.json["test_auc"] > 0.8


def test_a_positive_class_that_there_is_not_is_refused(job, random):
    job.load(edges=noise(random), nodes={"id": IDS, "x": np.arange(N) % 7, "label": random.choice(["a", "b"], N)})
    assert "is neither of the two classes" in job.train("--positive", "c").error


@pytest.mark.parametrize(
    ("end", "with_x", "timed", "flags"),
    [("target", True, False, []), ("source", False, False, []), ("source", True, True, ["--model", "gat"])],
)
def test_a_node_reads_its_edges_features(job, random, end, with_x, timed, flags):
    label, joined = random.integers(2, size=N), random.integers(10, 900, N) * timed
    ends = {"source": np.full(3 * N, "bank"), "target": np.full(3 * N, "bank"), end: np.repeat(IDS, 3)}
    edges = ends | {
        "amount": 900 * np.repeat(label, 3) + random.integers(99, size=3 * N),
        "time": np.repeat(joined, 3) - 1,
    }
    nodes = {"id": IDS, "label": label} | ({"x": random.normal(size=N)} if with_x else {})
    times = ["--time", "time"] if timed else []
    job.load("--edge-features", "amount", *times, edges=edges, nodes=nodes | ({"time": joined} if timed else {}))
    results = job.train(*flags).json
    rows = job.predict(split="test")
    assert metrics.roc_auc_score(pd.Series(label, IDS)[rows.id], rows.probability) > 0.99 < results["test_auc"]
    assert job.train(*flags, "--no-edge-features").json["test_auc"] == CHANCE


@pytest.mark.parametrize("timed", [False, True])
def test_links_are_told_by_their_ends_other_edges_features(job, random, timed):
    """Users and items have too few links to find their kind from those, but each link names it."""
    user = random.integers(1500, size=N)
    edges = {"user": user, "item": random.integers(300, size=N) * 4 + user % 4, "shelf": np.array([*"abcd"])[user % 4]}
    times = ["--time", "day"] if timed else []
    job.load("--two-sided", "--edge-features", "shelf", *times, edges=edges | {"day": random.integers(100, size=N)})
    with_them, without = (
        job.train("--task", "link", *flags).json["test_auc"] for flags in ([], ["--no-edge-features"])
    )
    assert with_them > max(0.78, without + 0.08)


def test_what_a_model_cannot_use_is_named(job, random):
    edges = noise(random) | {"amount": random.random(3 * N), "trust": random.random(3 * N)}
    nodes = {"id": IDS, "x": random.normal(size=N), "label": random.integers(2, size=N)}
    job.load("--edge-features", "amount", "--weight", "trust", edges=edges, nodes=nodes)
    said = job.train("--model", "gcn_ns", "--epochs", 1).stderr
    assert "its edges have features, which gcn_ns cannot use" in said and "weights are not used" in said


@pytest.mark.parametrize("rule", ["a threshold", "a product", "the neighbours"])
def test_with_few_labels_gcn_is_kept_only_where_averaging_helps(job, random, rule):
    count, (x, y), label = 1000, random.normal(size=(2, 1000)), random.integers(2, size=1000)
    edges = noise(random, count, 10)
    if rule == "the neighbours":
        source = random.integers(count, size=10 * count)
        target = np.array([random.choice(np.flatnonzero(label == label[node])) for node in source])
        edges, x = {"source": IDS[source], "target": IDS[target]}, x + label
    else:
        x, label = (x + 4 * label, label) if rule == "a threshold" else (x, (x * y > 0).astype(int))
    job.load("--undirected", edges=edges, nodes={"id": IDS[:count], "x": x, "y": y, "label": label})
    results = job.train("--epochs", 60).json
    assert results["settings"]["model"] == ("gcn" if rule == "the neighbours" else "sage")
    assert results["test_auc"] > 0.98


def test_the_default_model_takes_two_types_with_one_type_of_edge_and_few_labels(job, random):
    schema = """
    nodes: {user: users.csv, item: items.csv}
    edges: [{file: likes.csv, source: item, target: user, reverse: false}]"""
    item = random.integers(20, size=200)
    users, items = {"id": range(200), "label": item % 2}, {"id": range(20), "odd": np.arange(20) % 2}
    job.load(schema=schema, users=users, items=items, likes={"item": item, "user": range(200)})
    assert job.train("--epochs", 30).json["test_auc"] == 1
