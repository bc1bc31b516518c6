"""Spoiled inputs end in a result or a clear error. These runs are short and seeded; for a longer search:

GRAPHMILL_FUZZ=2000 pytest tests/fuzz
"""

import json
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import graphmill as gm
from tests.fuzz.mutations import spoil
from tests.fuzz.parsers import PARSERS
from tests.fuzz.stored import RELEASED, USES, use_damaged
from tests.serving import serving

EXAMPLES = int(os.environ.get("GRAPHMILL_FUZZ", 0))


def fuzzing(usual):
    """A failure names its seed. Shrinking that would only lead to other inputs."""
    quiet = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    return lambda test: settings(max_examples=EXAMPLES or usual, **quiet)(
        given(rng=st.randoms(use_true_random=True))(test)
    )


@pytest.mark.parametrize("name", PARSERS)
@fuzzing(12)
def test_what_users_write(name, tmp_path, rng):
    parse, samples = PARSERS[name]
    with suppress(gm.InputError):
        parse(spoil(rng.choice(samples), rng), tmp_path)


@pytest.mark.parametrize("name", USES)
@fuzzing(4)
def test_what_graphmill_stored(name, tmp_path, rng):
    use_damaged(name, tmp_path, rng)


@pytest.fixture(
    scope="module", params=["typed/tastes", "links/recommender", "knowledge/run", "stream_of_nodes/published"]
)
def client(request):
    with serving(RELEASED / request.param) as client:
        examples = client.get("/v1/model")["examples"]
        client.examples = [(route, one) for route, listed in examples.items() for one in listed]
        yield client


@fuzzing(30)
def test_requests(client, rng):
    route, body = rng.choice(client.examples)
    body = body | ({"k": 3, "candidates": body.get("ids", [])} if route in ("links", "similar") else {})
    response = client.send("POST", f"/v1/{route}", spoil(json.dumps(body | {"skip_unknown": True}).encode(), rng))
    assert response.status < 500 and ("error" in json.loads(response.content)) == (response.status != 200)
