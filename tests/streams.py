"""Small streams for tests."""

from datetime import date, timedelta

import numpy as np
import yaml

import graphmill as gm

KGE = {"class": "kge", "model": "distmult", "dim": 16, "is_dump_all_model": True}


def day(number):
    return f"{date(2014, 11, 1) + timedelta(number):%Y%m%d}"


def triples(number, rows=120, drift=0):
    """An entity's tail is the next one in its group of ten. With `drift`, old groups go and new ones come."""
    rng = np.random.default_rng(number)
    heads, relations = rng.integers(0, 60, rows) + 10 * drift * number, rng.integers(0, 2, rows)
    return [(f"e{h}", f"r{r}", f"e{h // 10 * 10 + (h + r + 1) % 10}") for h, r in zip(heads, relations, strict=True)]


def put(folder, label, rows, name="part.tsv"):
    path = folder / "slices" / label / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def put_days(folder, count, **options):
    for number in range(count):
        put(folder, day(number), triples(number, **options))


def configure(folder, data=None, executor=("evaluate", KGE), **keys):
    values = {"out": "published", "interval": "1d", "train_thread_num": 1, "executor": list(executor)}
    values |= {"data": {"path": "slices", "settle": 0, **(data or {})}, **keys}
    (folder / "config.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return folder / "config.yaml"


def contents(tables, weights):
    """`tables` are (ids, rows) by name. Equal contents are equal bit for bit, in whatever order the rows lie."""
    rows = {name: dict(zip(ids, map(bytes, rows), strict=True)) for name, (ids, rows) in tables.items()}
    return rows, {name: (array.shape, array.tobytes()) for name, array in weights.items()}


def published(model):
    tables = {name: (model.ids(name), model.rows(name)) for name in model.tables}
    return contents(tables, model.weights | model.fitted)


def latest(folder, version=None):
    return published(gm.stream.Subscriber(folder, version=version).model)


def stored(folder):
    """The triples in a stream's store."""
    graph = gm.open(folder / "store")
    ids, relations = graph.ids.tolist(), graph.edges.columns["relation"]
    targets, names = np.repeat(np.arange(graph.num_nodes), np.diff(graph.edges.offsets)), relations.names.tolist()
    rows = zip(graph.edges.sources, relations.codes, targets, strict=True)
    return sorted((ids[head], names[relation], ids[tail]) for head, relation, tail in rows)
