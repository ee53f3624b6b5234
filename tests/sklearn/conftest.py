import pytest

import anymlp
from anymlp.sklearn.tabular import ensemble


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "sklearn":  # most of these tests train for a fixed, short time
            item.add_marker(pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"))


@pytest.fixture
def quick(monkeypatch):
    """One small network, without compiling."""
    fit = anymlp.MLP.fit
    monkeypatch.setattr(
        ensemble, "_configs", lambda rows, losses: [ensemble.NetworkConfig((32,), "silu", 12, 0.0)]
    )
    monkeypatch.setattr(ensemble, "_MAX_EPOCHS", 2)
    monkeypatch.setattr(ensemble, "_RATE", 0.05)
    monkeypatch.setattr(anymlp.MLP, "fit", lambda *given, **options: fit(*given, engine="array", **options))
