"""`generate --like shop`: an invented shop's tables, in which customers leave for reasons that a model can find."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphmill.ingest.workspace import Array
from graphmill.support.errors import InputError
from graphmill.support.files import not_ours, replacing, starts_with, write_failed

_CUSTOMERS, _PRODUCTS = 3000, 200  # at scale 1
_START, _DAYS = np.datetime64("2024-01-01", "s"), 731
# How each changes the log-odds that a customer never orders again, and its usual price.
_CATEGORIES = {
    "groceries": (-1.0, 6),
    "pets": (-0.6, 15),
    "books": (0, 12),
    "home": (0.3, 35),
    "electronics": (1.0, 90),
}
_CARRIERS = {"post": 0.10, "courier": 0.04, "budget": 0.35}  # the share of late deliveries
_WORDS = {
    "adjectives": "classic compact deluxe everyday large organic premium simple small travel",
    "groceries": "coffee tea pasta honey chocolate",
    "pets": "kibble leash litter basket treats",
    "books": "novel atlas cookbook biography thriller",
    "home": "lamp towel pan rug vase",
    "electronics": "charger speaker keyboard monitor camera",
    "first names": "Ada Ben Chloe Dev Elif Femi Greta Hugo Ines Jun Kofi Lena Mateo Noor Olga Priya",
    "last names": "Alder Birch Cedar Elm Fir Hazel Holly Larch Linden Maple Oak Pine Rowan Spruce Willow Yew",
}
_OPENINGS = "Second time I bought this|Ordered it as a gift|Got it last week|Needed one quickly|A friend told me of it"
_VERDICTS = {
    "bad": "it arrived broken|the quality is awful|I want a refund|support was rude|it was broken and I got no refund",
    "fair": "it does the job|it is fine for the price|nothing special|about what I expected|the box was plain",
    "good": "I love it|the quality is excellent|I would recommend it|it works perfectly|it is great value",
}


def write_tables(folder: Path, tables: dict[str, pa.Table], *, force: bool) -> dict[str, int]:
    """A CSV file for each table. Returns their numbers of rows."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the tables go into a folder. Choose another path.")
    headers = {name: f"{','.join(table.column_names)}\n".encode() for name, table in tables.items()}
    for name, header in headers.items():
        if (file := folder / f"{name}.csv").exists() and not starts_with(file, header):
            raise not_ours(file)
        if file.exists() and not force:
            raise InputError(f"{file}: is already there. Choose another folder, or add --force to replace it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_failed(folder, error) from error
    for name, table in tables.items():
        with replacing(folder / f"{name}.csv") as partial, partial.open("wb") as out:
            out.write(headers[name])
            pyarrow.csv.write_csv(table, out, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none"))
    return {name: len(table) for name, table in tables.items()}


def shop_tables(scale: float, seed: int) -> dict[str, pa.Table]:
    rng = np.random.default_rng(seed)
    count, per_category = max(round(_CUSTOMERS * scale), 20), max(round(_PRODUCTS * scale**0.5) // len(_CATEGORIES), 2)
    signed_up = np.sort(rng.uniform(0, _DAYS - 14, count))
    plus = rng.random(count) < 0.25
    orders = _simulate_orders(rng, signed_up, plus)
    products = _products(rng, per_category)

    sizes = 1 + rng.poisson(0.9, len(orders["day"]))
    of_order, firsts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
    product = orders["category"][of_order] * per_category + (per_category * rng.random(len(of_order)) ** 2).astype(int)
    quantity, price = rng.geometric(0.7, len(of_order)), products["price"].to_numpy()[product]
    delivered = orders["day"] + rng.uniform(1, 3, len(sizes)) + orders["days_late"]
    arrived = _in_order(delivered, delivered < _DAYS)
    written = delivered + rng.uniform(0, 2, len(sizes))
    reviewed = _in_order(written, (orders["stars"] > 0) & (written < _DAYS))
    first, last = (_draw(rng, _WORDS[part].split(), count) for part in ("first names", "last names"))
    tables = {
        "customers": {
            "customer_id": np.arange(count) + 1,
            "name": _joined(first, last, between=" "),
            "email": pc.utf8_lower(_joined(first, pa.array(np.arange(count) + 1).cast(pa.string()), "@example.com")),
            "signed_up": _times(signed_up),
            "country": _draw(rng, ["DE", "ES", "FR", "NL", "PL", "SE"], count),
            "plan": _named(["basic", "plus"], plus.astype(int)),
            "age": pa.array(rng.integers(18, 76, count), mask=rng.random(count) < 0.1),
        },
        "products": products,
        "orders": {
            "order_id": np.arange(len(sizes)) + 1,
            "customer_id": orders["customer"] + 1,
            "placed": _times(orders["day"]),
            "category": _named(_CATEGORIES, orders["category"]),
            "channel": _draw(rng, ["app", "web"], len(sizes)),
            "total": np.add.reduceat(quantity * price, firsts).round(2),
        },
        "lines": {"order_id": of_order + 1, "sku": products["sku"].take(product), "quantity": quantity, "price": price},
        "deliveries": {
            "order_id": arrived + 1,
            "delivered": _times(delivered[arrived]),
            "carrier": _named(_CARRIERS, orders["carrier"][arrived]),
            "days_late": orders["days_late"][arrived],
        },
        "reviews": {
            "review_id": np.arange(len(reviewed)) + 1,
            "customer_id": orders["customer"][reviewed] + 1,
            "sku": products["sku"].take(product[firsts[reviewed]]),
            "written": _times(written[reviewed]),
            "stars": orders["stars"][reviewed],
            "text": _review_texts(rng, orders["stars"][reviewed], orders["days_late"][reviewed] > 0),
        },
    }
    return {name: pa.table(columns) for name, columns in tables.items()}


def _simulate_orders(rng: np.random.Generator, signed_up: Array, plus: Array) -> dict[str, Array]:
    """In order of time. A round is the next order of every customer who is left. `stars` is 0 for no review."""
    count, risks = len(signed_up), np.array([risk for risk, _ in _CATEGORIES.values()])
    gap = rng.lognormal(np.log(19), 0.5, count) * np.where(plus, 0.7, 1)  # in days
    favourite, usual_carrier = rng.integers(len(_CATEGORIES), size=count), rng.integers(len(_CARRIERS), size=count)
    who, day, rounds = np.arange(count), signed_up + rng.exponential(2, count) + 0.01, []
    while (inside := day < _DAYS).any():
        who, day, size = who[inside], day[inside], int(inside.sum())
        category = np.where(rng.random(size) < 0.75, favourite[who], rng.integers(len(_CATEGORIES), size=size))
        carrier = np.where(rng.random(size) < 0.7, usual_carrier[who], rng.integers(len(_CARRIERS), size=size))
        late, faulty = rng.random(size) < np.array([*_CARRIERS.values()])[carrier], rng.random(size) < 0.05
        stars = np.rint(rng.normal(4.4 - 0.9 * late - 2.9 * faulty, 0.6)).clip(1, 5).astype(int)
        stars *= rng.random(size) < np.where(faulty, 0.8, 0.2)
        columns = {"customer": who, "day": day, "category": category, "carrier": carrier, "stars": stars}
        rounds.append(columns | {"days_late": late * rng.geometric(0.3, size)})
        odds = np.exp(-4.9 + risks[category] + 2.6 * late + 4.0 * faulty - 0.6 * plus[who])
        stays = rng.random(size) > odds / (1 + odds)
        who, day = who[stays], (day + rng.gamma(3, gap[who] / 3))[stays]
    order = np.argsort(np.concatenate([one["day"] for one in rounds]), kind="stable")
    return {name: np.concatenate([one.pop(name) for one in rounds])[order] for name in list(rounds[0])}


def _products(rng: np.random.Generator, per_category: int) -> dict[str, pa.Array]:
    category = np.repeat(np.arange(len(_CATEGORIES)), per_category)
    things = pa.concat_arrays([_draw(rng, _WORDS[name].split(), per_category) for name in _CATEGORIES])
    usual = np.array([price for _, price in _CATEGORIES.values()])[category]
    return {
        "sku": pa.array([f"P{number:05}" for number in range(1, len(category) + 1)]),
        "title": _joined(_draw(rng, _WORDS["adjectives"].split(), len(category)), things, between=" "),
        "category": _named(_CATEGORIES, category),
        "price": pa.array((usual * rng.lognormal(0, 0.6, len(category))).round(2)),
    }


def _review_texts(rng: np.random.Generator, stars: Array, late: Array) -> pa.Array:
    verdicts = [verdict for some in _VERDICTS.values() for verdict in some.split("|")]
    each, mood = len(verdicts) // len(_VERDICTS), (stars - 2).clip(0, 2)
    verdict = _named(verdicts, mood * each + rng.integers(each, size=len(stars)))
    ending = _named([".", ". The parcel came late."], (late & (rng.random(len(stars)) < 0.7)).astype(int))
    return _joined(_draw(rng, _OPENINGS.split("|"), len(stars)), " and ", verdict, ending)


def _in_order(days: Array, kept: Array) -> Array:
    rows = np.flatnonzero(kept)
    return rows[np.argsort(days[rows], kind="stable")]


def _times(days: Array) -> Array:
    return np.asarray(_START + (days * 86400).astype("timedelta64[s]"))


def _named(names: Any, codes: Array) -> pa.Array:
    return pa.array(list(names)).take(codes)


def _draw(rng: np.random.Generator, names: list[str], count: int) -> pa.Array:
    return _named(names, rng.integers(len(names), size=count))


def _joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    return pc.binary_join_element_wise(*parts, between)
