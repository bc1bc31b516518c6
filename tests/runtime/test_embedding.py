import numpy as np
import pytest

from graphmill.kernels.cpu.random import derive_key
from graphmill.runtime.embedding import EmbeddingTable
from graphmill.store.tensors import read_tensors, write_tensors


def random_table(count, width, folder=None):
    table = EmbeddingTable.create(count, width, 0.3, folder)
    table.randomize(derive_key(1), 0.5)
    return table


@pytest.mark.parametrize("width", [1, 7, 8, 16, 24, 37])
def test_adagrad_by_rows_takes_each_gradient_in_turn(width):
    table, random = random_table(9, width), np.random.default_rng(0)
    ids, gradients = random.integers(8, size=30), random.standard_normal((30, width), np.float32)
    gradients[4] = 0
    rows, sums = table.rows.copy(), np.zeros(9)
    for row, gradient in zip(ids, gradients, strict=True):
        sums[row] += np.mean(gradient**2)
        rows[row] -= 0.3 * 0.5 * gradient / (np.sqrt(sums[row]) + 1e-10)
    table.update(ids, gradients, 0.5)
    np.testing.assert_allclose(table.rows, rows, atol=1e-5)
    np.testing.assert_allclose(table.accumulators, sums, rtol=1e-5)
    np.testing.assert_array_equal(table.gather(np.array([8, 0, 8])), table.rows[[8, 0, 8]])


def test_first_values_are_uniform_and_follow_from_the_id_alone(tmp_path):
    small, large = random_table(10, 33), random_table(3000, 33, tmp_path)
    np.testing.assert_array_equal(small.rows, large.rows[:10])
    np.testing.assert_allclose(np.quantile(large.rows, [0, 0.25, 0.5, 1]), [-0.5, -0.25, 0, 0.5], atol=0.01)
    assert np.abs(np.corrcoef(large.rows.T) - np.eye(33)).max() < 0.1
    assert not list(tmp_path.iterdir()), "a mapped table has no name that a kill could leave behind"


def test_tensors_pass_in_pieces_and_stay_readable_by_the_library(tmp_path, monkeypatch):
    from safetensors.numpy import load_file

    monkeypatch.setattr("graphmill.store.tensors.PIECE_BYTES", 100)
    arrays = {"table": random_table(50, 7).rows, "odd": np.arange(3, dtype=np.uint8), "steps": np.array(5)}
    arrays["none"] = np.empty((0, 4), np.float32)
    write_tensors(tmp_path / "file", "some-format", arrays, {"note": 1})
    mapped, notes = read_tensors(tmp_path / "file", "some-format", remedy="", mapped=True)
    assert notes == {"note": 1}
    np.testing.assert_equal(mapped, arrays)
    np.testing.assert_equal(load_file(tmp_path / "file"), arrays)
