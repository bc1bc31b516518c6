import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphmill.runtime.keyed import AdmissionPolicy, KeyedTable

steps = st.lists(st.dictionaries(st.sampled_from("abcdefghij"), st.integers(1, 3)), max_size=12)


def observe(table, counts, now):
    table.observe(list(counts), np.array(list(counts.values()), np.float32), now)
    table.evict(now)


@given(steps, st.sampled_from([1, 3]), st.sampled_from([None, 2]), st.sampled_from([(1, 0), (0.5, 0.3)]))
def test_admission_and_eviction_follow_a_plain_dictionary(steps, admit_after, max_age, fading):
    decay, min_count = fading
    limits = AdmissionPolicy(admit_after=admit_after - 1e-3, max_age=max_age, decay=decay, min_count=min_count)
    table, restored, plain = KeyedTable(3, 0.1, 5, limits), KeyedTable(3, 0.1, 5, limits), {}
    for now, counts in enumerate(steps):
        plain = {name: (count * decay, seen, has_row) for name, (count, seen, has_row) in plain.items()}
        for name, more in counts.items():
            count, _, has_row = plain.get(name, (0, 0, False))
            plain[name] = count + more, now, has_row or count + more >= limits.admit_after
        plain = {name: own for name, own in plain.items() if own[0] >= min_count and now - own[1] < (max_age or 99)}
        observe(table, counts, now)
        table.update(np.arange(len(table))[::2], np.ones((len(table), 3), np.float32)[::2], 0.1)
        assert sorted(table.ids) == sorted(name for name, own in plain.items() if own[2])
        assert len(table) + table.waiting == len(plain)
        restored.restore(table.take_unsaved(everything=False))
        assert restored.find(table.ids).tolist() == list(range(len(restored)))
        whole, again = table.take_unsaved(True), restored.take_unsaved(True)
        assert all(np.array_equal(array, again[name]) for name, array in whole.items())


def test_a_full_table_gives_up_its_rarest_rows():
    table = KeyedTable(2, 0.1, 0, AdmissionPolicy(max_rows=2))
    observe(table, {"a": 5, "b": 1}, 0)
    observe(table, {"c": 1}, 1)
    assert sorted(table.ids) == ["a", "c"]


def test_a_new_row_follows_from_its_id_and_is_written_only_through_the_table():
    one, other = KeyedTable(4, 0.1, 7, AdmissionPolicy()), KeyedTable(4, 0.1, 7, AdmissionPolicy())
    observe(one, {"a": 1, "b": 1}, 0)
    observe(other, {"b": 1}, 3)
    assert np.array_equal(one.gather(one.find(["b", "z"])), [other.rows[0], np.zeros(4)])
    with pytest.raises(ValueError, match="read-only"):
        one.rows[0] = 1
    with pytest.raises(IndexError):
        one.write(one.find(["z"]), np.zeros((1, 4)))
