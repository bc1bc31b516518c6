"""Properties of every task and model, from tables to predictions: nothing later, and no held-out row, has a say."""

import contextlib
import io
import json
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import graphmill as gm
from graphmill.cli.main import main
from graphmill.prediction.gnn.run_predictor import RunPredictor
from graphmill.runtime.run_folder import RunFolder

DAYS, FIXED = 40, 24
FIRST_DAY = np.datetime64("2025-01-01")
COMMON = {"hidden": 8, "max_steps": 3, "batch_size": 32, "lr": 0.03}


def accounts(random, names, first=1):
    size = len(names)
    joined, income = random.integers(first, DAYS, size), random.normal(size=size).round(3)
    columns = {"joined": joined, "scored": joined + 3, "income": np.where(random.random(size) < 0.1, np.nan, income)}
    return pd.DataFrame(
        {"id": names, **columns, "plan": random.choice(list("ab"), size), "bad": random.integers(2, size=size)}
    )


def payments(random, names, size, prefix, first=0, targets=None):
    """Days tie, pairs repeat, and an edge may be earlier than its ends."""
    ends = {"src": random.choice(names, size), "dst": random.choice(names if targets is None else targets, size)}
    columns = {"day": random.integers(first, DAYS, size), "amount": random.lognormal(size=size).round(2)}
    columns |= {"trust": random.integers(4, size=size), "fraud": random.integers(2, size=size)}
    return pd.DataFrame({"id": [f"{prefix}{at}" for at in range(size)], **ends, **columns})


def world(seed=0):
    """Shops are dated and have features; their regions, and the edges to both, have neither."""
    random, names = np.random.default_rng(seed), [str(7 * at) for at in range(90)]
    shops = accounts(random, [f"s{at}" for at in range(20)])[["id", "joined", "income"]]
    nodes, paid = accounts(random, names), payments(random, names, 1500, "p")
    nodes.loc[:9, "joined"] = 0
    ends = np.maximum(*(nodes.set_index("id").joined[paid[end]].to_numpy() for end in ("src", "dst")))
    return {
        "accounts": nodes,
        "payments": paid[(paid.day >= ends) | (ends < DAYS - 2)],
        "shops": shops,
        "visits": payments(random, names, 400, "v", targets=shops.id)[["src", "dst"]],
        "regions": pd.DataFrame({"src": random.choice(list("nsew"), 300), "dst": random.choice(names, 300)}),
    }


def with_another_future(tables, seed, day):
    """Of what is dated after `day`, some goes, the rest changes, and more comes. Every node gets another number."""
    random, old, paid = np.random.default_rng([seed, 1]), tables["accounts"], tables["payments"]
    late = old.id[old.joined > day]
    kept, gone = late[::2].tolist(), late[1::2]
    new = accounts(random, [*kept, *(f"new{at}" for at in range(15))], day + 1).assign(plan="c", income=1e7)
    nodes = pd.concat([new, old[old.joined <= day]]).sample(frac=1, random_state=seed)
    early = paid[(paid.day <= day) & ~paid.src.isin(gone) & ~paid.dst.isin(gone)]
    later = payments(random, nodes.id.tolist(), 900, "q", day + 1).assign(amount=lambda rows: rows.amount * 1e5)
    shops = tables["shops"].assign(income=lambda rows: rows.income.where(rows.joined <= day, -1e6))
    visits, regions = tables["visits"], tables["regions"]
    more = payments(random, new.id.tolist(), 50, "w", targets=shops.id)[["src", "dst"]]
    return {
        "accounts": nodes,
        "payments": pd.concat([later, early]),
        "shops": shops[::-1],
        "visits": pd.concat([more, visits[~visits.src.isin(gone)]]),
        "regions": regions[~regions.dst.isin(gone)],
    }


SHAPES = {  # of a schema: what it says of the accounts, of the payments, and whether the other tables are there
    "nodes": ({"label": "bad"}, {"weight": "trust"}, False),
    "undirected": ({"label": "bad"}, {"undirected": True}, False),
    "numbers": ({"label": "income", "feature_columns": ["plan"]}, {}, False),
    "featureless": ({"label": "bad", "feature_columns": []}, {}, False),
    "amounts": ({"label": "bad"}, {"feature_columns": ["amount"]}, False),
    "typed": ({"label": "bad"}, {"feature_columns": ["amount"], "weight": "trust"}, True),
    "edges": ({}, {"label": "fraud", "id": "id", "feature_columns": ["amount"], "weight": "trust"}, False),
    "typed edges": ({}, {"label": "fraud", "id": "id", "feature_columns": ["amount"]}, True),
    "links": ({}, {"feature_columns": ["amount"]}, False),
    "typed links": ({}, {"feature_columns": ["amount"]}, True),
}


