import pytest


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """So that a few candidates and queries cross every boundary."""
    sizes = {"candidates.TILE": 16, "candidates._TILES_A_READ": 2, "sweep.TILE": 5, "sweep._LEAST_SLAB": 1}
    for name, value in (sizes | {"decoder.BLOCK": 7, "decoder.SLAB_FLOATS": 300, "sweep.SLAB_FLOATS": 300}).items():
        monkeypatch.setattr(f"graphmill.ranking.{name}", value)
