import pytest

import graphmill as gm
from tests.triples import family_triples


def save_family(path, people=60):
    train, valid, test = family_triples(people)
    types = {name: name.split("::")[0] for row in train for name in row[::2]}
    gm.from_triples(train, valid, test, entity_types=types).save(path)
    return path


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family") / "store")


@pytest.fixture(scope="session")
def larger_family(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("larger_family") / "store", 72)


@pytest.fixture(scope="session")
def family_run(family, tmp_path_factory):
    """Only to be read."""
    run = tmp_path_factory.mktemp("family_run") / "run"
    gm.kge.train(family, run, dim=16, epochs=30, batch_size=64, regularization=0.01, deterministic=True)
    return run
