import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raykiln.engines.gradient.order import shuffled_indices
from raykiln.engines.gradient.settings import micro_batches


@given(st.integers(1, 300), st.integers(0, 2**63 - 1), st.integers(0, 5))
def test_each_epoch_shows_every_item_once(size, seed, epoch):
    order = shuffled_indices(range(epoch * size, (epoch + 1) * size), size, seed)
    assert sorted(order) == list(range(size))


def test_orders_are_unrelated_across_epochs_seeds_and_positions():
    first, second = shuffled_indices(range(4000), 2000, seed=0).reshape(2, -1)
    orders = [np.arange(2000), first, second, shuffled_indices(range(2000), 2000, seed=1), np.roll(first, 1)]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.08


def test_the_order_is_part_of_the_run_format():
    # A stored run resumes on the same data only while this holds.
    assert shuffled_indices(range(10**12, 10**12 + 4), 10**10, seed=7).tolist() == [
        1890857682,
        2506842821,
        3714517976,
        6215197648,
    ]


@given(st.integers(0, 50), st.integers(1, 200), st.integers(1, 64))
def test_micro_batches_cover_the_rows_within_the_cap(start, count, most):
    parts = micro_batches(range(start, start + count), most)
    assert [row for part in parts for row in part] == list(range(start, start + count))
    assert max(map(len, parts)) <= most
    assert (len(parts) - 1) * most < count
