"""What several test files share."""

import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import anymlp
from anymlp import backends
from anymlp.backends import to_host

ROOT = Path(__file__).parent.parent
OWN_OUTPUT = {"cross_entropy": "softmax", "binary_cross_entropy": "sigmoid"} | dict.fromkeys(
    ["poisson", "gamma", "tweedie"], "exp"
)


class Setup(NamedTuple):
    backend: Any
    device: Any
    engine: str

    @property
    def place(self):
        return backends.find(self.backend, self.device)

    def array(self, values, dtype="float64"):
        return self.place.put(np.asarray(values, dtype))

    def net(self, sizes, **options):
        options = {"seed": 0, "dtype": "float64"} | options
        return anymlp.MLP(sizes, backend=self.backend, device=self.device, **options)

    def from_layers(self, inputs, layers, **options):
        options = {"seed": 0, "dtype": "float64"} | options
        return anymlp.MLP.from_layers(inputs, layers, backend=self.backend, device=self.device, **options)

    def from_weights(self, weights, biases, **options):
        return anymlp.MLP.from_weights([*map(self.array, weights)], [*map(self.array, biases)], **options)

    def fit(self, net, X, y, **options):
        history = net.fit(X, y, engine=self.engine, **options)
        assert history.engine == self.engine
        return history

    def predict(self, net, X):
        return to_host(net.predict(X, engine=self.engine))


def flat(arrays):
    return np.concatenate([to_host(array).ravel() for array in arrays])


def parameters(net):
    return flat([*net.weights, *net.biases])


def named(net):
    """The parameters of all layers, in scaled units."""
    return flat(net.parameters.values())


def finite_differences(net, X, y):
    """The derivatives of the mean squared error by each parameter of a float64 network on NumPy."""
    start, found = net.parameters, {}
    for name, array in start.items():
        found[name] = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                moved = array.copy()
                moved[index] += step
                net.set_parameters({name: moved})
                errors = net.predict(X, engine="array") - np.reshape(y, (len(y), -1))
                found[name][index] += np.sum(errors**2) / (2 * len(y)) / (2 * step)
        net.set_parameters({name: array})
    return found


def to_bf16(x):
    """The nearest numbers with 8 significant bits, as float64."""
    fraction, exponent = np.frexp(np.asarray(x, np.float32).astype(float))
    return np.ldexp(np.round(fraction * 256) / 256, exponent)


def _gradient(p, X, y, activation, rounded):
    """The mean squared error's gradient by a plain network's parameters, with `rounded` matmul operands."""
    count, values, found = len(p) // 2, [X], {}
    for k in range(count):
        z = rounded(values[-1]) @ rounded(p[f"weights.{k}"]) + p[f"biases.{k}"]
        values.append(np.maximum(z, 0) if activation == "relu" else np.tanh(z))
    delta = (z - y) / len(X)
    for k in reversed(range(count)):
        found[f"weights.{k}"] = rounded(values[k]).mT @ rounded(delta)
        found[f"biases.{k}"] = delta.sum(axis=-2, keepdims=True)
        slope = values[k] > 0 if activation == "relu" else 1 - values[k] ** 2
        delta = rounded(delta) @ rounded(p[f"weights.{k}"]).mT * slope
    return found


def assert_step_rounds_to_bf16(sizes, rows, batch_size, activation="relu", **form):
    """A step's gradient is far nearer to that from operands in bfloat16 than the exact gradient is."""
    random = np.random.default_rng(0)
    X, y = (random.standard_normal((rows, sizes[end]), np.float32) for end in (0, -1))
    net = anymlp.MLP(sizes, activation=activation, bf16=True, standardize=False, seed=0, **form)
    before = net.to("numpy").parameters
    net.fit(X, y, solver=anymlp.SGD(100.0), epochs=1, batch_size=batch_size, engine="compiled")
    rounded, exact = (_gradient(before, X, y, activation, each) for each in (to_bf16, np.float64))
    for name, after in net.to("numpy").parameters.items():
        found = (before[name] - after) / 100
        assert np.linalg.norm(found - rounded[name]) < np.linalg.norm(exact[name] - rounded[name]) / 5, name


def r_squared(predicted, y):
    return 1 - np.mean((np.ravel(predicted) - np.ravel(y)) ** 2) / np.var(y)


def import_skl2onnx():
    reason = "needs skl2onnx, whose release 1.20 cannot be imported beside scikit-learn 1.10"
    return pytest.importorskip("skl2onnx", reason=reason, exc_type=ImportError)


def python_command(code):
    return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{textwrap.dedent(code)}"]


def run_python(code, **options):
    """What a fresh interpreter prints."""
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
