"""Whatever a layer can record, in each exporter, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.compiler.graph import ELEMENTWISE, DynamicDim, NotCompilable, Role
from anymlp.compiler.namespace import _DERIVED, make_graph
from anymlp.export.c import to_c
from anymlp.export.graph import freeze
from anymlp.export.onnx import onnx_model
from tests.export.support import call, load


def record(function, X, arrays):
    def graph(xp, recorder):
        fixed = [recorder.input(Role.FIXED, a.shape, a.dtype) for a in arrays]
        x = recorder.input(Role.STREAM, (DynamicDim(2), X.shape[1]), X.dtype)
        return recorder.graph([], [function(xp, x, *fixed)])

    members = next((len(a) for a in arrays if a.ndim == 3), 1)
    return make_graph(graph)._replace(members=members), list(arrays)


def in_c(function, X, arrays, folder):
    graph, arrays = record(function, X, arrays)
    (folder / "model.c").write_text(to_c(graph, arrays, "model"))
    shape = graph.nodes[graph.results[0]].shape[1:]
    return call(load(folder / "model.c").model, X, np.prod(shape), X.dtype).reshape(-1, *shape)


def in_onnx(function, X, arrays, opset):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model = onnx_model(*record(function, X, arrays), opset)
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": X})[0]


@pytest.fixture(params=["c", 11, 17, 18])
def target(request):
    """C, or an ONNX opset."""
    return request.param


@pytest.fixture
def compare(target, tmp_path):
    def compare(function, X, *arrays, **tolerances):
        with np.errstate(all="ignore"):
            expected = function(np, X, *arrays)
        found = in_c(function, X, arrays, tmp_path) if target == "c" else in_onnx(function, X, arrays, target)
        assert_allclose(found, expected, **tolerances)

    return compare


def applying(names, dtype):
    """Each operation on each pair of a row's number and a fixed one, in a layer of its own."""

    def function(xp, x, y):
        layers, result, pair = xp.arange(len(names))[:, None], x[:, None, :], (xp.astype(x, dtype), y)
        for layer, name in enumerate(names):
            value = getattr(xp, name)(*pair[: getattr(getattr(np, name), "nin", 1)])
            result = xp.where(layers == layer, xp.astype(value, x.dtype)[:, None, :], result)
        return result

    return function


UFUNCS = sorted(name for name in {*ELEMENTWISE, *_DERIVED} if isinstance(getattr(np, name), np.ufunc))
ON_FLOATS = [name for name in UFUNCS if not name.startswith("bitwise")] + ["round"]
ON_INTEGERS = [name for name in UFUNCS if "i" in ELEMENTWISE.get(name, "")]
AWKWARD = [0, -0.0, 1e-9, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 40, np.inf, -np.inf, np.nan]


def test_float32_operations(compare, target):
    values, names = np.array(AWKWARD, np.float32), ON_FLOATS
    if target != "c":  # ONNX has no atan2, and its runtime's fast functions are coarse near 0
        values, names = values[:-1], [name for name in names if name != "atan2"]
    compare(applying(names, "float32"), values[:, None], values, rtol=2e-6, atol=0 if target == "c" else 2e-7)


def test_float64_operations_in_c(tmp_path):
    values, function = np.array(AWKWARD), applying(ON_FLOATS, "float64")
    with np.errstate(all="ignore"):
        expected = function(np, values[:, None], values)
    assert_allclose(in_c(function, values[:, None], [values], tmp_path), expected, rtol=1e-14)


def test_the_float_tanh_of_c_is_right_over_the_whole_range(tmp_path):
    sizes = np.concatenate([np.geomspace(1e-37, 3e38, 8000), np.linspace(0, 12, 24000)])
    X = np.float32([sizes, -sizes]).reshape(-1, 1000)
    found = in_c(lambda xp, x: xp.tanh(x), X, [], tmp_path)
    assert_allclose(found, np.tanh(X.astype(float)), rtol=5e-7)
    assert_array_equal(found[abs(X) > 11], np.sign(X[abs(X) > 11]))


def test_composed_operations_keep_their_digits_and_their_range(compare):
    values = np.array([1e-200, -1e-12, 1e-5, 3, 1e200])
    compare(applying(["expm1", "log1p", "hypot"], "float64"), values[:, None], values, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_operations(compare, target, dtype):
    values = np.array([0, 1, -1, 5, 31, 32, 70, -9, 2**31 - 1, -(2**31)], dtype)
    names = [name for name in ON_INTEGERS if target == "c" or not name.startswith("bitwise")]
    compare(applying(names, dtype), values[:, None].astype(float), values, rtol=0)


def test_boolean_operations(compare):
    names = ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "equal", "not_equal"]
    compare(applying(names, "bool"), np.array([[0.0], [0.5]]), np.array([False, True]), rtol=0)


@pytest.mark.parametrize("name", ["atan2", *(name for name in ON_INTEGERS if name.startswith("bitwise"))])
def test_what_onnx_lacks_is_named(name):
    dtype = "float64" if name == "atan2" else "int32"
    with pytest.raises(NotCompilable, match=f"ONNX has no {name} for {dtype}"):
        in_onnx(applying([name], dtype), np.ones((1, 1)), [np.ones(2, dtype)], 17)


