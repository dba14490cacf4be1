"""The guards' counts, against a plain loop."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from privray.data.exposure import _distinct_in, _occurrences


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 3)), max_size=40))
def test_counting_in_parts_gives_what_a_loop_gives(rows):
    table = np.array(rows, np.uint32).reshape(-1, 3)
    groups, members = table[:, :2], table[:, 2:]
    everything = groups.ravel().tolist()
    assert _occurrences(groups).ravel().tolist() == [everything.count(group) for group in everything]
    expected = [len({row[2] for row in rows if group in row[:2]}) for group in everything]
    assert _distinct_in(groups, members).ravel().tolist() == expected
