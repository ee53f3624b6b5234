"""The fits and objects that each release froze in the folders beside this file. Add to them; change none."""

from pathlib import Path

import numpy as np
import pandas as pd

import anymlp
from anymlp.sklearn import MLPClassifier, MLPRegressor

X = np.arange(60).reshape(20, 3) * [7, 11, 13] % 17 / 4
Y = X[:, 0] * X[:, 1] + 100


def folder(version):
    return Path(__file__).with_name(f"version-{version}")


def softsign(xp, z):
    return z / (1 + xp.abs(z))


def softsign_slope(xp, z, a):
    return (1 - xp.abs(a)) ** 2


SOFTSIGN = anymlp.Activation("softsign", softsign, softsign_slope)
FOURTH = anymlp.Loss("fourth", lambda xp, a, y: (a - y) ** 4 / 4, lambda xp, a, y: (a - y) ** 3)
START = (
    [np.cos(np.arange(12.0)).reshape(4, 3), np.sin(np.arange(4.0))[None]],
    [np.arange(4.0) / 4, np.ones(1)],
)


class Gain(anymlp.Layer):
    def parameters(self, inputs):
        return {"factors": anymlp.ParameterSpec((1, inputs), "gain")}

    def forward(self, xp, p, x):
        return x * p["factors"]

    def backward(self, xp, p, x, y, grad):
        return grad * p["factors"]

    def gradients(self, xp, p, x, y, grad):
        return {"factors": xp.sum(grad * x, axis=-2, keepdims=True)}


GAUSSIAN = anymlp.Loss("gaussian", lambda xp, a, y: ((y - a[:, :1]) * xp.exp(-a[:, 1:])) ** 2 / 2 + a[:, 1:])
LIMIT = 0.5


class Clipped(anymlp.GradientSolver):
    rate = 0.1

    def init(self, xp, spec, parameter):
        return ()

    def update(self, xp, spec, gradient, state, scalars):
        return -scalars["rate"] * xp.clip(gradient, -LIMIT, LIMIT), ()


# The network's options, and a function that gives the fit's. None draws random numbers after the start.
RUNS = {
    "adam": ({}, lambda: {"solver": anymlp.Adam(anymlp.InverseDecay(0.05, 9), weight_decay=0.1), "l2": 0.01}),
    "sgd": ({}, lambda: {"solver": anymlp.SGD(lambda step: 0.1 / (1 + step), momentum=0.5, nesterov=True)}),
    "lbfgs": ({}, lambda: {"solver": anymlp.LBFGS(memory=2), "loss": anymlp.huber(2)}),
    "lm": ({}, lambda: {"solver": anymlp.LevenbergMarquardt(evidence=True)}),
    "members": (
        {"members": 2},
        lambda: {
            "solver": anymlp.Adam([0.01, 0.05]),
            "validation": np.arange(20)[:, None] % 4 == np.arange(2),
            "patience": 9,
            "input_rates": [1, 0.5, 2],
            "sample_weight": 1 + X[:, 2],
        },
    ),
    "unseeded": ({"seed": None}, dict),
    "counts": ({"output": "exp"}, lambda: {"solver": anymlp.SGD(1e-4), "rescale": True}),
    "given-start": (None, dict),
    "own-functions": ({"activation": SOFTSIGN}, lambda: {"loss": FOURTH, "patience": 2}),
    "layers": (
        {"sizes": [3, 4, 4, 1], "layer_norm": True, "residual": True, "encoding": anymlp.Fourier(3, 0.1)},
        lambda: {"solver": anymlp.Muon(0.01, average=True)},
    ),
    "own-layer": ({"encoding": Gain(), "activation": anymlp.sine(2)}, lambda: {"solver": anymlp.LBFGS()}),
    "bf16": ({"bf16": True}, dict),
    "head": ({"sizes": [3, 4, 2]}, lambda: {"loss": GAUSSIAN, "solver": Clipped()}),
    "grid": ({"encoding": anymlp.HashGrid(3, 2, 64, 2, 8)}, lambda: {"solver": anymlp.Adam(max_norm=0.1)}),
    "ids": (
        {"encoding": anymlp.Embedding({1: 20}, 2), "members": 2},
        lambda: {"solver": anymlp.Muon(0.01, factors={"weights.0": 0, "embedding.1": 2}), "l2": 0.01},
    ),
}
FIRST_VERSION = {"layers": 3, "own-layer": 3, "bf16": 5, "head": 6, "grid": 7, "ids": 7}


