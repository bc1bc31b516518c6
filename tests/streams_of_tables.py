"""Small streams of links, labelled edges and tables, for tests."""

import numpy as np
import pandas as pd

import graphmill as gm
from tests.streams import configure, day

START = pd.Timestamp("2014-11-01")
LINKS = {"class": "train", "task": "link", "model": "trees", "budget": "5s"}
LABELS = {"class": "train", "budget": "5s"}


def payments(number, rows=150):
    """A day's. A user keeps to eight shops, and two new users come each day. Large amounts at a few shops are fraud."""
    random = np.random.default_rng(number)
    users = random.integers(40 + 2 * number, size=rows)
    shops, amounts = users % 5 * 8 + random.integers(8, size=rows), random.lognormal(3, 1, rows).round(2)
    fraud = random.random(rows) < 0.03 + 0.7 * (shops % 4 == 0) * (amounts > 12)
    return pd.DataFrame(
        {
            "id": [f"p{number}-{at}" for at in range(rows)],
            "user": users,
            "shop": shops,
            "time": START + pd.to_timedelta(number * 86_400 + np.sort(random.choice(86_400, rows, False)), unit="s"),
            "amount": amounts,
            "channel": random.choice(["web", "app"], rows),
            "fraud": fraud * 1,
        }
    )


def put_table(folder, number, rows, name="part.csv"):
    (path := folder / "slices" / day(number) / name).parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False)
    return path


def put_payments(folder, days, columns=slice(None)):
    for number in range(days) if isinstance(days, int) else days:
        put_table(folder, number, payments(number)[columns])


def run(folder, last, data, executor, **keys):
    """The log's lines."""
    config = configure(folder, data, ["evaluate", executor], **keys)
    return gm.stream.run(config, until=None if last is None else day(last))["slices"]


def mean(slices, metric):
    return np.mean([entry["metrics"][metric] for entry in slices if metric in entry["metrics"]])
