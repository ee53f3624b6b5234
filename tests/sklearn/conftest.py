import pytest

import anymlp


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "sklearn":  # most of these tests train for a fixed, short time
            item.add_marker(pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"))


@pytest.fixture
def quick(monkeypatch):
    """One small network, without compiling."""
    from anymlp.sklearn.tabular import recipe

    fit = anymlp.MLP.fit

    def small(rows, epochs):
        solver = anymlp.Adam(anymlp.CosineDecay(0.05, warmup=0.2), beta2=0.95, weight_decay=0.1)
        return recipe.NetworkConfig((32,), solver, epochs, min(max(rows // 256 * 16, 16), 128), "silu")

    monkeypatch.setattr(recipe, "network_configs", lambda rows, effort: [small(rows, 12)])
    monkeypatch.setattr(recipe, "noise_config", lambda rows: small(rows, 2))
    monkeypatch.setattr(anymlp.MLP, "fit", lambda *given, **options: fit(*given, engine="array", **options))
