"""Warnings about fits that hardly do what was meant. Any other warning fails a test."""

import numpy as np
import pytest

import anymlp

X, XOR = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])


@pytest.mark.parametrize("seed", range(20))
def test_the_default_epochs_warn_if_they_end_a_short_fit_too_soon(seed):
    with pytest.warns(UserWarning, match="only 100 steps: pass a larger epochs=") as caught:
        history = anymlp.MLP([2, 8, 1], output="sigmoid", seed=seed).fit(X, XOR)
    assert (len(history.loss), caught[0].filename) == (100, __file__)


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 100},
        {"solver": anymlp.Adam(0.1)},
        {"batch_size": 1},
        {"callback": lambda h: len(h.loss) > 50},
    ],
    ids=["chosen", "converged", "many steps", "stopped"],
)
def test_other_fits_do_not_warn_of_their_epochs(options):
    net = anymlp.MLP([2, 8, 1], output="sigmoid", seed=0)
    loss = net.fit(np.r_[X, X], np.r_[XOR, XOR], **options).loss
    assert loss[-1] < loss[0]


def repeat_fits(rate, **options):
    net = anymlp.MLP([2, 1], seed=0, members=len(rate) if isinstance(rate, list) else None)
    for _ in range(12):
        net.fit(X, XOR, solver=anymlp.Adam(rate), engine="array", **{"epochs": 1} | options)
    return net


@pytest.mark.parametrize(
    "rate",
    [
        anymlp.StepDecay(0.1, every=5),
        anymlp.CosineDecay(0.1),
        lambda step: 0.1 / (1 + step),
        [0.1, anymlp.InverseDecay(0.1)],
    ],
)
def test_repeated_fits_warn_if_their_schedule_never_moves(rate):
    with pytest.warns(UserWarning, match="starts afresh in each fit"):
        repeat_fits(rate)


def test_repeated_fits_do_not_warn_of_a_rate_that_moves_or_is_meant_to_stay():
    for rate in (lambda step: 0.1, [0.1].__getitem__, anymlp.StepDecay(0.1, every=1000)):
        assert (repeat_fits(rate).weights[0] == repeat_fits(0.1).weights[0]).all()
    repeat_fits(anymlp.StepDecay(0.1, every=3), batch_size=1)
    repeat_fits(anymlp.CosineDecay(0.1), epochs=2)


HARD_TANH = anymlp.Activation(
    "hard tanh", lambda xp, z: xp.clip(z, -1.0, 1.0), lambda xp, z, a: xp.astype(xp.abs(z) < 1, z.dtype)
)
SOFTSIGN = anymlp.Activation(
    "softsign", lambda xp, z: z / (1 + xp.abs(z)), lambda xp, z, a: (1 - xp.abs(a)) ** 2
)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", HARD_TANH])
def test_derivatives_of_a_piecewise_linear_network_warn(backend, activation):
    net = backend.net([2, 4, 1], activation=activation, dtype="float32")
    with pytest.warns(UserWarning, match="piecewise linear.*Hessian"):
        assert not net.hessian(X, engine="array").any()
    with pytest.warns(UserWarning, match="piecewise linear.*fit gradients"):
        net.fit(X, XOR, gradients=X, epochs=1, engine="array")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "activation", ["tanh", "sigmoid", "silu", "gelu", "softplus", "sine", "identity", SOFTSIGN]
)
def test_smooth_activations_do_not_warn(activation, dtype):
    net = anymlp.MLP([2, 4, 1], activation=activation, dtype=dtype, seed=0)
    assert net.hessian(X, engine="array").any() == (activation != "identity")
