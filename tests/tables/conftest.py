import pytest

import anymlp


@pytest.fixture
def quick(monkeypatch):
    """One small network, without compiling."""
    from anymlp.tables import recipe

    fit, logits = anymlp.MLP.fit, anymlp.MLP.logits

    def small(rows, epochs):
        solver = anymlp.Adam(anymlp.CosineDecay(0.05, warmup=0.2), beta2=0.95, weight_decay=0.1)
        return recipe.NetworkConfig((32,), solver, epochs, min(max(rows // 256 * 16, 16), 128), "silu")

    monkeypatch.setattr(recipe, "network_configs", lambda rows, effort: [small(rows, 12)])
    monkeypatch.setattr(recipe, "noise_config", lambda rows: small(rows, 2))
    monkeypatch.setattr(anymlp.MLP, "fit", lambda *given, **options: fit(*given, engine="array", **options))
    monkeypatch.setattr(anymlp.MLP, "logits", lambda network, X, **_: logits(network, X, engine="array"))
