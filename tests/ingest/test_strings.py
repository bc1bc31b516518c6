"""The kernels that read ids, against a dict and `int`."""

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from graphmill.ingest.tables.values import string_buffers
from graphmill.kernels.cpu.strings import StringTable, parse_integers


def buffers(strings):
    return string_buffers(pa.array(["sliced off", *strings])[1:])


def test_numbers_strings_like_a_dict():
    # So many that some share their 32 bits of hash.
    strings = [f"id {number}" for number in np.random.default_rng(0).integers(10**6, size=600_000)]
    table, expected = StringTable(), {}
    for start in range(0, len(strings), 50_000):
        part = strings[start : start + 50_000]
        assert table.number(*buffers(part), add=False).tolist() == [expected.get(text, -1) for text in part]
        assert table.number(*buffers(part), add=True).tolist() == [expected.setdefault(s, len(expected)) for s in part]
    assert table.strings[1].tobytes().decode() == "".join(expected)


@given(st.text("-+019 .", max_size=4) | st.integers(-(2**65), 2**65).map(str) | st.integers(2**63 - 2, 2**63).map(str))
def test_parses_only_integers_that_print_back_the_same(text):
    parsed = parse_integers(*buffers([text]))
    if text.removeprefix("-").isdigit() and str(int(text)) == text and abs(int(text)) < 2**63:
        assert parsed.tolist() == [int(text)]
    else:
        assert parsed is None
