"""Write 36 hours of made-up shop events. Each shopper keeps to one shelf, and new ones keep coming."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
for hour in range(36):
    folder = Path(f"slices/{datetime(2026, 3, 1) + timedelta(hours=hour):%Y%m%d/%H%M}")
    folder.mkdir(parents=True, exist_ok=True)
    shoppers = rng.integers(5 * hour, 5 * hour + 100, 400)
    items = shoppers % 20 * 5 + rng.integers(0, 5, 400)
    rows = zip(shoppers, rng.choice(["viewed", "bought"], 400), items, strict=True)
    (folder / "events.tsv").write_text("".join(f"shopper{who}\t{verb}\titem{what}\n" for who, verb, what in rows))
    (folder / "_SUCCESS").touch()  # last, so that the trainer never reads half a slice
