"""Small invented databases as pandas frames, and their stores."""

import json

import numpy as np
import pandas as pd

from graphmill.cli.main import main

START = pd.Timestamp("2024-01-01")
KEYS = {
    "regions": {"id": "region_id"},
    "customers": {"id": "customer_id", "time": "joined", "references": {"region_id": "regions"}},
    "products": {"id": "sku"},
    "orders": {"id": "order_id", "time": "placed", "references": {"customer_id": "customers"}},
    "lines": {"references": {"order_id": "orders", "sku": "products"}},
}
CHURN = {"table": "customers", "target": "count(*) = 0", "over": "orders", "window": "30d", "active": "90d"}


def day(days):
    return START + pd.to_timedelta(days, "D")


def shop(seed=0, customers=300, days=360):
    """Customers order at a rate of their own until they leave, which nothing foretells. Times are whole days."""
    random = np.random.default_rng(seed)
    joined = random.integers(0, days // 2, customers)
    left = np.minimum(joined + random.exponential(days * 0.7, customers), days)
    owners = np.repeat(np.arange(customers), random.poisson(random.gamma(3, 0.02, customers) * (left - joined)))
    placed = np.ceil(joined[owners] + random.random(len(owners)) * (left - joined)[owners])
    order_ids = np.repeat(np.arange(len(owners)), random.integers(1, 3, len(owners)))
    return {
        "regions": pd.DataFrame({"region_id": range(12), "rainfall": random.normal(size=12).round(2)}),
        "customers": pd.DataFrame(
            {
                "customer_id": [f"c{number}" for number in range(customers)],
                "joined": day(joined),
                "region_id": random.integers(12, size=customers),
                "age": random.integers(18, 80, customers),
            }
        ),
        "products": pd.DataFrame({"sku": range(20), "kind": [*"abcd"] * 5, "weight": random.random(20).round(2)}),
        "orders": pd.DataFrame(
            {
                "order_id": range(len(owners)),
                "customer_id": [f"c{number}" for number in owners],
                "placed": day(placed),
                "total": np.where(random.random(len(owners)) < 0.1, np.nan, random.gamma(2, 20, len(owners)).round(2)),
                "channel": random.choice(["web", "app", "shop"], len(owners)),
                "shipped": day(placed + random.integers(0, 40, len(owners))),
            }
        ),
        "lines": pd.DataFrame(
            {
                "order_id": order_ids,
                "sku": random.integers(20, size=len(order_ids)),
                "price": random.gamma(2, 5, len(order_ids)).round(2),
            }
        ),
    }


def until(tables, time):
    """As the database stood then."""
    orders = tables["orders"][tables["orders"].placed <= time]
    return tables | {
        "customers": tables["customers"][tables["customers"].joined <= time],
        "orders": orders.assign(shipped=orders.shipped.where(orders.shipped <= time)),
        "lines": tables["lines"][tables["lines"].order_id.isin(orders.order_id)],
    }


def shuffled(tables, seed=0):
    """Every row gets another number, and the columns another order."""
    return {name: rows.sample(frac=1, random_state=seed).iloc[:, ::-1] for name, rows in tables.items()}


def store_of(tables, folder, keys=KEYS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        rows.to_parquet(folder / f"{name}.parquet", index=False)
    schema = {name: {"file": f"{name}.parquet", **keys[name]} for name in tables}
    (folder / "schema.json").write_text(json.dumps({"tables": schema}))
    assert main(["import", str(folder / "store"), "--from", str(folder / "schema.json")]) == 0
    return folder / "store"
