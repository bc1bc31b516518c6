"""The tables of examples/shop, which the tests of tasks train on."""

import csv
import shutil
from pathlib import Path

from examples.shop.make_tables import ITEMS, PURCHASES, USERS, write_rows, write_tables

__all__ = ["EXAMPLE", "ITEMS", "PURCHASES", "USERS", "read_rows", "write_rows", "write_shop"]
EXAMPLE = Path(__file__).parents[1] / "examples/shop"


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write_shop(folder):
    write_tables(folder)
    shutil.copy(EXAMPLE / "schema.yaml", folder)
    return folder
