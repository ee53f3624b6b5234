import pytest

from anymlp.threads import one_blas_thread


class Clock:
    """A clock that moves by `tick` at each reading, and as a test moves `now`."""

    now, tick = 0.0, 1e-7

    def __call__(self):
        self.now += self.tick
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Replace the searches' clock, so that no result depends on the machine's speed or load."""
    monkeypatch.setattr("anymlp.budget.clock", replaced := Clock())
    return replaced


@pytest.fixture(autouse=True)
def single_threaded():
    """On cores that other tests use too, BLAS's threads make these small solves several times as slow."""
    with one_blas_thread():
        yield
