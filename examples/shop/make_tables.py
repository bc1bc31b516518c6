"""Write a small shop's tables here: users and items of four tastes, who mostly buy and follow within their own."""

import csv
from pathlib import Path

import numpy as np

USERS, ITEMS, PURCHASES = 120, 48, 1200


def write_rows(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_tables(folder):
    """A node's taste is its number modulo 4. Fraud is a large amount on the web, or any purchase of item 0 to 3."""
    random = np.random.default_rng(0)

    def alike(node, count):
        return 4 * random.integers(count // 4) + node % 4 if random.random() < 0.92 else random.integers(count)

    users = [
        (user, "" if user % 9 == 0 else 20 + user % 37, random.choice(["de", "fr", ""]), "abcd"[user % 4])
        for user in range(USERS)
    ]
    write_rows(folder / "users.csv", ["user_id", "age", "country", "taste"], users)
    items = [(item, "wxyz"[item % 4], "NA" if item % 7 == 0 else 5 + item % 11) for item in range(ITEMS)]
    write_rows(folder / "items.csv", ["item_id", "genre", "price"], items)
    buys = []
    for number in range(PURCHASES):
        user, amount, channel = random.integers(USERS), round(random.exponential(30), 2), random.choice(["app", "web"])
        item, when = alike(user, ITEMS), np.datetime64("2024-01-01T00:00") + 60 * (number // 2)
        buys.append(
            (f"t{number}", user, item, when, amount, channel, int(item < 4 or (amount > 50 and channel == "web")))
        )
    write_rows(folder / "buys.csv", ["id", "user_id", "item_id", "when", "amount", "channel", "fraud"], buys)
    follows = [(user, alike(user, USERS), 1 + turn) for user in range(USERS) for turn in range(5)]
    write_rows(folder / "follows.csv", ["src", "dst", "strength"], follows)
    write_rows(folder / "sells.csv", ["seller", "item"], [(f"s{item % 6}", item) for item in range(ITEMS)])


if __name__ == "__main__":
    write_tables(Path())
