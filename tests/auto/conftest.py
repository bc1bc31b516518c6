import pytest


@pytest.fixture(scope="module")
def no_deadline():
    """A small budget plans little, and a busy machine must not cut that short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphmill.training.auto.search._TRYING", 1e6)
        patch.setattr("graphmill.training.auto.search._REFITTING", 1e6)
        yield
