"""What a user of LightGBM would try for the cases of best_answer.py: aggregates by SciPy and pandas, then trees.

The rounds are chosen on the validation split, and the trees are then fitted again with it.
"""

import lightgbm
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import metrics
from sklearn.decomposition import TruncatedSVD

import graphmill as gm
from graphmill.ingest.splits import split_in_order
from graphmill.store import SparseMatrix


def figures(case, metric, store, data, seeds):
    if case.startswith("bitcoin"):
        features, labels, split = ratings(data, with_labels=case == "bitcoin")
    elif store.name.startswith("f1"):
        features, labels, split = drivers(data / "relational/f1", *case.split("-"))
    else:
        features, labels, split = nodes(gm.open(store))
    return [fit_and_score(np.asarray(features, np.float32), labels, split, metric, seed) for seed in seeds]


def fit_and_score(features, labels, split, metric, seed):
    model = lightgbm.LGBMRegressor if metric == "mae" else lightgbm.LGBMClassifier
    few = (split == 0).sum() < 1000
    settings = {"learning_rate": 0.03, "num_leaves": 15, "colsample_bytree": 0.3, "min_child_samples": 5 if few else 20}
    settings |= {"subsample": 0.8, "subsample_freq": 1, "max_bin": 63, "random_state": seed, "verbose": -1}
    settings |= {"objective": "l1"} if metric == "mae" else {}
    train, valid, test = ((features[split == code], labels[split == code]) for code in range(3))
    stopping = [lightgbm.early_stopping(100, verbose=False)]
    rounds = (
        model(n_estimators=2000, **settings)
        .fit(*train, eval_X=valid[0], eval_y=valid[1], callbacks=stopping)
        .best_iteration_
    )
    learned = (split == 0) | (split == 1)
    trees = model(n_estimators=rounds, **settings).fit(features[learned], labels[learned])
    if metric == "auc":
        return metrics.roc_auc_score(test[1], trees.predict_proba(test[0])[:, 1])
    return (metrics.mean_absolute_error if metric == "mae" else metrics.accuracy_score)(test[1], trees.predict(test[0]))


def nodes(graph):
    """A node's features and degree, and their means over one hop and two. Wide features are reduced first."""
    kind, own = next((name, one) for name, one in graph.node_sets.items() if "label" in one.columns)
    table = own.columns["feat"]
    if isinstance(table, SparseMatrix):
        table = sparse.csr_matrix((table.values, table.indices, table.offsets), table.shape)
    table = TruncatedSVD(64, random_state=0).fit_transform(table) if table.shape[1] > 64 else table
    table, columns = table.toarray() if sparse.issparse(table) else np.asarray(table), []
    for edges in (one for one in graph.edge_sets.values() if one.target_type == kind):
        shape = own.count, graph.node_sets[edges.source_type].count
        links = sparse.csr_matrix((np.ones(len(edges.sources)), edges.sources, edges.offsets), shape)
        links = links + links.T if edges.source_type == kind else links @ links.T
        degrees = np.asarray(links.sum(1))
        means = sparse.diags(1 / np.maximum(degrees.ravel(), 1)) @ links
        near = means @ np.hstack([table, degrees])
        columns += [degrees, near, means @ near]
    split = np.full(own.count, -1)
    for code, name in enumerate(("train", "valid", "test")):
        split[own.splits[name]] = code
    return np.hstack([table, *columns]), np.asarray(own.columns["label"].codes), split


def history(examples, rows, keys, row_keys, columns, strict):
    """For each example, of the rows with its keys up to its time: their number, ages, and means of the latest."""
    rows = rows.sort_values("time", kind="stable").reset_index(drop=True)
    groups, made = rows.groupby(row_keys), {"time": rows.time, "last": rows.time}
    made |= {key: rows[own] for key, own in zip(keys, row_keys, strict=True)}
    made |= {"count": groups.cumcount() + 1, "first": groups.time.transform("first")}
    for size in 1, 3, 10, 1000:
        means = groups[columns].rolling(size, 1).mean().droplevel(list(range(len(keys)))) if columns else {}
        made |= {f"{name} {size}": means[name] for name in columns}
    asked = examples[[*keys, "time"]].reset_index().sort_values("time", kind="stable")
    found = pd.merge_asof(asked, pd.DataFrame(made), on="time", by=keys, allow_exact_matches=not strict)
    found = found.set_index("index").sort_index()
    return found.assign(last=found.time - found["last"], first=found.time - found["first"]).drop(
        columns=[*keys, "time"]
    )


def ratings(data, with_labels):
    rows = pd.read_csv(data / "temporal/bitcoin_alpha/ratings.csv.gz").assign(negative=lambda rows: rows.rating < 0)
    ends = ["source"], ["target"]
    ways = [*((own, other) for own in ends for other in ends), (["source", "target"], ["target", "source"])]
    parts = [history(rows, rows, *way, ["negative"] * with_labels, strict=True) for way in ways]
    return np.hstack(parts), rows.negative.to_numpy(), split_in_order(rows.time.to_numpy(), (0.8, 0.1, 0.1))


def drivers(folder, task, frozen=None):
    """With `frozen`, the test examples are answered as of the test's first date."""

    def read(name):
        return pd.read_csv(folder / f"{name}.csv.gz", na_values="\\N")

    def days(dates):
        return (pd.to_datetime(dates) - pd.Timestamp("1970")) / pd.Timedelta(days=1)

    examples = read(f"tasks/{task}").assign(time=lambda rows: days(rows.time))
    split = examples.split.map({"train": 0, "valid": 1, "val": 1, "test": 2}).to_numpy()
    if frozen:
        examples.loc[split == 2, "time"] = examples.time[split == 2].min().clip(max=days(pd.Series(["2010-01-01"]))[0])
    dates, parts = days(read("races").set_index("raceId").date), []
    results = read("results").merge(
        read("constructor_standings"), "left", ["raceId", "constructorId"], suffixes=("", "_team")
    )
    for rows in results.assign(finished=results.statusId == 1), read("qualifying"), read("driver_standings"):
        rows = rows.assign(time=days(rows.date) if "date" in rows else rows.raceId.map(dates))
        columns = [name for name in rows if not name.endswith("Id") and name not in ("time", "date")]
        parts.append(history(examples, rows, ["id"], ["driverId"], columns, strict=False))
    return np.hstack(parts), examples.label.to_numpy(), split
