import numpy as np
import pytest
from numpy.testing import assert_array_equal

from anymlp import backends
from anymlp.backends import to_host
from anymlp.data.randomness import Shuffler, sample_rows


@pytest.mark.parametrize("count", [3000, 8191, 8193, 50_000])
def test_each_epoch_has_new_batches_and_they_are_the_same_everywhere(backend, count):
    shuffler = Shuffler(3)
    first, second = (to_host(shuffler.order(count, epoch, backend.place)) for epoch in (0, 1))
    assert_array_equal(np.sort(second), np.arange(count))
    assert_array_equal(second, Shuffler(3).order(count, 1, backends.host()))
    batch_now = np.argsort(second) // 100
    still_together = batch_now[first[:-1:2]] == batch_now[first[1::2]]
    assert still_together.mean() < 2 * 100 / count


@pytest.mark.parametrize("count", [4097, 8191, 100_003])
def test_the_batches_of_sorted_rows_vary_as_random_samples_do(count):
    orders = np.array([Shuffler(seed).order(count, 0, backends.host()) for seed in range(20)]) / count
    for size in (16, 512):
        means = orders[:, : count // size * size].reshape(-1, size).mean(axis=1)
        assert means.std() == pytest.approx(np.sqrt((1 - size / count) / (12 * size)), rel=0.15)


def test_a_sample_is_repeatable_and_meets_every_phase_of_periodic_rows():
    sample = sample_rows(2048, 512)
    assert sample.tolist() == sorted(set(sample_rows(2048, 512)))
    assert all(np.bincount(sample % period).min() > 256 / period for period in range(2, 9))
    assert sample_rows(3, 512).tolist() == [0, 1, 2]
