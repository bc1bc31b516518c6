from itertools import pairwise

import numpy as np
import pytest

import graphmill as gm

QUICK = {"budget": "2s"}


def world(seed=0, people=90, prefix=""):
    """Most people are citizens of their town's land and speak its language, and know some in their town both ways."""
    draws, towns = np.random.default_rng(seed), people // 6
    rows = [(f"{prefix}town{town}", "lies in", f"{prefix}land{town % 5}") for town in range(towns)]
    rows += [(f"{prefix}land{land}", "official language", f"{prefix}language{land}") for land in range(5)]
    for person in range(people):
        name, town = f"{prefix}person{person}", person % towns
        land, language = (town % 5 if draws.random() < 0.85 else draws.integers(5) for _ in range(2))
        rows += [(name, "lives in", f"{prefix}town{town}"), (name, "citizen of", f"{prefix}land{land}")]
        rows += [(name, "speaks", f"{prefix}language{language}")]
        for other in [*draws.choice(range(town, people, towns), 2), draws.integers(people)]:
            rows += [(name, "knows", f"{prefix}person{other}"), (f"{prefix}person{other}", "knows", name)]
    rows = sorted({row for row in rows if row[0] != row[2]})
    rows = [rows[at] for at in draws.permutation(len(rows))]
    return rows[140:], rows[:80], rows[80:140]


def events(seed=0, days=40):
    """Pairs stay in touch for a while, and a call is often returned on the next day."""
    draws, rows = np.random.default_rng(seed), set()
    pairs = draws.integers(40, size=(25, 2))
    for day in range(days):
        pairs[draws.integers(25)] = draws.integers(40, size=2)
        for one, other in pairs[(draws.random(25) < 0.4) & (pairs[:, 0] != pairs[:, 1])].tolist():
            rows |= {(day, f"e{one}", "calls", f"e{other}")}
            rows |= {(day + 1, f"e{other}", "answers", f"e{one}")} if draws.random() < 0.7 else set()
    return [(*triple, str(np.datetime64("2024-01-01") + day)) for day, *triple in sorted(rows)]


def kind(name):
    return name.split("-")[-1].rstrip("0123456789")


def saved(path, *splits, typed=False, **options):
    """Entities and relations are numbered by name, whatever the splits."""
    rows = [row for split in splits for row in split or ()]
    names = {"entity_names": sorted({one for row in rows for one in (row[0], row[2])})}
    names |= {"relation_names": sorted({row[1] for row in rows})} | options
    names |= {"entity_types": {name: kind(name) for name in names["entity_names"]}} if typed else {}
    gm.from_triples(*splits, **names, columns="hrtd"[: len(rows[0])]).save(path, force=True)
    return path


def by_time(rows):
    return [[row for row in rows if low <= row[3] < high] for low, high in pairwise(CUTS)]


CUTS = "2024", "2024-01-29", "2024-02-05", "2025"


@pytest.fixture(scope="module", autouse=True)
def _planned_for_tests():
    """A busy machine must not cut a small budget short, and narrow embeddings do for these graphs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphmill.training.completion.search._TRYING", 1e6)
        patch.setattr("graphmill.training.completion.search._REFITTING", 1e6)
        patch.setattr("graphmill.training.kge.defaults._DIMS", {"complex": 32, "transe_l2": 16, "rotate": 16})
        yield


@pytest.fixture(scope="module")
def static(tmp_path_factory, _planned_for_tests):
    """A run, only to be read."""
    folder = tmp_path_factory.mktemp("static")
    return gm.train(saved(folder / "store", *world(), typed=True), folder / "run", **QUICK)


@pytest.fixture(scope="module")
def timed(tmp_path_factory, _planned_for_tests):
    folder = tmp_path_factory.mktemp("timed")
    return gm.train(saved(folder / "store", *by_time(events())), folder / "run", **QUICK)