def layer_norm(xp, x):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)


def residual_stack(xp, x, w):
    for _ in range(3):
        x = x + xp.tanh(layer_norm(xp, x) @ w)
    return x


def members_that_mix(xp, x, w):
    """Each member needs the values of the others, so they cannot run one after another."""
    h = xp.tanh(x @ w)
    h = h[::-1] @ w + h + h[:1]
    return xp.sum(xp.tanh(h @ w) * xp.max(h, axis=0), axis=0)


# Of rows x with 12 columns, and fixed w of the shape (3, 12, 12).
LAYERS = {
    "residual stack": lambda xp, x, w: residual_stack(xp, x, w[0]),
    "members of residual stacks": lambda xp, x, w: xp.mean(residual_stack(xp, x, w), axis=0),
    "members that mix": members_that_mix,
    "rank-1 members": lambda xp, x, w: xp.mean(((x * w[:, :1]) @ w[0]) * w[:, 1:2], axis=0),
    "Fourier features": lambda xp, x, w: xp.sin(x @ w[0] + w[1, 0]) @ w[2].mT,
    "gates": lambda xp, x, w: x[:, :6] * xp.where(x[:, ::-2] > 0, x[:, 1::2], x[:, 3, None]),
    "reshaped weights": lambda xp, x, w: x @ xp.reshape(xp.permute_dims(w, (1, 2, 0)), (12, 36))[::-1, ::-1],
    "computed weights": lambda xp, x, w: x @ xp.reshape(xp.tanh(w), (36, 12)).mT[:, 1:],
    "products of a row with itself": lambda xp, x, w: xp.sum(
        (x[:, :, None] * w[0]) @ (x[:, None, :] + w[1]), axis=1
    ),
    "extremes": lambda xp, x, w: xp.max(x[:, :, None] * w[0], axis=1) - xp.min(x, axis=-1)[:, None],
    "scalars": lambda xp, x, w: x * xp.sum(w) + xp.exp(w[0, 0, 0]) + xp.arange(12),
    "choices of booleans": lambda xp, x, w: xp.astype(xp.where(x > 0, x > 1, (x < -1)[:, ::-1]), x.dtype),
    "joined columns": lambda xp, x, w: xp.concat([xp.exp(x[:, :1]), x[:, 1:3], x[:, 3:] * 2], axis=-1) @ w[0],
    "joined in members": lambda xp, x, w: xp.mean(
        xp.concat([(x @ w)[..., ::2], xp.tanh(x @ w)[..., :6]], axis=-1) @ w, axis=0
    ),
    "joined members": lambda xp, x, w: xp.sum(xp.concat([x @ w, xp.tanh(x @ w)])[1:4] @ w, axis=0),
    "stacked": lambda xp, x, w: xp.stack([x[:, 0], xp.sum(x, axis=-1), x[:, 0]], axis=1) @ w[:, 0],
    "no input": lambda xp, x, w: xp.ones_like(x) * w[0, 0],
    "the input itself": lambda xp, x, w: x,
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(compare, name):
    random = np.random.default_rng(0)
    compare(LAYERS[name], random.normal(size=(5, 12)), random.normal(size=(3, 12, 12)) / 3, atol=1e-12)


def test_rows_of_a_table(compare):
    table, X = np.arange(12.0).reshape(4, 3), np.array([[1.0, -2], [3, 5]])
    compare(lambda xp, x, table, rows: x @ xp.take(table, rows, axis=0), X, table, np.array([3, 1]), rtol=0)


def test_c_refuses_to_read_outside_a_table():
    arrays = [np.ones((4, 3)), np.array([4, 1])]
    graph = record(lambda xp, x, table, rows: x @ xp.take(table, rows, axis=0), np.ones((1, 2)), arrays)
    with pytest.raises(NotCompilable, match="outside its table"):
        to_c(*graph, "model")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_in_c_are_exact_at_every_remainder(tmp_path, dtype):
    sizes, random = [3, 1, 7, 8, 33, 17, 46, 64, 75, 2], np.random.default_rng(0)
    X = random.integers(-2, 3, (4, 3)).astype(dtype)
    weights = [random.choice([-1, 1], shape).astype(dtype) for shape in itertools.pairwise(sizes)]

    def function(xp, x, *weights):
        for w in weights:
            x = x @ w + 1
        return x

    assert_array_equal(in_c(function, X, weights, tmp_path), function(np, X, *weights))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constants_in_c_keep_their_bits(tmp_path, dtype):
    info, random = np.finfo(dtype), np.random.default_rng(0)
    special = [0, -0.0, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, 0.1, -1, 16, 1.0625]
    values = np.array([*special, *random.normal(size=50)], dtype)
    found = in_c(lambda xp, x, values: x * values, np.ones((1, 1), dtype), [values], tmp_path)
    assert found.tobytes() == values.tobytes()


def test_dead_nodes_and_their_numbers_are_dropped():
    def function(xp, x, unused, w):
        xp.atan2(x, unused)
        return x * w

    graph = freeze(*record(function, np.ones((1, 2)), [np.zeros(2), np.ones(2)]))
    assert [node.op for node in graph.nodes] == ["constant", "input", "multiply"]
    assert graph.nodes[0].detail == np.ones(2).tobytes()
