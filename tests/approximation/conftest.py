import pytest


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