class Jobs:
    def __init__(self, folder):
        self.places, self.stores = (folder / str(number) for number in count()), {}

    def store(self, shape, tables, key=None):
        if key is not None and (shape, key) in self.stores:
            return self.stores[shape, key]
        (folder := next(self.places)).mkdir()
        for name, table in tables.items():
            dates = {column: FIRST_DAY + table[column].to_numpy() for column in {"joined", "scored", "day"} & {*table}}
            table.assign(**dates).to_csv(folder / f"{name}.csv", index=False)
        of_nodes, of_edges, typed = SHAPES[shape]
        nodes = {
            "account": {"file": "accounts.csv", "time": "joined", "feature_columns": ["income", "plan"]} | of_nodes
        }
        pays = {"file": "payments.csv", "source": "account", "relation": "pays", "target": "account", "time": "day"}
        edges = [pays | of_edges]
        if typed:
            nodes["shop"] = {"file": "shops.csv", "time": "joined"}
            edges += [{"file": "visits.csv", "source": "account", "target": "shop"}]
            edges += [{"file": "regions.csv", "source": "region", "target": "account", "reverse": False}]
        (folder / "schema.json").write_text(json.dumps({"nodes": nodes, "edges": edges}))
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["import", str(folder / "store"), "--from", str(folder / "schema.json")]) == 0
        self.stores[shape, key] = folder / "store"
        return folder / "store"

    def train(self, store, settings):
        extra = {} if "_" in settings.get("model", "") or settings.get("model") == "node2vec" else {"fanout": [3, 3]}
        return gm.train(store, next(self.places), **(COMMON | extra | settings))

    def predict(self, run, store):
        gm.predict(run["run"], out := next(self.places).with_suffix(".parquet"), store=store)
        table = pd.read_parquet(out)
        return table.set_index(table.id.astype(str))["probability" if "probability" in table else "prediction"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("future"))


MODELS = [{"model": model} for model in ("sage", "gcn", "gat", "gatv2", "gin", "rgcn")]
SAMPLERS = [{"weighted": True}, {"replace": True}, {"sampler": "labor"}, {"weighted": True, "replace": True}]
AS_OF = {"as_of": str(FIRST_DAY + FIXED)}
IN_TIME = [
    *(("nodes", one) for one in (*MODELS, *SAMPLERS, {"temporal": "recent"}, {"model": "gcn", "edge_weights": True})),
    *(("nodes", one) for one in ({"aggregation": "sum"}, {"learn_rows": "all"}, {"as_of": "scored"}, AS_OF)),
    *((shape, {}) for shape in ("undirected", "numbers", "featureless", "amounts", "typed", "typed edges")),
    *(("typed", one) for one in ({"model": "rgcn"}, {"model": "gat"}, AS_OF | {"weighted": True}, {"as_of": "scored"})),
    *(("edges", one) for one in (*MODELS, *SAMPLERS[:3], {"split": "random"}, AS_OF)),
]


def named(case):
    return " ".join(f"{key}={value}" for key, value in case.items()) if isinstance(case, dict) else case


@pytest.mark.parametrize(("shape", "settings"), IN_TIME, ids=named)
def test_nothing_after_an_examples_time_changes_its_prediction(jobs, shape, settings):
    tables, of_edges = world(), "edges" in shape
    run = jobs.train(store := jobs.store(shape, tables, "as it is"), settings)
    before = jobs.predict(run, store)
    for seed, day in (0, FIXED), (1, FIXED + 7):
        changed = with_another_future(tables, seed, day)
        after = jobs.predict(run, jobs.store(shape, changed, seed))
        nodes, edges = changed["accounts"], changed["payments"]
        early = nodes.id[nodes["scored" if settings.get("as_of") == "scored" else "joined"] <= day]
        if of_edges:  # An edge reads its own ends, whatever their dates.
            early = edges.id[(edges.day <= day) & edges.src.isin(early) & edges.dst.isin(early)]
        assert len(early) > 30 and before[early].std() > 1e-4
        np.testing.assert_allclose(after[early], before[early], atol=1e-5)


def test_seeing_everything_fails_that_property(jobs):
    tables = world()
    run = jobs.train(store := jobs.store("nodes", tables, "as it is"), {"as_of": "end"})
    before, after = (
        jobs.predict(run, store),
        jobs.predict(run, jobs.store("nodes", with_another_future(tables, 0, FIXED), 0)),
    )
    early = tables["accounts"].id[lambda _: tables["accounts"].joined <= FIXED]
    assert np.abs(after[early] - before[early]).max() > 1e-2


