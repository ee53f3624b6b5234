"""A change in a user's code is noticed: by the compiled engine, and by a checkpoint."""

import sys
import types

import numpy as np
import pytest

import anymlp
from anymlp import Dense, ParameterSpec
from tests.custom.test_layers_and_solvers import Gain


def test_a_prediction_follows_a_constant_that_is_imported_inside_the_formula(monkeypatch):
    def sloped(xp, z):
        from sloped_settings import SLOPE

        return SLOPE * z

    monkeypatch.setitem(sys.modules, "sloped_settings", settings := types.ModuleType("sloped_settings"))
    settings.SLOPE = 1.0
    net = anymlp.MLP.from_weights([[[1.0]]], [[0.0]], output=anymlp.Activation("sloped", sloped))
    assert net.predict([3]) == 3
    settings.SLOPE = 2.0
    assert net.predict([3]) == 6


def test_a_prediction_follows_the_last_digits_of_a_constant():
    start = [1.7e9]
    net = anymlp.MLP.from_weights(
        [[[1.0]]], [[0.0]], output=anymlp.Activation("since", lambda xp, z: z - start[0])
    )
    assert net.predict([1.7e9 + 1]) == 1
    start[0] += 0.004
    assert net.predict([1.7e9 + 1]) == pytest.approx(0.996, abs=1e-6)


def in_closure(limit):
    class Clipped(anymlp.GradientSolver):
        def update(self, xp, spec, gradient, state, scalars):
            return -scalars["rate"] * xp.clip(gradient, -limits["clip"], limits["clip"]), state

    limits = {"clip": limit}
    return Clipped(0.1)


class Descent(anymlp.GradientSolver):
    _steps = 0

    def __init__(self, limit=1.0):
        super().__init__(0.1)
        self._limit = limit

    def scalars(self, rate, step):
        self._steps += 1  # it differs from run to run, and is no constant
        return {"rate": rate * self._limit}

    def update(self, xp, spec, gradient, state, scalars):
        return -scalars["rate"] * gradient, state


def in_refresh(limit):
    def shrunk(state):
        return tuple(limit * each for each in state)

    return type("Fading", (Descent,), {"refresh": lambda self, xp, spec, state: shrunk(state)})()


def in_search(limit):
    class Search(anymlp.SearchSolver):
        def step(self, problem, point):
            w = point.w - limit * problem.loss_and_gradient(point.w)[1]
            return anymlp.Point(w, loss=problem.loss_and_gradient(w)[0])

    return Search()


def in_schedule(limit):
    return anymlp.SGD(type("Held", (anymlp.Schedule,), {"rates": lambda self, steps, total: limit})(0.1))


@pytest.mark.parametrize("make", [in_closure, Descent, in_refresh, in_search, in_schedule])
def test_a_checkpoint_notices_another_constant_in_a_solver(linear, tmp_path, make):
    def fit(solver, epochs):
        net = anymlp.MLP([3, 1], seed=0)
        return net.fit(*linear[:2], solver=solver, epochs=epochs, checkpoint=tmp_path / "run", engine="array")

    solver = make(0.5)
    assert fit(solver, 1).loss == fit(solver, 2).loss[:1] == fit(make(0.5), 3).loss[:1]
    with pytest.raises(ValueError, match="its solver had other formulas or constants"):
        fit(make(1e-4), 3)


def starting_at(initial):
    return type(
        "Gain", (Gain,), {"parameters": lambda self, n: {"factors": ParameterSpec((1, n), "gain", initial)}}
    )()


@pytest.mark.parametrize(
    "make",
    [
        lambda size: anymlp.Activate(anymlp.Activation("tanh", lambda xp, z: xp.tanh(z), gain=size)),
        starting_at,
        lambda size: starting_at(lambda random, shape: random.normal(0, size, shape)),
    ],
)
def test_a_checkpoint_notices_another_rule_for_the_starting_weights(linear, tmp_path, make):
    def fit(size, epochs):
        net = anymlp.MLP.from_layers(3, [Dense(4), make(size), Dense(1)], seed=0)
        return net.fit(*linear[:2], epochs=epochs, checkpoint=tmp_path / "run", engine="array").loss

    assert fit(1, 1) == fit(np.float32(1), 2)[:1]
    with pytest.raises(ValueError, match="another start"):
        fit(20, 2)


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_solvers_constant_in_a_config_is_noticed(tmp_path, in_dict):
    config = types.SimpleNamespace(length=0.1)
    table = vars(config)

    class Descent(anymlp.SearchSolver):
        def step(self, problem, point):
            loss, gradient = problem.loss_and_gradient(point.w)
            return anymlp.Point(point.w - self.length() * gradient, loss=loss)

        length = (lambda self: table["length"]) if in_dict else (lambda self: config.length)

    def fit(epochs):
        options = {"solver": Descent(), "epochs": epochs, "checkpoint": tmp_path / "run", "engine": "array"}
        return anymlp.MLP([1, 1], seed=0).fit([[0], [1]], [0, 1], **options).loss

    assert fit(1) == fit(2)[:1]
    config.length = 0.2
    with pytest.raises(ValueError, match="solver"):
        fit(3)
