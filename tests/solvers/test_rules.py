"""Solvers on E = ½ (w + c)², from w = 1 and c = 0, against steps worked out by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from tests.support import parameters

SECOND_ADAM_STEP = 0.1 * math.sqrt(1 - 0.75**2) / 0.75 * (0.25 + 0.4) / math.sqrt(0.1875 + 0.16)


@pytest.mark.parametrize(
    ("solver", "expected"),
    [
        (anymlp.SGD(0.1), [0.82, -0.18]),  # the gradient is 1, then 0.8
        (anymlp.SGD(0.1, momentum=0.5), [0.77, -0.23]),
        (anymlp.SGD(0.1, momentum=0.5, nesterov=True), [0.72, -0.28]),
        (anymlp.SGD(0.1, weight_decay=1), [0.65, -0.17]),
        (anymlp.SGD(lambda step: 0.1 / (step + 1)), [0.86, -0.14]),
        (anymlp.Adam(0.1, beta1=0.5, beta2=0.75, epsilon=1e-20), np.array([0.9, -0.1]) - SECOND_ADAM_STEP),
    ],
    ids=["plain", "momentum", "nesterov", "decay", "function", "adam"],
)
def test_two_steps(setup, solver, expected):
    net = setup.from_weights([[[1]]], [[0]])
    setup.fit(net, [[1]], [0], solver=solver, epochs=2)
    assert_allclose(parameters(net), expected)


def test_adam_adds_epsilon_to_the_raw_root_and_decays_weights_apart(setup):
    net = setup.from_weights([[[1]]], [[0]])
    setup.fit(net, [[1]], [0], solver=anymlp.Adam(0.1, beta2=0.75, epsilon=0.5, weight_decay=2), epochs=1)
    assert_allclose(parameters(net), [1 - 0.05 - 0.2, -0.05])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (anymlp.CosineDecay(2), [2, 1 + math.sqrt(0.5), 1, 1 - math.sqrt(0.5)]),
        (anymlp.CosineDecay(3, final=1, warmup=0.5), [1, 2, 3, 2]),
        (anymlp.ExponentialDecay(8, final=1), [8, 4, 2, 1]),
        (anymlp.StepDecay(1, every=2), [1, 1, 0.1, 0.1]),
        (anymlp.InverseDecay(12), [12, 6, 4, 3]),
    ],
)
def test_schedules_start_afresh_with_each_fit(fast_setup, schedule, expected):
    net = fast_setup.from_weights([[[0]]], [[0]])
    biases = [0]
    for _ in range(2):  # the absolute error's gradient is always -1, so the bias adds up the rates
        fast_setup.fit(
            net,
            [[0]],
            [100],
            loss="absolute_error",
            solver=anymlp.SGD(schedule),
            epochs=4,
            callback=lambda _: biases.append(parameters(net)[1]),
        )
    assert_allclose(np.diff(biases), expected * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: anymlp.Adam(-1), "rate must be finite and at least 0"),
        (lambda: anymlp.Adam(math.nan), "rate"),
        (lambda: anymlp.Adam(beta2=1), "beta2"),
        (lambda: anymlp.SGD(momentum=1.5), "momentum"),
        (lambda: anymlp.CosineDecay(1, warmup=1), "warmup"),
        (lambda: anymlp.MLP([1, 1]).fit([1], [1], solver=anymlp.SGD(lambda step: -1)), "the rate at step 0"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