def inputs(name):
    return X * [1, 4, 1] if name == "ids" else X


def run(name, epochs, checkpoint, callback=None):
    form, options = RUNS[name]
    if form is None:
        net = anymlp.MLP.from_weights(*START, activation="tanh", standardize=True, seed=1)
    else:
        net = anymlp.MLP(**{"sizes": [3, 4, 1], "activation": "tanh", "dtype": "float64", "seed": 0} | form)
    common = {"epochs": epochs, "batch_size": 8, "shuffle": False, "engine": "array", "callback": callback}
    return net, net.fit(inputs(name), Y, checkpoint=checkpoint, **common, **options())


def solvers():
    return [
        anymlp.Adam(anymlp.CosineDecay(0.1, 0.01, 0.2), beta1=0.8, beta2=0.9, epsilon=1e-6, weight_decay=0.1),
        anymlp.SGD(anymlp.ExponentialDecay(0.1, 0.01), momentum=0.5, nesterov=True),
        anymlp.SGD(anymlp.StepDecay(0.1, 3, 0.5)),
        anymlp.SGD(anymlp.InverseDecay(0.1, 2, 0.5)),
        anymlp.LBFGS(memory=3, tolerance=1e-5, max_evaluations=50),
        anymlp.LevenbergMarquardt(damping=0.1, evidence=True, max_parameters=99),
    ]


def later_objects():
    inner = [anymlp.Dense(3), anymlp.LayerNorm(1e-3), anymlp.Activate("gelu"), anymlp.Dropout()]
    muon = anymlp.Muon(0.1, momentum=0.5, adam_factor=0.3, weight_decay=0.1, average=True)
    return [muon, anymlp.Fourier(5, 3), anymlp.Residual(inner), *inner]


def objects_of_version_7():
    solver = anymlp.SGD(0.1, max_norm=2, factors={"biases.0": 0})
    return [solver, anymlp.Embedding({1: 20}, 2), anymlp.HashGrid(3, 2, 64, 2, 8, [(0, 1), (2, 3)])]


def objects():
    """What is pickled."""
    small = {"hidden_layer_sizes": (4,), "max_iter": 5, "random_state": 0, "shuffle": False}
    net = anymlp.MLP([3, 4, 1], activation=SOFTSIGN, members=2, seed=0)
    stream = MLPRegressor(solver="sgd", learning_rate="invscaling", loss=anymlp.huber(2), **small)
    return {
        "classifier": MLPClassifier(activation=anymlp.leaky_relu(0.2), early_stopping=True, **small).fit(
            pd.DataFrame(X, columns=[*"abc"]), np.array([*"xyz"])[np.arange(20) % 3]
        ),
        "regressor": MLPRegressor(loss="poisson", **small).fit(np.c_[X[:, :2], np.ones(20)], Y),
        "stream": stream.partial_fit(X, Y).partial_fit(X, Y),
        "unfitted": MLPClassifier(alpha=0.5, **small),
        "history": net.fit(X, Y, epochs=3, validation=0.25, patience=5),
        "network with own activation": net,
        "solvers": solvers(),
        "since version 3": later_objects(),
        "since version 7": objects_of_version_7(),
        "periodic solution": anymlp.solve(
            [anymlp.Equation(lambda xp, u, t: u.d(t) + u.value - xp.cos(t), [(0, 2 * np.pi)])], periodic=[0]
        ),
        "with a Log input": anymlp.approximate(np.log10, [anymlp.Log(0.1, 100)], tolerance=1e-3),
        "solution": anymlp.solve(
            [
                anymlp.Equation(lambda xp, u, t: u.d(t) - u.value, [(0, 1)]),
                anymlp.Equation(lambda xp, u, t: u.value - 1, [0]),
            ],
            tolerance=1e-4,
        ),
        "loss": anymlp.quantile(0.9),
        "approximation": anymlp.approximate(np.sin, [(0, 1)], tolerance=1e-3),
    }


def outputs(model):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(pd.DataFrame(X, columns=[*"abc"]))
    return model.predict(X)
