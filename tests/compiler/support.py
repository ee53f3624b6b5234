"""Runs any function of `xp` and arrays through the compiler."""

import dataclasses

import llvmlite.binding as llvm
import numpy as np

import anymlp
from anymlp.compiler.cpu import jit
from anymlp.compiler.cpu.executable import CpuExecutable
from anymlp.compiler.cuda.schedules import Limits
from anymlp.compiler.graph import ELEMENTWISE, Role
from anymlp.compiler.namespace import _DERIVED, RecordingNamespace
from anymlp.compiler.record import Recorder
from tests.support import parameters

H100 = Limits(processors=132, shared_bytes=227 * 1024, has_tf32=True)
A100 = Limits(processors=108, shared_bytes=163 * 1024, has_tf32=True)
T4 = Limits(processors=40, shared_bytes=64 * 1024, has_tf32=False)


def record(function, *arrays, precision=None):
    """Record `function(xp, *arrays)`. If the first array is a stack, its matrices count as members."""
    recorder = Recorder()
    recorder.precision = precision
    result = function(
        RecordingNamespace(recorder), *(recorder.input(Role.FIXED, a.shape, a.dtype) for a in arrays)
    )
    recorder.input(Role.STREAM, (1,), "int32")
    recorder.input(Role.CARRIED, result.shape, result.dtype)
    return recorder.graph([result])._replace(members=len(arrays[0]) if arrays[0].ndim == 3 else 1)


def compiled(function, *arrays, precision=None):
    executable = CpuExecutable(record(function, *arrays, precision=precision))
    executable.bind(arrays)
    executable.run([np.zeros(1, np.int32)])
    return executable.snapshot()[0]


def assembly(text, target):
    """Compile LLVM IR for any processor, and return the assembly code."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return jit.target_machine(target).emit_assembly(jit.parse(text, target, llvm.get_global_context()))


_AWKWARD = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 40, np.inf, -np.inf, np.nan])
_WHOLE = np.array([0, 1, -1, 5, 31, 32, 70, -9, 2**31 - 1, -(2**31)], np.int32)


def operation_cases():
    """For floats and for integers, one function that applies every operation, each in a layer of its own."""
    names = sorted(name for name in {*ELEMENTWISE, *_DERIVED} if isinstance(getattr(np, name), np.ufunc))
    on_floats = [name for name in names if not name.startswith("bitwise")] + ["round"]
    on_integers = [name for name in names if "i" in ELEMENTWISE.get(name, "")] + ["bitwise_invert"]

    def applying(names):
        def function(xp, x, y):
            layers, result = xp.arange(len(names))[:, None, None], xp.asarray(0.0)
            for layer, name in enumerate(names):
                value = getattr(xp, name)(*(x, y)[: getattr(getattr(np, name), "nin", 1)])
                result = xp.where(layers == layer, xp.astype(value, xp.float64), result)
            return result

        return function

    pairs = [(on_floats, _AWKWARD), (on_integers, _WHOLE)]
    return [(applying(names), (values[:, None].copy(), values)) for names, values in pairs]


def every_operation():
    """NumPy's results beside the compiled ones."""
    for function, arrays in operation_cases():
        with np.errstate(all="ignore"):
            expected = function(np, *arrays)
        yield expected, compiled(function, *arrays)


def _softmax(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


EXPRESSIONS = {
    "row sums": lambda xp, x: xp.sum(x, axis=-1),
    "middle sums": lambda xp, x: xp.sum(x * x, axis=1, keepdims=True),
    "whole sum": lambda xp, x: xp.sum(x),
    "first maxima": lambda xp, x: xp.max(x, axis=0),
    "minima and means": lambda xp, x: xp.min(x, axis=-1) - xp.mean(x, axis=-1),
    "centred": lambda xp, x: x - xp.max(x, axis=-1, keepdims=True),
    "short rows": lambda xp, x: (
        _softmax(xp, x[0, :, :3] * 2) + xp.sum(x[1, :, :3] * 1, axis=-1, keepdims=True)
    ),
    "slices": lambda xp, x: x[1, ::-2, 3:17] + x[0, None, 2, 1:15],
    "permuted": lambda xp, x: xp.permute_dims(x, (2, 0, 1)) + 1,
    "reshaped": lambda xp, x: xp.reshape(x.mT, (5, -1)) * 2,
    "batched matmul": lambda xp, x: x @ x.mT,
    "broadcast matmul": lambda xp, x: x.mT @ x[0],
    "ranges": lambda xp, x: xp.where(xp.arange(19) > 4, x, xp.clip(x, -0.5, 0.5)),
    "casts": lambda xp, x: xp.astype(xp.astype(9 * x, xp.int32), xp.float64) + xp.astype(x > 0, xp.float32),
    "joined columns": lambda xp, x: (
        xp.concat([xp.exp(x[..., :1]), x[..., 1:3], xp.tanh(x), x[..., ::2] > 0, x[..., :1]], axis=-1) * 2
    ),
    "joined rows": lambda xp, x: xp.concat([x[:, 3:], x + 1, x[:, :1]], axis=1) @ x.mT,
    "joined stacks": lambda xp, x: xp.concat([x @ x.mT, xp.ones((1, 5, 5)), x[..., :5]])[1:] @ x[0],
    "joined joins": lambda xp, x: xp.concat(
        [xp.stack([x[..., 0], xp.sum(x, axis=-1)], axis=-1), xp.concat([x, x], axis=2)[..., 17:]], axis=-1
    ),
    "stacked": lambda xp, x: xp.stack([x[2], x[0] * x[1], x[2]], axis=1) * xp.stack([x[0, 0, 0]] * 19),
    "used across rows": lambda xp, x: xp.exp(x[0, :, :5]) + xp.exp(x[0, :, :5]).mT,
}


@dataclasses.dataclass
class BothSigns(anymlp.Layer):
    """Doubles the width with a concat: y = [relu(x), relu(-x)]."""

    def output_width(self, inputs):
        return 2 * inputs

    def forward(self, xp, p, x):
        return xp.concat([xp.maximum(x, 0.0), xp.maximum(-x, 0.0)], axis=-1)

    def backward(self, xp, p, x, y, grad):
        return xp.where(x > 0, grad[..., : x.shape[-1]], -grad[..., x.shape[-1] :])


def _gaussian_gradient(xp, a, y):
    inverse = xp.exp(-a[..., 1:])
    error = (y[..., :1] - a[..., :1]) * inverse
    return xp.concat([-error * inverse, 1 - error * error], axis=-1)


GAUSSIAN = anymlp.Loss(
    "gaussian",
    lambda xp, a, y: ((y[..., :1] - a[..., :1]) * xp.exp(-a[..., 1:])) ** 2 / 2 + a[..., 1:],
    _gaussian_gradient,
)


def trained_with_concats(engine, rows, width, **options):
    """The parameters after two epochs of a network that has a concat in a layer and one in its loss."""
    X = np.random.default_rng(0).standard_normal((rows, 4))
    layers = [anymlp.Dense(width), BothSigns(), anymlp.Dense(width), BothSigns(), anymlp.Dense(2)]
    net = anymlp.MLP.from_layers(4, layers, seed=0, **options)
    net.fit(
        X, X[:, :2], loss=GAUSSIAN, solver=anymlp.SGD(0.01), epochs=2, batch_size=rows // 2 + 1, engine=engine
    )
    return parameters(net)
