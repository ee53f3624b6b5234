"""The compiled engine runs several epochs in one call, and keeps its code between calls."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import anymlp
from anymlp import engines
from tests.custom.test_layers_and_solvers import Gated, Shampoo
from tests.support import Setup, named

COMPILED = Setup("numpy", None, "compiled")


def nothing(history):
    """A callback makes each epoch a call of its own."""


@pytest.fixture
def passes(monkeypatch):
    """The number of epochs in each call of compiled code."""
    found, run = [], engines.CompiledScan.run

    def counted(self, rows, scalars, passes=1):
        found.append(passes)
        return run(self, rows, scalars, passes)

    monkeypatch.setattr(engines.CompiledScan, "run", counted)
    return found


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ({}, {"epochs": 300}),
        ({}, {"batch_size": 16, "shuffle": False, "solver": anymlp.SGD(lambda step: 0.1 / (1 + step))}),
        ({}, {"batch_size": 16, "dropout": 0.2, "l2": 0.01, "solver": anymlp.Adam(anymlp.CosineDecay(0.01))}),
        ({}, {"batch_size": 16, "solver": Shampoo(refresh_every=18, average=True)}),
        ({}, {"batch_size": 1, "epochs": 150, "reduction": "sum", "sample_weight": np.arange(60)}),
        (
            {"members": 3},
            {
                "batch_size": 25,
                "dropout": 0.1,
                "l2": [0, 0.1, 1],
                "solver": anymlp.Adam([0.1, 0.01, anymlp.CosineDecay(0.1)]),
            },
        ),
    ],
)
def test_epochs_in_one_call_give_the_bits_of_single_ones(linear, passes, network, options):
    options, found = {"epochs": 12} | options, []
    for callback in (nothing, None):
        assert max(passes, default=1) == 1
        net = COMPILED.net([3, 4, 1], dtype="float32", **network)
        histories = [COMPILED.fit(net, *linear[:2], callback=callback, **options) for _ in "ab"]
        found.append([named(net).tolist(), *([each.loss, each.member_loss] for each in histories)])
    assert max(passes) > 1
    assert found[0] == found[1]


def explosion(step):
    return 0.01 if step < 21 else 1e30


def test_a_divergence_is_reported_in_the_same_epoch(linear):
    found = []
    for callback in (nothing, None):
        net = COMPILED.net([3, 4, 1], dtype="float32")
        with pytest.raises(anymlp.DivergenceError, match="epoch 6") as caught:
            COMPILED.fit(net, *linear[:2], solver=anymlp.SGD(explosion), batch_size=16, callback=callback)
        found.append([named(net).tolist(), caught.value.history.loss, str(caught.value)])
    assert found[0] == found[1]


def test_a_member_diverges_in_the_same_epoch(linear):
    found = []
    for callback in (nothing, None):
        net, solver = COMPILED.net([3, 4, 1], dtype="float32", members=3), anymlp.SGD([0.01, explosion, 0.02])
        with pytest.warns(anymlp.DivergenceWarning):
            history = COMPILED.fit(
                net, *linear[:2], solver=solver, epochs=12, batch_size=16, callback=callback
            )
        found.append(
            np.concatenate([named(net), np.ravel(history.member_loss), history.loss, history.diverged])
        )
    assert_array_equal(*found)


def use(net, X, y, engine):
    net.fit(X, y, epochs=2, validation=(X, y), engine=engine)
    net.predict(X, engine=engine)
    net.backward(X, y[:, None], solver=anymlp.SGD(1e-4), engine=engine)
    net.loss_and_gradient(X, y, engine=engine)


@pytest.mark.parametrize("layer", [anymlp.Dense(1), Gated(1)], ids=["built-in", "own"])
def test_later_calls_record_nothing(fast_setup, linear, monkeypatch, layer):
    net = fast_setup.from_layers(3, [layer], standardize=False)
    use(net, *linear[:2], fast_setup.engine)
    monkeypatch.setattr(engines, "record", lambda *_: pytest.fail("a step was recorded again"))
    use(net, 2 * linear[0], linear[1] + 1, fast_setup.engine)


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_no_call_keeps_the_users_data(linear, engine):
    net = anymlp.MLP.from_layers(3, [anymlp.Dense(1)], standardize=False, dtype="float64", seed=0)
    X, y = (array.copy() for array in linear[:2])
    references = [weakref.ref(X), weakref.ref(y)]
    use(net, X, y, engine)
    net.fit(X, y, solver="lbfgs", epochs=2, engine=engine)
    del X, y
    gc.collect()
    assert [reference() for reference in references] == [None, None]