def with_other_test_rows(tables, shape):
    """The last two days are in every task's test split."""
    nodes, edges, shops = (tables[name].copy() for name in ("accounts", "payments", "shops"))
    late, paid = nodes.joined >= DAYS - 2, edges.day >= DAYS - 2
    nodes.loc[late, ["plan", "bad", "income"]] = "never seen", 1, 1e8
    edges.loc[paid, ["fraud", "amount", "trust"]] = 0, 1e9, 7
    shops.loc[shops.joined >= DAYS - 2, "income"] = -1e8
    if "links" in shape:
        edges.loc[paid, "dst"] = edges.dst[paid].to_numpy()[::-1]
    return tables | {"accounts": nodes, "payments": edges, "shops": shops}


LINKS = {"task": "link", "edge_type": "pays"}
HELD_OUT = [
    *(("nodes", one) for one in (*MODELS, {"weighted": True}, {"learn_rows": "all"}, AS_OF)),
    *((shape, {}) for shape in ("featureless", "amounts", "typed", "typed edges")),
    *(("edges", one) for one in MODELS),
    *(("links", LINKS | one) for one in (*MODELS, {"model": "node2vec"})),
    *(("typed links", LINKS | one) for one in ({}, {"model": "rgcn"})),
]


def assert_same_weights(*runs):
    first, second = (RunFolder(Path(run["run"])).read_model() for run in runs)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)


@pytest.mark.parametrize(("shape", "settings"), HELD_OUT, ids=named)
def test_later_test_rows_leave_the_weights_as_they_were(jobs, shape, settings):
    stores = jobs.store(shape, world(), "as it is"), jobs.store(shape, with_other_test_rows(world(), shape), "test")
    first, second = (jobs.train(store, settings) for store in stores)
    assert first["test_loss"] != second["test_loss"]
    assert_same_weights(first, second)


@pytest.mark.parametrize("model", [None, "gcn", "gat", "gcn_ns", "gcn_cv", "graphsage_cv"])
@pytest.mark.parametrize("columns", [["x"], ["x", "plan"]])
def test_test_rows_that_no_training_node_hears_leave_the_weights_as_they_were(tmp_path, model, columns):
    random = np.random.default_rng(0)
    split = np.array(["train", "train", "valid", "test"])[np.arange(120) % 4]
    nodes = pd.DataFrame({"id": range(120), "x": random.normal(size=120), "plan": random.choice(list("ab"), 120)})
    nodes = nodes[["id", *columns]].assign(label=random.integers(2, size=120), split=split)
    edges = pd.DataFrame({"src": random.choice(nodes.id[split != "test"], 500), "dst": random.integers(120, size=500)})
    other = nodes.copy()
    other.loc[split == "test", [*columns, "label"]] = *(1e8, "c")[: len(columns)], 1
    runs = []
    for name, table in ("a", nodes), ("b", other):
        gm.from_pandas(edges, table).save(tmp_path / name)
        runs.append(gm.train(tmp_path / name, tmp_path / f"{name}-run", model=model, **COMMON))
    assert_same_weights(*runs)


@pytest.mark.parametrize(("shape", "settings"), [("edges", {}), ("links", LINKS)], ids=named)
def test_a_split_that_import_did_not_foresee_gets_an_encoding_of_its_own(jobs, shape, settings):
    """Import takes the first 80% or more for training, so it has fitted on the wild rows too."""
    tables, settings = world(), settings | {"split_fractions": (0.55, 0.05, 0.4)}
    joined = tables["accounts"].set_index("id").joined
    tables["accounts"]["joined"] = np.where(joined > FIXED + 6, joined, 0)
    late, paid = joined.index[joined > FIXED + 6], tables["payments"]
    tables["payments"] = paid[(paid.day > FIXED + 6) | ~(paid.src.isin(late) | paid.dst.isin(late))]
    changed = {name: table.copy() for name, table in tables.items()}
    changed["accounts"].loc[lambda rows: rows.joined > FIXED + 6, ["plan", "income"]] = "c", 30
    changed["payments"].loc[lambda rows: rows.day > FIXED + 6, "amount"] += 100
    first, second = (jobs.train(jobs.store(shape, one), settings) for one in (tables, changed))
    assert second["valid_loss"] == pytest.approx(first["valid_loss"], rel=1e-4)
    predictors = [RunPredictor.open(run["run"]) for run in (first, second)]
    ours, theirs = (
        one.node_features(one.node_type).encoding.encode([{"income": 1.5, "plan": "b"}]) for one in predictors
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
