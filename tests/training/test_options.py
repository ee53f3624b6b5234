"""The forms that the solver, its rate and the validation set may take."""

import dataclasses
import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.training.options import Options
from tests.support import Setup, named

ARRAY = Setup("numpy", None, "array")


def test_a_schedule_is_a_function_of_the_step():
    assert anymlp.StepDecay(1, every=2, factor=0.5)(5) == 0.25
    assert_allclose(anymlp.CosineDecay(1)([0, 5, 10], total=10), [1, 0.5, 0], atol=1e-15)
    for schedule in (anymlp.CosineDecay(1), anymlp.ExponentialDecay(1, 0.1)):
        with pytest.raises(ValueError, match="total number of steps"):
            schedule(3)


class Line(anymlp.Schedule):
    def rates(self, steps, total):
        return self.rate * (1 - 2 * steps / total)


def test_a_schedule_of_yours_gets_the_length_of_the_fit_and_cannot_turn_negative(linear):
    own, function = (ARRAY.net([3, 1]) for _ in "ab")
    ARRAY.fit(own, *linear[:2], solver=anymlp.SGD(Line(0.1)), epochs=2)
    ARRAY.fit(function, *linear[:2], solver=anymlp.SGD([0.1, 0.0].__getitem__), epochs=2)
    assert_array_equal(named(own), named(function))
    with pytest.raises(ValueError, match="the rate at step 2"):
        ARRAY.fit(own, *linear[:2], solver=anymlp.SGD(Line(0.1)), epochs=3)


def test_backward_follows_a_schedule_as_a_fit_does(linear):
    X, y, _ = linear
    solver = anymlp.Adam(anymlp.StepDecay(0.1, every=2))
    fitted, stepped = (ARRAY.net([3, 4, 1], standardize=False) for _ in "ab")
    ARRAY.fit(fitted, X, y, solver=solver, epochs=5)
    for _ in range(5):
        stepped.backward(X, (ARRAY.predict(stepped, X) - y[:, None]) / 60, solver=solver, engine="array")
    assert_allclose(named(stepped), named(fitted), atol=1e-12)
    with pytest.raises(ValueError, match="total number of steps"):
        stepped.backward(X, y[:, None], solver=anymlp.Adam(anymlp.CosineDecay(0.1)), engine="array")


@pytest.mark.parametrize(
    ("name", "solver"),
    {
        "adam": anymlp.Adam,
        "sgd": anymlp.SGD,
        "muon": anymlp.Muon,
        "lbfgs": anymlp.LBFGS,
        "lm": anymlp.LevenbergMarquardt,
    }.items(),
)
def test_a_solver_has_a_name(linear, name, solver):
    first, second = (
        ARRAY.fit(ARRAY.net([3, 2, 1]), *linear[:2], solver=each, epochs=2) for each in (name, solver())
    )
    assert first.loss == second.loss


def test_validation_takes_a_list_of_booleans_and_0(linear):
    def curves(validation):
        return list(ARRAY.fit(ARRAY.net([3, 1]), *linear[:2], epochs=2, validation=validation))

    held = np.arange(60) < 20
    assert curves(held.tolist()) == curves(held) != curves(None) == curves(0.0)


def test_each_argument_of_fit_is_data_or_an_option():
    data = {"X", "y", "sample_weight", "target_weight", "gradients", "gradient_weight", "validation"}
    arguments = inspect.signature(anymlp.MLP.fit).parameters.keys() - data - {"self", "loss", "comm"}
    assert arguments == {field.name for field in dataclasses.fields(Options)}
