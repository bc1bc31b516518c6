import pytest

import graphmill as gm
from graphmill.store import Text
from tests.browser import browser, page, screen  # noqa: F401
from tests.graphs import learnable_graph
from tests.kge.conftest import family  # noqa: F401
from tests.serving import serving

ODD_IDS = ["007", "nan", "12345678901234567890", "<img src=x onerror=alert(1)>", "é 中"]
MORE_ODD_IDS = ["Smith, Ann", "=1+1", 'a "b"']


@pytest.fixture(scope="session")
def node_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    ids = Text.of([*ODD_IDS, *(f"n{number}" for number in range(5, 297)), *MORE_ODD_IDS])
    learnable_graph(300, ("ant", "<b>bee</b>", "cat"), ids=ids).save(folder / "store")
    gm.train(folder / "store", folder / "run", epochs=5, hidden=16)
    return folder / "run"


@pytest.fixture(scope="session")
def triple_run(family, tmp_path_factory):  # noqa: F811
    run = tmp_path_factory.mktemp("triples") / "run"
    gm.kge.train(family, run, dim=16, epochs=10, batch_size=64, regularization=0.01, deterministic=True)
    return run


@pytest.fixture(scope="module")
def nodes(node_run):
    with serving(node_run) as client:
        yield client


@pytest.fixture(scope="module")
def triples(triple_run):
    with serving(triple_run) as client:
        yield client
