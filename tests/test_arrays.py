import numpy as np

from vbrefine.arrays import append_rows


def test_appended_rows_share_buffer_until_capacity():
    rows = np.arange(6.0).reshape(3, 2)
    first = append_rows(rows[:1].copy(), rows[1:2], capacity=3)
    second = append_rows(first, rows[2:], capacity=3)
    third = append_rows(second, rows, capacity=3)
    np.testing.assert_array_equal(third, np.vstack([rows, rows]))
    assert (np.shares_memory(first, second), np.shares_memory(second, third)) == (True, False)
