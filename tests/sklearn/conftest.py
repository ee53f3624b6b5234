import pytest

import anymlp
from anymlp.sklearn.tabular import stages


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "sklearn":  # most of these tests train for a fixed, short time
            item.add_marker(pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"))


@pytest.fixture
def quick(monkeypatch):
    """One short stage, without compiling."""
    fit = anymlp.MLP.fit
    monkeypatch.setattr(stages, "_stages", lambda rows, losses: [stages.Stage((32,), "silu", 12, 0.0)])
    monkeypatch.setattr(stages, "_MAX_EPOCHS", 2)
    monkeypatch.setattr(stages, "_RATE", 0.05)
    monkeypatch.setattr(anymlp.MLP, "fit", lambda *given, **options: fit(*given, engine="array", **options))
